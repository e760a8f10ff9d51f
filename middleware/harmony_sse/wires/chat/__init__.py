"""The Chat Completions wire: requests to the upstream, and its chunks into a turn and out again."""
