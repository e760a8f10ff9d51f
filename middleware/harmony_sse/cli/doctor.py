"""`harmony-sse doctor`: what works on an engine, what is lost, and the settings to use.

It judges by what a client gets through the real middleware, so the engine sees the requests that a proxy would send.
"""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Literal

from rich.console import Console
from rich.text import Text

from ..base.codec import Json, as_object, load_object
from ..base.upstream_errors import error_text_in
from ..engines import ENGINES, GENERIC, Engine, Model, Preference, Tap, path_of
from ..harmony.grammar.header import opens_with_header
from ..harmony.read.spellings import spelling_of
from ..settings import Settings
from ..upstream.discovery import models_in
from ..upstream.vocabulary import Loader
from .context import FOR_AGENTS, about_context, context_of
from .display import printable
from .probe import Connection, EngineReply, Probe, ProbeResult

_Verdict = Literal["ok", "note", "problem"]
_STYLE = {"ok": "green", "note": "yellow", "problem": "bold red"}
_MAX_FINDING = 400  # characters
_UNAUTHORIZED = (401, 403)
_UNREACHABLE = (502, 504)
_NO_ANSWER = ("upstream_unavailable", "upstream_timeout", "upstream_disconnected")
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "The time now.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_USE_COMPLETIONS = "--source completions"
_WITHOUT_TAP = "what the engine's parser drops is lost, and a wrong turn that looks whole goes out"
_WITHOUT_RESUME = "a failed turn is generated again from the start, and is an error once its answer has begun"


def run(upstream: Connection, model: str | None, settings: Settings) -> bool:
    """Returns whether all is well."""

    async def examine() -> bool:
        async with upstream:
            return await _Doctor(upstream, model, settings).examine()

    return asyncio.run(examine())


