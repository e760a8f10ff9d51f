"""From a client's request to the requests that go upstream."""
