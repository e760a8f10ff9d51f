"""Harmony's grammar: from text and markers to the messages of a turn."""
