"""From a client's request to the requests that go upstream. Nothing here knows an API, or changes its input.

request ─▶ RequestFormat ─▶ Options, Conversation ─▶ history ─▶ Plan ─▶ UpstreamRequest
"""
