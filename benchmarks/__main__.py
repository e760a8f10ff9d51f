"""`make bench`. It prints every figure, and redraws the plots in docs/images."""

import os
import platform

from benchmarks import cost, overhead, plots, sockets

print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
plots.cost(cost.run())
overhead.run()
plots.latency(sockets.run())
