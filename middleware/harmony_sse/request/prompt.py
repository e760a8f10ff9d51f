"""Renders a conversation as the token ids of a Harmony prompt, as the engine would.

The Harmony library writes the system message and describes the tools. The other messages are framed here,
so that their text can be encoded in short steps: the library holds the GIL, and its cost is the square of the longest
run of one class of characters. Text is cut where the tokenizer would cut it anyway, which gives the same ids.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..base.codec import dumps
from ..engines import Engine
from ..harmony.markers import AT_MARKERS, CALL, CHANNEL, CONSTRAIN, END, ID_OF, MESSAGE, START
from ..harmony.read.tokens import NEXT_MESSAGE, TURN_START, Vocabulary
from .conversation import Conversation, Message, Messages, Options, PastCall, Tool
from .upstream_request import SentText

MAX_COUNTED = 1 << 20  # tokens; a count is to show that a prompt is too long, so this is past any context
_PIECE = 512  # characters, and on to the next cut
_MAX_PIECE_BYTES = 4096  # as one run, about 10 ms
_LONG_PIECE_BYTES = 2 * _PIECE
_MAX_LONG_PIECES_COST = 60 * _MAX_PIECE_BYTES**2
_MAX_CHARS_A_TOKEN = 16  # on average; prose has four
# Before a space, between a word and punctuation other than an apostrophe, and between a letter and a digit.
_CUT = re.compile(r"(?<=\S)(?= )|(?<=[^\W_])(?=[\n!-&(-/:-@\[-`{-~、。，])|(?<=[a-zA-Z])(?=[0-9])")
_LONG_RUN = re.compile(r"(\S{256})")
_INSTRUCTING_ROLES = ("system", "developer")
_MAX_TOOLS_BYTES = 256 << 10  # the library describes them in one step, which takes about 70 ms at this size


class Unrenderable(ValueError):
    """The prompt is left to the engine: it holds what only the engine knows, or would cost too much."""


class PromptText:
    """The ids of a prompt as it grows. Raises Unrenderable once it cannot fit the context."""

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self.ids: list[int] = []
        self._vocabulary = vocabulary
        self._context = context
        self._chars = 0
        self._cost = 0

    def add_ids(self, ids: Iterable[int]) -> None:
        self.ids += ids
        if len(self.ids) >= self._context:
            raise Unrenderable("context")

    def add_text(self, text: str) -> None:
        """Marker-like text stays ordinary tokens."""
        for piece in self._pieces(text):
            self.add_ids(self._vocabulary.encode(piece))

    def check(self, text: str) -> None:
        """For text that the library is about to encode by itself."""
        for _ in self._pieces(text):
            pass

    def _pieces(self, text: str) -> Iterator[str]:
        self._chars += len(text)
        if self._chars > self._context * _MAX_CHARS_A_TOKEN:
            raise Unrenderable("context")
        start = 0
        while start < len(text):
            horizon = start + _MAX_PIECE_BYTES + 1
            cut = _CUT.search(text, start + _PIECE, horizon)
            piece = text[start : cut.start() if cut else horizon]
            self._charge(len(piece.encode(errors="replace")))
            yield piece
            start += len(piece)

    def _charge(self, size: int) -> None:
        if size > _LONG_PIECE_BYTES:
            self._cost += size**2
        if size > _MAX_PIECE_BYTES or self._cost > _MAX_LONG_PIECES_COST:
            raise Unrenderable("a long run of one kind of character")


@dataclass(frozen=True, slots=True)
class Library:
    """The Harmony library, loaded."""

    encoding: Any
    vocabulary: Vocabulary


def as_the_engine_reads(conversation: Conversation, options: Options, engine: Engine) -> Conversation:
    """With what the engine's own chat route would have assumed, or left out."""
    shows_tools = options.tools.offered or engine.shows_forbidden_tools
    return replace(
        conversation,
        messages=tuple(_with_parts_joined(message, engine) for message in conversation.messages),
        effort=conversation.effort or engine.default_effort,
        tools=conversation.tools if shows_tools else (),
    )


