"""The forms in which people save a turn. `pasted.py` says in which order they are tried."""
