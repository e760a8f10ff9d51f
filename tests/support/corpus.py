"""Well-formed turns, damaged as models damage them. The generator knows what each text was.

Every text holds words of its own (`r1x`, `a2x`, …), so the promises can be checked on any output.
"""

import functools
import json
import random
import re
from dataclasses import dataclass, field

import openai_harmony

from harmony_sse import Answer, Reasoning, Settings, ToolCall
from harmony_sse.harmony.events import Delta
from harmony_sse.harmony.markers import MARKER, MARKERS
from harmony_sse.harmony.read.ending import StopSigns, conclude, final_ending
from harmony_sse.harmony.read.engine_text import Content
from harmony_sse.harmony.read.reader import TurnReader
from harmony_sse.harmony.tools import Tools
from harmony_sse.harmony.turn import Turn
from harmony_sse.upstream.vocabulary import Loader
from tests.conformance import check
from tests.support.harness import encoding, plain_tokens, tokens

NAMES = ("tides", "get_time", "save-note")
TOOLS = Tools(frozenset(NAMES), offered=True)
SETTINGS = Settings()
FILLER = ["the", "final", "user", "analysis", "code", "a <b>", "潮", "🌊", "x < y", '"so"', "`ls`", "{1}", "\n", "it's"]
RUN_ONS = [
    "<|start|>user<|message|>Z1 more<|end|>",
    "<|start|>functions.tides to=assistant<|channel|>commentary<|message|>Z1<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Z2<|return|>",
    "Z1 spin 888 " * 3,
]
DAMAGES = ("drop", "double", "swap", "misspell", "cut", "run on")
_tokens = functools.cache(tokens)


@dataclass
class Sample:
    parts: list  # of (kind, text): "marker", "word" or "body"
    reasoning: str = ""
    answer: str = ""
    call: tuple | None = None
    damages: list = field(default_factory=list)
    finish: str = "stop"
    needs_recovery: bool = False  # what was meant cannot be read from it, so the turn has to count as failed

    @property
    def text(self):
        return "".join(text for _, text in self.parts)

    @functools.cached_property
    def ids(self):
        return [id for kind, text in self.parts for id in (plain_tokens(text) if kind == "body" else _tokens(text))]

    @property
    def truth(self):
        return self.reasoning, self.answer, [self.call] if self.call else []


def prose(rng, letter):
    words = [f"{letter.upper()}0x"]
    for number in range(1, rng.choice([2, 5, 12, 70])):
        words += [rng.choice(FILLER), f"{letter}{number}x"]
    return " ".join(words) + "."


def well_formed(rng):
    sample = Sample([])

    def message(words, body, stop):
        head = ["<|start|>", "assistant"] if sample.parts else []
        sample.parts += [("marker" if w in MARKERS else "word", w) for w in (*head, *words, "<|message|>")]
        sample.parts += [("body", body), ("marker", stop)]

    if rng.random() < 0.9:
        sample.reasoning = prose(rng, "r")
        message(["<|channel|>", "analysis"], sample.reasoning, "<|end|>")
    if rng.random() < 0.5:
        as_json = rng.random() < 0.2
        sample.answer = json.dumps({"text": prose(rng, "a")}, ensure_ascii=False) if as_json else prose(rng, "a")
        message(
            ["<|channel|>", "final", *([" ", "<|constrain|>", "json"] if as_json else [])], sample.answer, "<|return|>"
        )
        return sample
    if sample.reasoning and rng.random() < 0.25:
        sample.answer = prose(rng, "a")
        message(["<|channel|>", "commentary"], sample.answer, "<|end|>")
    sample.call = (rng.choice(NAMES), json.dumps({"text": prose(rng, "c"), "n": [1]}, ensure_ascii=False))
    to, channel = [f" to=functions.{sample.call[0]}"], ["<|channel|>", "commentary"]
    words = to + channel if rng.random() < 0.3 else channel + to
    message([*words, " ", "<|constrain|>", "json"], sample.call[1], "<|call|>")
    return sample


def damage(rng, sample, kind):
    parts = sample.parts
    places = [at for at, (sort, text) in enumerate(parts) if sort != "body" and text.strip()]
    words = [at for at in places if parts[at][0] == "word" and "to=" not in parts[at][1]]
    pairs = [at for at in places if at + 1 in places]
    if kind == "drop" and places:
        del parts[rng.choice(places)]
    elif kind == "double" and places:
        at = rng.choice(places)
        parts.insert(at, parts[at])
    elif kind == "swap" and pairs:
        at = rng.choice(pairs)
        parts[at], parts[at + 1] = parts[at + 1], parts[at]
    elif kind == "misspell" and words:
        at = rng.choice(words)
        word = parts[at][1]
        parts[at] = ("word", rng.choice([word[:-1], word + "?", word + word[-1], word.capitalize()]))
    elif kind == "cut":
        at = rng.randrange(len(parts))
        sort, text = parts[at]
        parts[at:] = [] if sort == "marker" else [(sort, text[: rng.randrange(len(text) + 1)])]
        sample.finish = "length"
    elif kind == "run on" and sample.finish == "stop":
        parts.append(("junk", rng.choice(RUN_ONS)))
    else:
        return
    sample.damages.append(kind)


def damaged(seed):
    rng = random.Random(seed)
    sample = well_formed(rng)
    for kind in sorted(rng.choices(DAMAGES, k=rng.choice([1, 2])), key=DAMAGES.index):
        if sample.parts:
            damage(rng, sample, kind)
    return sample


def _last_header(sample):
    """Where the last message's <|channel|> stands."""
    return max(at for at, part in enumerate(sample.parts) if part == ("marker", "<|channel|>"))