def _with_parts_joined(message: Message, engine: Engine) -> Message:
    if not message.parts and not engine.strips_text:
        return message
    parts = message.parts or (message.text,)
    return replace(message, text=engine.between_parts.join(map(str.strip, parts) if engine.strips_text else parts))


def render_prompt(conversation: Conversation, engine: Engine, library: Library, context: int) -> list[int]:
    """The prompt, up to and including `<|start|>assistant`."""
    if not conversation.messages:
        raise Unrenderable("messages")
    prompt = PromptText(library.vocabulary, context)
    identity, instructions, history = _instructions_apart(conversation.messages, engine)
    system, tools = _system_and_tools(conversation, library.encoding, prompt)
    if identity:
        _, _, rest = library.vocabulary.decode(system[system.index(ID_OF[MESSAGE]) + 1 : -1]).decode().partition("\n")
        _message(prompt, "system", "", f"{identity}\n{rest}")
    else:
        prompt.add_ids(system)
    if instructions or tools or engine.system_is_identity:
        _developer(prompt, instructions, tools)
    _history(prompt, history, engine)
    return prompt.ids


def render_after(head: Sequence[int], history: Messages, engine: Engine, library: Library, context: int) -> list[int]:
    """A prompt of the engine's that ends in `<|start|>assistant`, with these messages before that."""
    if tuple(head[-len(TURN_START) :]) != TURN_START:
        raise Unrenderable("template")
    prompt = PromptText(library.vocabulary, context)
    prompt.add_ids(head[: -len(TURN_START)])
    _history(prompt, history, engine)
    return prompt.ids


def render_turn(sent: SentText, vocabulary: Vocabulary, room: int) -> list[int]:
    """The messages that a failed turn has sent, closed, and the start of the next one."""
    turn = PromptText(vocabulary, room)
    for channel, text in (("analysis", sent.reasoning), ("commentary", sent.preamble)):
        if text:
            turn.add_ids(vocabulary.header(channel))
            turn.add_text(text)
            turn.add_ids(NEXT_MESSAGE)
    return turn.ids


def size_of(prompt: str, vocabulary: Vocabulary) -> int | None:
    """The tokens in an engine's own text. None where to count them would cost too much."""
    counted = PromptText(vocabulary, MAX_COUNTED)
    try:
        for at, text in enumerate(AT_MARKERS.split(prompt)):
            if at % 2:
                counted.add_ids([ID_OF[text]])
                continue
            for piece in _LONG_RUN.split(text):  # each cut may add a token
                counted.add_text(piece)
    except Unrenderable:
        return None
    return len(counted.ids)


def _instructions_apart(messages: Messages, engine: Engine) -> tuple[str, str, Messages]:
    """What stands for the model's identity, the instructions at the top, and the other messages."""
    if not all(message.is_plain for message in messages):
        raise Unrenderable("messages")
    if engine.system_is_identity:
        others = tuple(message for message in messages if message.role not in _INSTRUCTING_ROLES)
        return _all_text_of("system", messages), _all_text_of("developer", messages), others
    if messages[0].role in _INSTRUCTING_ROLES:
        return "", messages[0].text, messages[1:]
    return "", "", messages


def _all_text_of(role: str, messages: Messages) -> str:
    return "\n".join(message.text for message in messages if message.role == role and message.text)


