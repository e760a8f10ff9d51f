"""`harmony-sse doctor`: what works on an engine, what is misconfigured, and the settings to use."""

from __future__ import annotations

import asyncio
from typing import Literal

from rich.console import Console
from rich.text import Text

from ..base.codec import Json, as_object, as_objects, as_text
from ..base.upstream_errors import complaint_in
from ..engines import GENERIC, Engine
from ..exchange.library import Loader
from ..harmony.header import opens_with_header
from ..harmony.markers import CALL, CHANNEL, ID_OF
from ..harmony.spellings import spelling_of
from ..models import DEFAULT_CONTEXT, models_in
from ..request.prompt import Library, render_prompt
from ..settings import Settings
from ..wires.chat import ids
from ..wires.chat.chunk import Chunk, read_choice
from ..wires.chat.completions import completion_request
from ..wires.chat.request import ChatRequest
from .display import printable
from .upstream import Upstream

_Verdict = Literal["ok", "note", "problem"]
_STYLE = {"ok": "green", "note": "yellow", "problem": "bold red"}
_MAX_TOKENS = 256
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


def run(url: str, model: str | None, api_key: str | None, timeout: float) -> bool:
    """Returns whether all is well."""

    async def examine() -> bool:
        async with Upstream(url, api_key, timeout) as upstream:
            return await _Doctor(upstream, model).examine()

    return asyncio.run(examine())


