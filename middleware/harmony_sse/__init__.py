"""Repairs gpt-oss (Harmony) chat streams, so that reasoning, content and tool calls land in the right fields."""

from .harmony.events import Answer, End, Reasoning, ToolCall
from .middleware import HarmonyMiddleware
from .parser import HarmonyParser
from .repairs import Repair, Report
from .settings import Settings

__all__ = [
    "Answer",
    "End",
    "HarmonyMiddleware",
    "HarmonyParser",
    "Reasoning",
    "Repair",
    "Report",
    "Settings",
    "ToolCall",
]