def _system_and_tools(conversation: Conversation, encoding: Any, prompt: PromptText) -> tuple[list[int], list[int]]:
    """The whole system message, and the part of the developer message that describes the tools."""
    import openai_harmony as harmony

    tools = conversation.tools
    _check_tools(tools, prompt)
    try:
        messages = [_system(harmony, conversation.effort)]
        if tools:
            messages.append(_tools(harmony, tools))
        ids = list(encoding.render_conversation(harmony.Conversation.from_messages(messages)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unrenderable(type(error).__name__) from None  # the library's own message may quote the prompt
    system_end = ids.index(ID_OF[END]) + 1
    tools_start = ids.index(ID_OF[MESSAGE], system_end) + 1 if tools else system_end
    return ids[:system_end], ids[tools_start:-1]


def _check_tools(tools: Sequence[Tool], prompt: PromptText) -> None:
    fields = [[tool.name, tool.description, tool.parameters] for tool in tools]
    as_json = dumps(fields)  # the library writes default values so
    are_functions = all(tool.kind == "function" and tool.name for tool in tools)
    if not are_functions or len(as_json) > _MAX_TOOLS_BYTES:
        raise Unrenderable("tools")
    for text in (as_json.decode(), *_strings_in(fields)):
        prompt.check(text)


def _strings_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item


def _system(harmony: Any, effort: str) -> Any:
    content = harmony.SystemContent.new().with_conversation_start_date(datetime.date.today().isoformat())
    if effort:
        content = content.with_reasoning_effort(harmony.ReasoningEffort(effort.capitalize()))
    return harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)


def _tools(harmony: Any, tools: Sequence[Tool]) -> Any:
    described = [harmony.ToolDescription.new(tool.name, tool.description or "", tool.parameters) for tool in tools]
    content = harmony.DeveloperContent.new().with_function_tools(described)
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def _developer(prompt: PromptText, instructions: str, tools: Sequence[int] = ()) -> None:
    _header(prompt, "developer")
    if instructions:
        gap = "\n\n" if tools else ""
        prompt.add_text(f"# Instructions\n\n{instructions}{gap}")
    prompt.add_ids([*tools, ID_OF[END]])


def _history(prompt: PromptText, history: Messages, engine: Engine) -> None:
    """The messages, and the start of the turn that follows them."""
    # The model is trained to see its reasoning across tool calls, and never after an answer.
    last_answer = max((at for at, message in enumerate(history) if _is_answer(message)), default=-1)
    names: dict[str, str] = {}
    for at, message in enumerate(history):
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.calls}
            _assistant(prompt, message, engine, keep_reasoning=at > last_answer)
        elif message.role == "tool":
            name = names.get(message.call_id) or message.name
            _message(prompt, f"functions.{name} to=assistant", "commentary", message.text)
        elif message.role in _INSTRUCTING_ROLES:
            _developer(prompt, message.text)
        elif message.role == "user":
            _message(prompt, "user", "", message.text)
        else:
            raise Unrenderable("role")
    prompt.add_ids(TURN_START)


def _assistant(prompt: PromptText, message: Message, engine: Engine, *, keep_reasoning: bool) -> None:
    reasoning = ("analysis", message.reasoning if keep_reasoning else "")
    preamble = ("commentary", message.text if message.calls else "")
    for channel, text in (preamble, reasoning) if engine.replays_preamble_first else (reasoning, preamble):
        if text:
            _message(prompt, "assistant", channel, text)
    if _is_answer(message):
        _message(prompt, "assistant", "final", message.text)
    for call in message.calls:
        _call(prompt, call, engine)


def _call(prompt: PromptText, call: PastCall, engine: Engine) -> None:
    prompt.add_ids([ID_OF[START]])
    prompt.add_text(f"assistant to=functions.{call.name}")
    prompt.add_ids([ID_OF[CHANNEL]])
    if engine.constrains_replayed_calls:
        prompt.add_text("commentary ")
        prompt.add_ids([ID_OF[CONSTRAIN]])
        prompt.add_text("json")
    else:
        prompt.add_text("commentary json")
    prompt.add_ids([ID_OF[MESSAGE]])
    prompt.add_text(call.arguments)
    prompt.add_ids([ID_OF[CALL]])


def _message(prompt: PromptText, role: str, channel: str, text: str) -> None:
    _header(prompt, role, channel)
    prompt.add_text(text)
    prompt.add_ids([ID_OF[END]])


def _header(prompt: PromptText, role: str, channel: str = "") -> None:
    prompt.add_ids([ID_OF[START]])
    prompt.add_text(role)
    if channel:
        prompt.add_ids([ID_OF[CHANNEL]])
        prompt.add_text(channel)
    prompt.add_ids([ID_OF[MESSAGE]])


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and bool(message.text) and not message.calls
