"""Model output to turn events. Nothing here does I/O or knows an API.

             ┌▶ tap ─▶ id_check ─▶ tokens ────────────┐
Delta ─▶ reader                                       ├▶ router ─▶ bodies ─▶ turn ─▶ events
             └▶ engine_text ─┬▶ parsed_text ─▶ lexer ─┘                       ▲
                             └▶ engine_calls ─────────────────────────────────┘
"""
