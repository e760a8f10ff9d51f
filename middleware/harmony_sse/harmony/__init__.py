"""Model output to turn events. Nothing here does I/O or knows a wire format.

text ─▶ fields ─▶ lexer ─┐
token ids ─▶ tokens ─────┴▶ router ─▶ turn ─▶ events
parsed calls ─▶ engine_calls ─────────┘

`reader.TurnReader` chooses among these ways in.
"""
