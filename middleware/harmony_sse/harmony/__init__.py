"""Model output to turn events. Nothing here does I/O or knows a wire format.

             ┌▶ tap ─▶ probation ─▶ tokens ──────┐
Delta ─▶ reader                                  ├▶ router ─▶ bodies ─▶ turn ─▶ events
             └▶ engine_text ─┬▶ fields ─▶ lexer ─┘                       ▲
                             └▶ engine_calls ────────────────────────────┘
"""
