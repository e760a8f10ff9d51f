"""Repairs gpt-oss (Harmony) chat streams, so that reasoning, content and tool calls land in the right fields."""

from .harmony.events import Answer, End, Reasoning, ToolCall
from .middleware import HarmonyMiddleware
from .parser import HarmonyParser
from .repairs import Repair, Report
from .settings import Settings
from .transport import AsyncHarmonyTransport, HarmonyTransport

__all__ = [
    "Answer",
    "AsyncHarmonyTransport",
    "End",
    "HarmonyMiddleware",
    "HarmonyParser",
    "HarmonyTransport",
    "Reasoning",
    "Repair",
    "Report",
    "Settings",
    "ToolCall",
]
