"""JSON, server-sent events and errors: what every other package is built on."""
