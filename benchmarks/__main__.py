"""`make bench`. It prints every figure, and redraws the plots in docs/images."""

import os
import platform

from benchmarks import conversation, cost, overhead, plots, proxy, sockets, transport

print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
plots.cost(cost.run())
overhead.run()
plots.latency(sockets.run())
proxy.run()
conversation.run()
transport.run()