class _Doctor:
    def __init__(self, upstream: Upstream, model: str | None) -> None:
        self._upstream = upstream
        self._model = model
        self._engine: Engine = GENERIC
        self._console = Console(soft_wrap=True)
        self._flags: list[str] = []
        self._problems = 0
        self._wants_completions = False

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
        models = models_in(listing) if status == 200 else {}
        settings = Settings()
        claimed = [name for name, model in models.items() if settings.claims(name, *model.names)]
        self._model = self._model or next(iter(claimed or models), None)
        if self._model is None or status in _UNAUTHORIZED + _UNREACHABLE:
            self._say("problem", "engine", f"/v1/models: {_complaint(status, listing)}{_advice(status)}")
            return False
        self._engine = models[self._model].engine if self._model in models else GENERIC
        self._report_model(is_claimed=self._model in claimed or settings.claims(self._model))
        return True

    def _report_model(self, is_claimed: bool) -> None:
        verdict: _Verdict = "note" if self._engine is GENERIC else "ok"
        self._say(verdict, "engine", f"{self._engine.name}, model {self._model}")
        if not is_claimed:
            self._say("note", "model", "its name does not say gpt-oss, so it has to be claimed by name")
            self._flags.append(f"--models {self._model}")

    async def _check_features(self) -> None:
        answer = await self._chat("chat", "Say hello.")
        if not answer:
            return
        self._check_parsers(answer)
        library = self._check_library()
        tapped = await self._check_tap(library)
        await self._check_calls(tapped)
        resumes = await self._check_resume(library)
        self._say("ok", "retry", "works wherever chat does")
        if resumes and self._wants_completions:
            self._flags.append(_USE_COMPLETIONS)
        flags = " ".join(self._flags) or "the defaults"
        self._console.print(Text(printable(f"\nSettings to use: {flags}")))

    def _request(self, question: str) -> Json:
        return {"model": self._model, "messages": [{"role": "user", "content": question}], "max_tokens": _MAX_TOKENS}

    async def _chat(self, topic: str, question: str, tapped: bool = False, **fields: object) -> Chunk | None:
        request = self._request(question) | fields
        if tapped:
            request = (self._engine.tap and ids.asking_for_ids(request, self._engine.tap)) or request
        status, reply = await self._upstream.ask("chat/completions", request)
        choices = as_objects(reply.get("choices"))
        if status != 200 or not choices:
            self._say("problem", topic, _complaint(status, reply))
            return None
        token_ids = ids.take_ids(reply, choices[0], hide=False)
        return read_choice(b"", reply, choices[0], whole=True, ids=token_ids)

    def _check_parsers(self, answer: Chunk) -> None:
        if opens_with_header(answer.delta.content):
            self._say("problem", "parsers", "off: raw Harmony arrives as content (the middleware routes it)")
        elif not answer.delta.reasoning and spelling_of(answer.delta.content) == "stripped":
            self._say("problem", "parsers", "off, with the markers stripped: headers can only be guessed")
            self._wants_completions = True
        elif not answer.delta.content and answer.finish != "length":
            self._say("problem", "parsers", "the answer was lost: the reply has no content")
            self._wants_completions = True
        else:
            self._say("ok", "parsers", "no Harmony leaks into the answer")

    def _check_library(self) -> Library | None:
        loader = Loader()
        loader.start()
        loader.finished.wait()
        verdict = "ok" if loader.library else self._verdict_without_resume()
        self._say(verdict, "vocabulary", loader.problem or "loaded")
        return loader.library

    def _verdict_without_resume(self) -> _Verdict:
        """It is a problem only on an engine that is known to resume."""
        return "problem" if self._engine.completions else "note"

    async def _check_tap(self, library: Library | None) -> bool:
        """Returns whether the engine sends token ids."""
        if not self._engine.tap:
            self._say("note", "tap", "not possible: this engine sends no token ids")
            self._wants_completions |= self._engine.completions
            return False
        answer = await self._chat("tap", "Say hello.", tapped=True)
        if answer and ID_OF[CHANNEL] in answer.delta.ids:
            if library:
                self._say("ok", "tap", "works")
            else:
                self._say("note", "tap", "would work, with the vocabulary")
            self._wants_completions = False
            return True
        if answer:
            self._say("problem", "tap", f"no token ids came, so what the parser drops is lost; use {_USE_COMPLETIONS}")
        self._wants_completions = True
        return False

    async def _check_calls(self, tapped: bool) -> None:
        answer = await self._chat("tool calls", "What time is it? Use the tool.", tapped, tools=[_TOOL])
        if not answer:
            return
        model_made_call = ID_OF[CALL] in answer.delta.ids or "to=functions" in answer.delta.content
        if answer.delta.calls:
            self._say("ok", "tool calls", "parsed by the engine")
        elif model_made_call:
            finding = "the tool parser is off: the model made a call, and the engine gave none"
            self._say("problem", "tool calls", finding)
        else:
            self._say("note", "tool calls", "not checked: the model made no call")

    async def _check_resume(self, library: Library | None) -> bool:
        if not library:
            self._say("note", "resume", "not checked: it needs the vocabulary")
            return self._engine.completions
        chat = self._request("Say hello.")
        prompt = render_prompt(ChatRequest().read(chat), library, DEFAULT_CONTEXT)
        request = completion_request(chat, self._engine, prompt, 16, 0)
        status, reply = await self._upstream.ask("completions", request)
        text = "".join(as_text(choice.get("text")) for choice in as_objects(reply.get("choices")))
        if status == 200 and opens_with_header(text):
            self._say("ok", "resume", "works" if self._engine.completions else f"works with {_USE_COMPLETIONS}")
            return True
        why = "no markers came back: they are stripped" if status == 200 else _complaint(status, reply)
        self._say(self._verdict_without_resume(), "resume", f"/v1/completions: {why}")
        if self._engine.completions:
            self._flags.append("--no-resume")
        return False


def _complaint(status: int, reply: Json) -> str:
    complaint = complaint_in(reply)
    is_from_relay = as_object(reply.get("error")).get("code") in _NO_ANSWER
    if is_from_relay:
        return complaint
    return f"HTTP {status}: {complaint or 'no usable answer'}"


def _advice(status: int) -> str:
    """What to try when /v1/models names no model."""
    if status in _UNAUTHORIZED:
        return "; pass --api-key"
    if status < 500:
        return "; pass --model"
    return ""
