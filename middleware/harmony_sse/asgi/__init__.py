"""One request's life over ASGI.

dispatch ─▶ exchange ─▶ attempt (one upstream request) ─▶ a Reply ─▶ client
"""
