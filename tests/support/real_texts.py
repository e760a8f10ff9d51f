"""Real files as healthy answers and arguments, and which of them change on the way."""

import json
import random
import sysconfig
from pathlib import Path

from harmony_sse import HarmonyMiddleware
from harmony_sse.harmony.grammar.header import opens_with_header
from harmony_sse.harmony.markers import TERMINATORS
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    THINK,
    Upstream,
    call_delta,
    chunk,
    plain_tokens,
    post,
    request_with,
    stream,
    tokens,
    tools,
)
from tests.support.servers import ROOT


def paragraphs(files):
    for file in files:
        text = file.read_text(errors="replace")
        yield from (part[:4000] for part in text.split("\n\n") if part.strip())


def texts(count):
    """All of this project's paragraphs that hold a marker, then others from installed packages."""
    own = [file for folder in ("docs", "tests", "middleware", "examples") for file in (ROOT / folder).rglob("*")]
    own = sorted(file for file in (*own, ROOT / "README.md") if file.suffix in (".py", ".md", ".json"))
    found = [text for text in paragraphs(own) if "<|" in text]
    found += [line.strip(' "') for text in found for line in text.splitlines() if "<|" in line]
    installed = sorted(
        f for f in Path(sysconfig.get_path("purelib")).rglob("*") if f.suffix in (".py", ".md") and f.is_file()
    )
    random.Random(0).shuffle(installed)
    for file in installed:
        if len(found) >= count:
            break
        found += [text] if (text := file.read_text(errors="replace")[:4000]).strip() else []
        found += list(paragraphs([file]))[3:7]
    return found


def pieces(whole, rng):
    size = rng.choice([3, 40, 5000]) if len(whole) < 600 else rng.choice([40, 5000])
    return [whole[at : at + size] for at in range(0, len(whole), size)]


async def changed(samples):
    """(way, text) for each text that did not arrive as it was."""
    upstream, rng, found = Upstream([]), random.Random(0), []
    parsed, tapping = HarmonyMiddleware(upstream, engine="generic"), HarmonyMiddleware(upstream, engine="vllm")

    def ids(header, body, stop):
        steps = pieces([*tokens(THINK + header), *plain_tokens(body), *tokens(stop)], rng)
        return [
            *(chunk({}, token_ids=step) for step in [steps[0][:1], steps[0][1:], *steps[1:]]),
            chunk({}, "stop"),
            DONE,
        ]

    for text in samples:
        arguments = json.dumps({"text": text}, ensure_ascii=False)
        call = (call_delta(part, None if at else "tides") for at, part in enumerate(pieces(arguments, rng)))
        ways = {
            "parsed answer": (parsed, stream({"reasoning": "Think."}, *pieces(text, rng))),
            "parsed arguments": (parsed, stream(*call, finish="tool_calls")),
            "raw arguments": (parsed, stream(THINK + CALL, *pieces(arguments, rng))),
            "tapped answer": (tapping, ids(FINAL, text, "<|return|>")),
            "tapped arguments": (tapping, ids(CALL, arguments, "<|call|>")),
        }
        for way, (app, script) in ways.items():
            upstream.scripts, upstream.bodies, upstream.scopes, upstream.requests = [script], [], [], []
            got = (await post(app, request_with({"tools": tools("tides")}))).brief[1:3]
            if got != ((text, []) if "answer" in way else ("", [("tides", arguments)])):
                found.append((way, text))
    return found


async def taken_for_loops(samples):
    """Each text is the reasoning of a turn, in small pieces. A second request shows that it was cancelled."""
    upstream, found = Upstream([]), []
    app = HarmonyMiddleware(upstream, engine="generic")
    for text in samples:
        deltas = [{"reasoning": text[at : at + 20]} for at in range(0, len(text), 20)]
        upstream.scripts[:] = [stream({"reasoning": "So. "}, *deltas, "Hi")] * 2
        await post(app, request_with())
        if not upstream.scripts:
            found.append(text)
    return found


def is_allowed(way, text):
    return way == "parsed answer" and (opens_with_header(text) or text.endswith(TERMINATORS))
