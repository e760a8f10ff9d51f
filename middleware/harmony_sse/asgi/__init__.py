"""One request's life over ASGI. `exchange.py` has the loop."""
