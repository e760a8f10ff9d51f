"""Responses recorded from real engine frontends that played scripted output."""

import json
import lzma
from pathlib import Path

from tests.support.harness import Body, HarmonyError, run


def load(path_ends):
    found = {}
    for file in sorted(Path(__file__).parents[1].glob("data/*.jsonl.xz")):
        for capture in map(json.loads, lzma.decompress(file.read_bytes()).splitlines()):
            if capture["path"].endswith(path_ends):
                found[f"{file.name.removesuffix('.jsonl.xz')}/{capture['name']}"] = capture
    return found


def script_of(capture):
    body, kind = capture["response"].encode(), capture["content_type"].encode()
    if b"event-stream" not in kind:
        return Body(body, capture["status"], kind)
    packets = [event + b"\n\n" for event in body.split(b"\n\n") if event]
    cut = [] if capture.get("body_complete", True) else [HarmonyError("Unknown role")]
    return Body(packets + cut, capture["status"], kind)


def replay(capture, *more, **options):
    request = json.dumps(capture["request"]).encode()
    return run(script_of(capture), *more, request=request, path=capture["path"], **options)
