"""`make picture`: the README's picture, drawn from a run of the demo."""

import io
import logging
import re
from pathlib import Path

from rich.console import Console

from harmony_sse.cli import demo

logging.disable(logging.WARNING)
for scene in ("empty", "lost", "healthy", "loop", "contract"):
    del demo.SCENES[scene]
console = Console(record=True, width=118, file=io.StringIO(), force_terminal=True)
demo.run(serve=False, port=0, console=console)
picture = console.export_svg(title="make demo", unique_id="demo")
Path(__file__).with_name("images").joinpath("demo.svg").write_text(re.sub(r"(?s)@font-face \{.*?\}", "", picture))
