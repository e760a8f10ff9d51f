"""From the upstream's bytes to the client's."""
