"""One request's life over ASGI.

intake ─▶ exchange ─▶ attempt (one upstream request) ─▶ a Reply ─▶ client
"""