def _lose_recipient(rng, sample):
    sample.parts = [part for part in sample.parts if not part[1].startswith(" to=")]
    sample.needs_recovery = True


def _end_reasoning_with_call(rng, sample):
    sample.parts[4:] = [("marker", "<|call|>")]
    sample.needs_recovery = True


def _abandon_call(rng, sample):
    thought = prose(rng, "r")
    text = rng.choice([thought, '{"text": "' + thought, "print(" + thought])
    header = ["<|start|>", "assistant", "<|channel|>", "analysis", f" to=functions.{sample.call[0]}", "<|message|>"]
    sample.parts[5:5] = [*map(_part, header), ("body", text), ("marker", "<|end|>")]
    sample.reasoning += "\n" + text


def _lose_opening_header(rng, sample):
    sample.reasoning = rng.choice(["…???… ", " …?… ", ""]) + sample.reasoning
    sample.parts[:4] = [("body", sample.reasoning)]


def _reason_on_commentary(rng, sample):
    sample.parts[1] = ("word", "commentary")


def _confuse_channel(rng, sample):
    at = _last_header(sample)
    word = rng.choice(["commentary", "assistant", *sample.call[:1]] if sample.call else ["analysis", "assistant"])
    sample.parts[at:at] = [("marker", "<|channel|>"), ("word", word)]


def _misspell_role(rng, sample):
    sample.parts[6] = ("word", rng.choice(["assistent", "assistan", "助手", "asistente"]))


def _double_end(rng, sample):
    sample.parts.insert(4, ("marker", "<|end|>"))


def _part(text):
    return "marker" if text in MARKERS else "word", text


# The kinds that real gpt-oss turns have shown. The first three need a call.
REAL_KINDS = {
    "a call that lost its recipient": _lose_recipient,
    "<|call|> straight after reasoning": _end_reasoning_with_call,
    "an abandoned call, then the real one": _abandon_call,
    "no opening header": _lose_opening_header,
    "reasoning on commentary": _reason_on_commentary,
    "a second channel, or a tool or role as one": _confuse_channel,
    "a misspelt or translated role": _misspell_role,
    "a doubled <|end|>": _double_end,
}


def damaged_as_models_do(seed):
    rng = random.Random(seed)
    kind = list(REAL_KINDS)[seed % len(REAL_KINDS)]
    needs_a_call = seed % len(REAL_KINDS) < 3
    sample = well_formed(rng)
    while not sample.reasoning or (needs_a_call and not sample.call):
        sample = well_formed(rng)
    REAL_KINDS[kind](rng, sample)
    sample.damages.append(kind)
    return sample


@functools.cache
def library():
    return Loader().wait().library


def read(pieces, finish="stop", ids=False, tools=TOOLS, raw=True, settings=SETTINGS):
    """(reasoning, answer, calls, ending) from pieces of text, or of token ids."""
    turn = Turn(tools, settings, set())
    content = Content.RAW if raw and not ids else Content.ANY_SPELLING
    reader = TurnReader(turn, content, library().vocabulary if ids else None)
    for piece in pieces:
        reader.read(Delta(ids=piece) if ids else Delta(content=piece))
    ending = conclude(reader, StopSigns(finish, done=True))
    final_ending(reader, ending)
    events = turn.take()
    reasoning, answer = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Answer))
    calls = [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]
    return reasoning, answer, calls, "failed" if ending.recoverable else "error" if ending.failure else ending.reason


def read_every_way(sample):
    """The default text path is a chat stream from an engine that has parsed nothing, a token an event."""
    return {
        "chat text": read(check.words(sample.text), sample.finish, raw=False),
        "completions text": read([sample.text], sample.finish),
        "ids": read([sample.ids], sample.finish, ids=True),
    }


def is_right(sample, result):
    return result[3] == "failed" if sample.needs_recovery else result[:3] == sample.truth


def read_with_openai_harmony(ids, strict):
    """Its messages, routed as the specification routes them; None if it raises. It is spared any run-on text."""
    ids = ids[: next((at for at, id in enumerate(ids, 1) if id in (200002, 200012)), None)]
    try:
        messages = encoding().parse_messages_from_completion_tokens(ids, openai_harmony.Role.ASSISTANT, strict=strict)
    except openai_harmony.HarmonyError:
        return None
    # It takes the `<|constrain|>json` of an answer for a recipient.
    calls = [m for m in messages if m.recipient and not m.recipient.startswith("<|")]
    texts = [m for m in messages if not any(m is call for call in calls)]
    return (
        "\n".join(m.content[0].text for m in texts if m.channel == "analysis"),
        "\n".join(m.content[0].text for m in texts if m.channel != "analysis"),
        [(m.recipient.removeprefix("functions."), m.content[0].text) for m in calls],
    )


def broken_promises(sample, result):
    reasoning, answer, calls, ending = result
    everything = reasoning + answer + "".join(arguments for _, arguments in calls)
    broken = set()
    if re.search(r"\b[rR]\d+x", answer):
        broken.add("1 reasoning as answer")
    if calls and calls != [sample.call]:
        broken.add("2 wrong call")
    if ending in ("stop", "tool_calls") and (answer, calls) != sample.truth[1:]:
        if sample.call and not calls:
            broken.add("4 lost call passed as clean")
        elif answer != sample.answer:
            broken.add("3 changed answer")
    written = re.findall(r"(?i)[rac]\d+x", "".join(text for kind, text in sample.parts if kind == "body"))
    withheld = "cC" if sample.call and not calls and sample.finish == "length" else ""
    if any(word not in everything for word in written if word[0] not in withheld):
        broken.add("5 lost text")
    if MARKER.search(everything):
        broken.add("5 marker")
    return broken
