"""What the operator gets to know of each response: logs, metrics, callbacks, spans and recordings."""