class _Doctor:
    def __init__(self, upstream: Connection, model: str | None, settings: Settings) -> None:
        self._upstream = upstream
        self._model = model
        self._settings = replace(settings, mode="repair", metrics=False, memory="off", record="", on_empty="pass")
        self._engine: Engine = GENERIC
        self._has_library = False
        self._console = Console(soft_wrap=True)
        self._flags: list[str] = []
        self._problems = 0

    async def examine(self) -> bool:
        if await self._check_engine():
            await self._check_features()
        self._console.print(f"Problems found: {self._problems}." if self._problems else "All is well.")
        return not self._problems

    def _say(self, verdict: _Verdict, topic: str, finding: str) -> None:
        if verdict == "problem":
            self._problems += 1
        label = (f"{verdict:8}", _STYLE[verdict])
        self._console.print(Text.assemble(label, f"{topic:12}", printable(finding[:_MAX_FINDING])))

    async def _check_engine(self) -> bool:
        """Returns whether there is a model to try."""
        status, listing = await self._upstream.ask("models")
        named = ENGINES.get(self._settings.engine)
        models = models_in(listing, named) if status == 200 else {}
        claimed = [name for name, model in models.items() if self._settings.claims(*model.names)]
        name = self._model = self._model or next(iter(claimed or models), None)
        if name is None or status in _UNAUTHORIZED + _UNREACHABLE:
            self._say("problem", "engine", f"/v1/models: {_problem(status, listing)}{_advice(status)}")
            return False
        self._engine = models.get(name, Model(named or GENERIC)).by_name(name).engine
        self._say("note" if self._engine is GENERIC else "ok", "engine", f"{self._engine.name}, model {name}")
        if name not in claimed and not self._settings.claims(name):
            self._say("note", "model", "its name does not say gpt-oss, so it has to be claimed by name")
            self._flags.append(f"--models {name}")
            self._settings = replace(self._settings, models=["*"])
        return True

    async def _check_features(self) -> None:
        self._check_library()
        probe = Probe(self._upstream, self._settings)
        greeting = await probe.ask(self._request("Say hello."))
        if not self._check_answer(greeting):
            return
        call = await probe.ask(self._request("What time is it? Use the tool.", tools=[_TOOL]))
        # The first request may have shown the middleware a better route.
        has_moved = bool(call.replies) and not call.turn.is_chat
        way = call if has_moved else greeting
        if way.turn.is_chat:
            await self._check_chat_route(way, probe)
        else:
            self._check_completions_route(way.turn, has_asked_twice=greeting.replies[0].status == 400)
        self._check_call(call)
        await self._check_context()
        self._check_retry()
        flags = " ".join(self._flags) or "the defaults"
        self._console.print(Text(printable(f"\nSettings to use: {flags}")))

    def _request(self, question: str, **fields: object) -> Json:
        """As most clients send it: streamed, and with no budget."""
        return {"model": self._model, "messages": [{"role": "user", "content": question}], "stream": True, **fields}

    @property
    def _raw_path(self) -> str:
        return path_of(self._engine.raw_route)

    @property
    def _may_have_completions(self) -> bool:
        """Whether only a try can tell."""
        return self._engine is GENERIC or (self._engine.takes_text and not self._engine.completions)

    async def _check_context(self) -> None:
        if self._engine.context_route:
            context = await context_of(self._upstream, self._engine, self._model or "")
            verdict: _Verdict = "note" if context is None else "ok" if context >= FOR_AGENTS else "problem"
            self._say(verdict, "context", about_context(context, self._engine))

    def _check_library(self) -> None:
        is_needed = self._engine.needs_vocabulary or self._settings.source == "completions"
        if not is_needed and not self._may_have_completions:
            return
        loader = Loader().wait()
        self._has_library = loader.library is not None
        if loader.problem:
            self._say("problem" if is_needed else "note", "vocabulary", loader.problem)
        else:
            self._say("ok", "vocabulary", "loaded")

    def _check_answer(self, outcome: ProbeResult) -> bool:
        """Returns whether the engine gave a turn at all."""
        if self._has_failed("chat", outcome):
            return False
        if outcome.seen.content or outcome.seen.finish_reason == "length":
            self._say("ok", "chat", "the answer arrives")
        else:
            self._say("problem", "chat", "the answer was lost: the reply has no content")
        return True

    def _has_failed(self, topic: str, outcome: ProbeResult) -> bool:
        if outcome.status != 200 or not outcome.replies:
            self._say("problem", topic, _problem_in(outcome.status, outcome.body))
        elif error := outcome.seen.error:
            self._say("problem", topic, error)
        else:
            return False
        return True

    def _check_completions_route(self, reply: EngineReply, *, has_asked_twice: bool) -> None:
        if not reply.has_markers:
            self._say("problem", "route", f"{self._raw_path} gives its text with the markers stripped")
            self._flags.append("--source chat")
            return
        self._say("ok", "route", f"{self._raw_path}, so the engine's parsers are skipped")
        if has_asked_twice:
            self._say("note", "context", "the engine takes fewer tokens than /v1/models says, and is asked for those")
        if reply.has_tokens or (self._engine.completions_tap is Tap.TEXT and self._settings.tap):
            self._say("ok", "tap", "works")
        else:
            self._say("note", "tap", "no token ids come, so an answer that spells a marker unquoted is cut there")
        if self._settings.resume and self._settings.retries:
            self._say("ok", "resume", "on, through the same route")
        else:
            self._say("note", "resume", "switched off")

    async def _check_chat_route(self, outcome: ProbeResult, probe: Probe) -> None:
        first = outcome.replies[0]
        if outcome.question:
            self._say(
                "problem", "route", f"chat, as the engine did not show its prompt: {_why_no_prompt(outcome.question)}"
            )
        elif first.is_chat:
            self._say("ok", "route", "/v1/chat/completions")
        else:
            self._say("problem", "route", f"chat, as {self._raw_path} fails: {_why(first)}")
        loses_text = self._check_tap(outcome.turn)
        self._check_parsers(outcome.turn)
        if not await self._check_resume(probe):
            return
        if loses_text:
            has_own_way = self._engine.prefers_completions is not Preference.NEVER and self._settings.source == "chat"
            self._flags.append("--source auto" if has_own_way else _USE_COMPLETIONS)
        elif self._engine.damages_history:
            self._say("note", "agents", f"its chat route damages replayed calls and reasoning: use {_USE_COMPLETIONS}")

    def _check_tap(self, reply: EngineReply) -> bool:
        """Returns whether the engine's parser can lose text."""
        if reply.has_tokens:
            self._say("ok", "tap", "works")
            return False
        if opens_with_header(reply.seen.content):
            self._say("ok", "tap", "not needed, as the engine drops nothing")
            return False
        if not self._engine.tap:
            self._say("note", "tap", f"this route gives no tokens, so {_WITHOUT_TAP}")
        elif not self._settings.tap or (self._engine.needs_vocabulary and not self._has_library):
            self._say("note", "tap", f"off, so {_WITHOUT_TAP}")
        else:
            self._say("problem", "tap", f"the tokens of a header did not come, so {_WITHOUT_TAP}")
        return True

    def _check_parsers(self, reply: EngineReply) -> None:
        seen = reply.seen
        is_stripped = not seen.reasoning and spelling_of(seen.content) == "stripped"
        if is_stripped and not reply.has_tokens:
            self._say("problem", "parsers", "off, with the markers stripped: headers can only be guessed")
        elif is_stripped or opens_with_header(seen.content):
            self._say("note", "parsers", "off, which does no harm: the middleware routes the text")
        else:
            self._say("ok", "parsers", "on")

    async def _check_resume(self, probe: Probe) -> bool:
        """Returns whether the raw route is fit for a rendered prompt."""
        request = self._request("Say hello.", tools=[_TOOL])  # with tools, the model writes the next header itself
        if self._may_have_completions and self._has_library:
            return await self._check_unknown_completions(request)
        outcome = await probe.ask(request, fail_first=True) if self._engine.completions else None
        resumes = [reply for reply in outcome.replies if not reply.is_chat] if outcome else []
        if not resumes:
            self._say("note", "resume", f"none, so {_WITHOUT_RESUME}")
            return False
        if resumes[-1].has_markers:
            self._say("ok", "resume", "works")
            return True
        self._say("problem", "resume", f"{self._raw_path}: {_why(resumes[-1])}; so {_WITHOUT_RESUME}")
        self._flags.append("--no-resume")
        return False

    async def _check_unknown_completions(self, request: Json) -> bool:
        outcome = await Probe(self._upstream, replace(self._settings, source="completions")).ask(request)
        is_fit = any(not reply.is_chat and reply.has_markers for reply in outcome.replies)
        self._say("note", "resume", f"works with {_USE_COMPLETIONS}" if is_fit else f"none, so {_WITHOUT_RESUME}")
        return is_fit

    def _check_retry(self) -> None:
        if not self._settings.retries:
            self._say("note", "retry", "switched off")
        elif self._engine.may_be_hosted:
            self._say("ok", "retry", "on; a hosted provider bills each one")
        else:
            self._say("ok", "retry", "on")

    def _check_call(self, outcome: ProbeResult) -> None:
        if self._has_failed("tool calls", outcome):
            return
        engines = outcome.turn.seen
        is_from_tokens = outcome.turn.is_chat and not engines.tool_calls and "to=" not in engines.content
        if not outcome.seen.tool_calls and not outcome.seen.content:
            self._say("problem", "tool calls", "the turn was lost: the reply has no call and no content")
        elif not outcome.seen.tool_calls:
            self._say("note", "tool calls", "not checked: the model made no call")
        elif is_from_tokens:
            finding = "the tool parser is off: the tap finds the calls, but a request that cannot be tapped loses them"
            self._say("note", "tool calls", finding)
        else:
            self._say("ok", "tool calls", "they arrive")


def _why(reply: EngineReply) -> str:
    if reply.status != 200:
        return _problem_in(reply.status, reply.body)
    return reply.seen.error or "no markers came back"


def _why_no_prompt(question: EngineReply) -> str:
    return "none came" if question.status == 200 else _problem_in(question.status, question.body)


def _problem_in(status: int, body: bytes) -> str:
    return _problem(status, load_object(body) or {})


def _problem(status: int, reply: Json) -> str:
    said = error_text_in(reply)
    is_from_relay = as_object(reply.get("error")).get("code") in _NO_ANSWER
    if is_from_relay:
        return said
    return f"HTTP {status}: {said or 'no usable answer'}"


def _advice(status: int) -> str:
    """What to try when /v1/models names no model."""
    if status in _UNAUTHORIZED:
        return "; pass --api-key"
    if status < 500:
        return "; pass --model"
    return ""
