"""Keeps reasoning and responses between requests, where the setting `memory` asks for that."""
