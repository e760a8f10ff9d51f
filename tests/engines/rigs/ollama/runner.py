"""Stands where `ollama runner` would: the server's private HTTP protocol, answered from a script.

Like the real runner, it never sends a stop token, holds back half a character and the start of a stop
string. Logprobs are made up. Grammars have no effect.
Each prompt is printed as one line: `SCRIPTED {json}`.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
import vocab

STOPS = {vocab.SPECIAL[f"<|{name}|>"] for name in ("return", "call", "endoftext")}
READY, LAUNCHED = 0, 2
COMMIT = 2  # the last step of a load
STOPPED, LENGTH = 0, 1


def play(say: str, request: dict) -> Iterator[dict]:
    limit, stops = request["Options"].get("num_predict", -1), request["Options"].get("stop") or []
    pending, logprobs, reason, count = b"", [], STOPPED, 0

    def flush(text: str) -> Iterator[dict]:
        if text:
            yield {"content": text, "logprobs": logprobs if request.get("Logprobs") else None}

    for count, token in enumerate([*vocab.scripted(ENCODING, say), *STOPS], 1):
        if token in STOPS:
            break
        time.sleep(0.001)  # a disconnect during a burst of tokens can hang the server
        piece = ENCODING.decode_single_token_bytes(token)
        pending += piece
        logprobs.append({"token": piece.decode(errors="replace"), "logprob": -0.25})
        text = pending.decode(errors="ignore")
        if 0 < limit <= count:
            reason = LENGTH
            break
        if found := [text.index(stop) for stop in stops if stop in text]:
            pending = text[: min(found)].encode()
            break
        may_stop = any(text.endswith(stop[:n]) for stop in stops for n in range(1, len(stop)))
        if not may_stop and text.encode() == pending:
            yield from flush(text)
            pending, logprobs = b"", []
    yield from flush(pending.decode(errors="ignore"))
    prompt = len(ENCODING.encode(request["Prompt"], allowed_special="all"))
    yield {"done": True, "done_reason": reason, "prompt_eval_count": prompt, "eval_count": count}


class Runner(BaseHTTPRequestHandler):
    status = LAUNCHED

    def answer(self, values: Iterator[object] | list[object], status: int = 200) -> None:
        self.send_response(status)
        self.end_headers()
        try:
            for value in values:
                self.wfile.write(json.dumps(value).encode() + b"\n")
        except ConnectionError:
            pass  # the server cancelled the request

    def do_GET(self) -> None:
        self.answer([{"status": Runner.status, "progress": 1} if self.path == "/health" else []])

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/load":
            Runner.status = READY if request["Operation"] == COMMIT else LAUNCHED
            memory = {"CPU": {"Name": "CPU", "Weights": [1, 1], "Cache": [1, 1]}}
            return self.answer([{"Success": True, "Memory": memory}])
        prompt = request["Prompt"]
        line = {"event": "prompt", "grammar": bool(request["Grammar"]), "text": prompt}
        print("SCRIPTED", json.dumps(line), flush=True)
        for rule in json.loads(ARGS.script.read_text(encoding="utf-8")):
            if rule.get("when", "") in prompt and prompt.endswith(rule.get("ends_with", "")):
                return self.answer(play(rule["say"], request))
        return self.answer(["no rule matches the prompt"], 500)

    def log_message(self, *_: object) -> None:
        """The server logs each request already."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--script", type=Path, required=True)
    parser.add_argument("--port", type=int, required=True)
    ARGS, _ = parser.parse_known_args()
    ENCODING = vocab.encoding(vocab.load_ranks(Path(sys.prefix)))
    ThreadingHTTPServer(("127.0.0.1", ARGS.port), Runner).serve_forever()
