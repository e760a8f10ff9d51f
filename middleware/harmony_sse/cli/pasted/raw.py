"""Raw Harmony, as text or as token ids, told apart from text that only quotes some."""

from __future__ import annotations

import re

from ...harmony.markers import CHANNEL, END, MARKER, MARKER_OF, MESSAGE, TERMINATORS
from ...harmony.read.spellings import spelling_of
from ...upstream.vocabulary import NoVocabulary, local_library
from .found import Block, Pasted, Unreadable

_PROMPT = re.compile(r"<\|start\|>(?:system|developer|user|functions\.)")
_HEADER_WORDS = re.compile(r"(?:\s|assistant|analysis|commentary|final|json|to=[\w.-]++)*+")
_STREAM_EVENT = re.compile(r"data: ?\{")
_RESPONSE_KEY = re.compile(r"""["'](?:choices|output)["']\s*:\s*\[""")
_PRINTED_OBJECT = re.compile(r"""\b[A-Z]\w*+\(\s*+\w++=|\b(?:content|text)=["']|\A\s*(?:tensor|array)\(""")
_LOG_SIGN = re.compile(
    r"\A\W{0,8}(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d|[A-Z][a-z]{2} +\d+ \d\d:|[IWE]\d{4} )"  # a time
    r"|\A.{0,80}?\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|Traceback)\b"
    r"|\A[\w./-]++ *+[|=:]"  # a container's name, or a label
    r"|\A(?:\[[^\]\n]*+\]|[$>#%]) "  # a tag, a shell's prompt or a quotation
    r"|\A(?:\(\S++\) )?(?:\S{1,80}@\S{1,200}[$#%] |PS \S++ |>>> )"  # a longer prompt
    r"|\A\x1b"  # a colour
    r"""|["'](?:content|text|message|msg|log)\\*+["']: ?"""
    r"|(?i:output|response|reply|content|text|got|returned|error) ?[:=]"
)
_INTRODUCES = re.compile(r"""[\s:="'`(\[,]""")
_NEXT_TURN = re.compile(
    r"(?:(?<=<\|return\|>)|(?<=<\|call\|>))[ \t]*+\n\s*+(?=<\|channel\|>|<\|start\|>assistant)",
)
_FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
_OPENING_LINE = re.compile(r"\n(?:<\|start\|>assistant)?<\|channel\|>(?:analysis|final)<\|message\|>")
_BARE_LIST = re.compile(r"\s*+\d{1,9}+(?:[\s,]++\d{1,9}+)++[\s,]*+")
_VOCABULARY_SIZE = 201088


def opens_as_output(text: str) -> bool:
    """Whether the first words can only be the model's."""
    text = text.lstrip()
    marker = MARKER.search(text)
    lead = text[: marker.start()] if marker else text
    if marker and _HEADER_WORDS.fullmatch(lead):
        return True
    first_line = lead.partition("\n")[0]
    return spelling_of(text) in ("stripped", "tags") and not _STREAM_EVENT.search(first_line)


def has_whole_header(text: str) -> bool:
    return CHANNEL in text and MESSAGE in text


def is_prompt(text: str) -> bool:
    return bool(_PROMPT.match(text.lstrip()))


def refuse_printed_object(block: Block) -> None:
    if found := _PRINTED_OBJECT.search(block.text):
        raise Unreadable(
            f"line {block.line_at(found.start())}: this is an SDK's printed object; "
            "save its JSON instead, as model_dump_json() or tolist() gives it"
        )


def read_raw(block: Block) -> list[Pasted]:
    if not opens_as_output(block.text):
        _check_lead(block)
    if is_prompt(block.text):
        return [_turn_after_prompt(block)]
    turns = []
    line = block.first_line
    start = 0
    for gap in _NEXT_TURN.finditer(block.text):
        turns.append(_turn(Block(block.text[start : gap.start()], line)))
        line += block.text.count("\n", start, gap.end())
        start = gap.end()
    return [*turns, _turn(Block(block.text[start:], line))]


def _check_lead(block: Block) -> None:
    """Output may begin inside a message. But so, to all appearances, does a log line that quotes it."""
    marker = MARKER.search(block.text)
    lead = block.text[: marker.start()] if marker else block.text
    line = block.first_filled_line
    refuse_printed_object(Block(lead, block.first_line))
    if _RESPONSE_KEY.search(lead):
        raise Unreadable(f"line {line}: other text stands before the JSON response, or it is cut off")
    if not marker:
        raise Unreadable(f"line {line}: this is no SSE stream, no JSON response, and holds no Harmony")
    is_introduced = marker[0] not in TERMINATORS and _INTRODUCES.match(lead[-1])
    is_in_quotes = _is_in_quotes(lead, block.text)
    if is_introduced or is_in_quotes or _LOG_SIGN.search(lead.lstrip()):
        raise Unreadable(
            f"line {line}: this looks like a log line or other text that quotes the output; "
            'keep only the output, or give it as {"content": "..."}'
        )


def _is_in_quotes(lead: str, text: str) -> bool:
    last = text.rstrip().rstrip(")]},.")[-1:]
    return last in ('"', "'", "`") and lead.count(last) % 2 == 1


def _turn_after_prompt(block: Block) -> Pasted:
    """The model's turn follows the last message to it."""
    last_message_and_turn = _PROMPT.split(block.text)[-1]
    text = last_message_and_turn.partition(END)[2]
    if text.strip() in ("", "<|start|>assistant"):
        raise Unreadable(f"line {block.first_filled_line}: this is a prompt, and no output follows it")
    return Pasted("text", block.first_filled_line, text=text.lstrip("\n"))


def _turn(block: Block) -> Pasted:
    answer = block.text.find(_FINAL_HEADER)
    opening = _OPENING_LINE.search(block.text, answer) if answer >= 0 else None
    if opening and _may_be_another_turn(block.text[: opening.start()]):
        raise Unreadable(
            f"line {block.line_at(opening.end())}: this may be another turn or more of the same; "
            'end each turn with <|return|>, or give it as {"content": "..."}'
        )
    return Pasted("text", block.first_filled_line, text=block.text.lstrip("\n"))


def _may_be_another_turn(before: str) -> bool:
    is_in_code = before.count("```") % 2 == 1
    return not is_in_code and not before.rstrip().endswith(END)


def is_bare_list(text: str) -> bool:
    return bool(_BARE_LIST.fullmatch(text))


def read_bare_list(block: Block) -> Pasted:
    numbers = block.text.replace(",", " ").split()
    return read_ids([int(number) for number in numbers], block.first_filled_line)


def read_ids(ids: list[int], line: int) -> Pasted:
    is_in_range = all(0 <= token < _VOCABULARY_SIZE for token in ids)
    if not is_in_range or MARKER_OF.keys().isdisjoint(ids):
        raise Unreadable(f"line {line}: these numbers are no token ids of a Harmony turn")
    try:
        library = local_library()
    except NoVocabulary as problem:
        raise Unreadable(f"line {line}: token ids cannot be read, because {problem}") from None
    text = library.vocabulary.spell(ids).decode(errors="replace")
    if is_prompt(text):
        raise Unreadable(f"line {line}: these token ids begin with a prompt; keep only those of the output")
    return Pasted("ids", line, text=text, ids=ids)
