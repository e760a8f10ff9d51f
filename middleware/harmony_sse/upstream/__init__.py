"""What a process knows of the app that it wraps: its models, its routes and its limits, and how to call it."""
