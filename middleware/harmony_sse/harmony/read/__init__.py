"""Reads what an engine sends, as text or as token ids, into a turn, and judges how that has ended."""
