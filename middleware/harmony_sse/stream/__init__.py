"""From the upstream's bytes to the client's. Nothing here knows an API, or does I/O.

bytes ─▶ generation ─▶ Source ─▶ facts ─▶ choice: reader, turn, Filters ─▶ events ─▶ Sink ─▶ bytes

`reply.py` drives that, and `fast_path.py` skips it for events that differ from the last only in their text
and a few values.
"""
