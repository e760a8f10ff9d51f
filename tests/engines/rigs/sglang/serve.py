"""Run SGLang's real HTTP server on a CPU, with a script in place of the model.

    DIR/bin/python serve.py --port 8000 --script rules.json [--launcher FILE] [SGLang flags]

For gpt-oss, SGLang's own flags are `--reasoning-parser gpt-oss --tool-call-parser gpt-oss`.

Only the scheduler (batching and the model) is replaced. Argument parsing, the routes, the parsers,
the tokenizer manager, the stop checks, the output streamer and the detokenizer are SGLang's own.
The last two run in threads and not in processes, so that SGLang is imported once.

With --launcher, a user's own Python file starts the server, and gets the SGLang flags as its arguments.

The script is a JSON list of rules, read again at each request. The first that matches is played:

    when       the decoded prompt must contain this (optional)
    ends_with  the decoded prompt must end with this (optional)
    say        the raw Harmony text to generate
    step       tokens per engine step (default 1)
    delay      seconds per engine step (default 0)

SGLang merges steps that arrive faster than it sends them. Here each step waits until the last one
has been taken, so chunk boundaries are the same on every run.

A text that runs out before anything stopped it is followed by the end-of-sequence token. A prompt
that matches no rule fails with an engine error. Logprobs are made up. Sampling settings and grammars
have no effect on the text. The KV cache holds one whole context, unless --max-total-tokens says less.

Each prompt, finish and abort is printed as one line: `SCRIPTED {json}`.
"""

# ruff: noqa: E402
from __future__ import annotations

import argparse
import inspect
import json
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

# SGLang reads some of these while it is being imported.
os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    TIKTOKEN_ENCODINGS_BASE=sys.prefix,
)

import absent

absent.install()

import zmq
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.engine import Engine, SchedulerInitResult
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput, sock_recv
from sglang.srt.managers.scheduler import FINISH_ABORT, Req
from sglang.srt.managers.scheduler_components import output_streamer
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.server_args import PortArgs, ServerArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.network import get_zmq_socket


def log(event: str, request_id: str, **fields: object) -> None:
    print("SCRIPTED", json.dumps({"event": event, "id": request_id, **fields}), flush=True)


def add_made_up_logprobs(request: Req, tokens: list[int]) -> None:
    """Rank each generated token first, with the next lower ids as runners-up."""
    logprob = request.logprob
    ranks = range(logprob.top_logprobs_num)
    for token in tokens:
        logprob.output_token_logprobs_val.append(-0.25)
        logprob.output_token_logprobs_idx.append(token)
        if ranks:
            logprob.output_top_logprobs_val.append([-0.25 - 2 * k for k in ranks])
            logprob.output_top_logprobs_idx.append([abs(token - k) for k in ranks])


def wait_until_taken(request: Req) -> None:
    """Wait, for a bounded time, until the route has read all that was sent for a request."""
    states, deadline = http_server._global_state.tokenizer_manager.rid_to_state, time.monotonic() + 2
    while (state := states.get(request.rid)) and time.monotonic() < deadline:
        if len(state.output_ids) >= request.send_token_offset and not state.out_list:
            return
        time.sleep(0.001)


class ScriptedScheduler:
    """Stands where SGLang's scheduler process would, on the same sockets."""

    def __init__(self, script: Path, args: ServerArgs, ports: PortArgs, tokenizer: Any) -> None:
        self.script, self.tokenizer = script, tokenizer
        self.model = ModelConfig.from_server_args(args)
        self.longest = min(self.model.context_len, args.max_total_tokens or self.model.context_len)
        self.running: dict[str, tuple[Req, Iterator[list[int]], float]] = {}
        context = zmq.Context(2)
        self.inbox = get_zmq_socket(context, zmq.PULL, ports.scheduler_input_ipc_name, False)
        outbox = get_zmq_socket(context, zmq.PUSH, ports.detokenizer_ipc_name, False)
        parts = {
            "send_to_detokenizer": SenderWrapper(outbox),
            "tree_cache": None,
            "server_args": args,
            "is_generation": True,
            "spec_algorithm": SpeculativeAlgorithm.from_string(args.speculative_algorithm),
            "enable_hicache_storage": lambda: False,
            "disaggregation_mode": DisaggregationMode.NULL,  # up to 0.5
            "skip_tokenizer_init": False,  # from 1.0
        }
        wanted = inspect.signature(SchedulerOutputStreamer).parameters
        self.streamer = SchedulerOutputStreamer(**{name: part for name, part in parts.items() if name in wanted})

    def event_loop(self) -> None:
        while True:
            while self.inbox.poll(0 if self.running else None):
                message = sock_recv(self.inbox)
                for item in getattr(message, "batch", [message]):
                    self.receive(item)
                if not self.running:
                    break
            if self.running:
                time.sleep(max(delay for _, _, delay in self.running.values()))
            for request, steps, _ in list(self.running.values()):
                self.step(request, next(steps))

    def receive(self, message: object) -> None:
        if isinstance(message, TokenizedGenerateReqInput):
            self.admit(message)
        elif isinstance(message, AbortReq):
            for request, _, _ in self.running.values():
                if message.abort_all or request.rid.startswith(message.rid):
                    request.to_finish = FINISH_ABORT()
                    log("abort", request.rid)

    def admit(self, message: TokenizedGenerateReqInput) -> None:
        request = Req(
            message.rid,
            message.input_text,
            message.input_ids,
            message.sampling_params,
            return_logprob=message.return_logprob,
            top_logprobs_num=message.top_logprobs_num,
            stream=message.stream,
            eos_token_ids=self.model.hf_eos_token_id,
            vocab_size=self.model.vocab_size,
        )
        request.tokenizer = self.tokenizer
        room = self.longest - len(message.input_ids)
        asked = request.sampling_params.max_new_tokens
        request.sampling_params.max_new_tokens = room if asked is None else min(asked, room)

        prompt = self.tokenizer.decode(list(message.input_ids), skip_special_tokens=False)
        rules = json.loads(self.script.read_text(encoding="utf-8"))
        fits = (r.get("when", "") in prompt and prompt.endswith(r.get("ends_with", "")) for r in rules)
        index = next((i for i, fit in enumerate(fits) if fit), None)
        grammar = bool(message.sampling_params.structural_tag or message.sampling_params.json_schema)
        log("prompt", request.rid, rule=index, grammar=grammar, text=prompt, schema=message.sampling_params.json_schema)
        rule = {"say": ""} if index is None else rules[index]
        if index is None:
            request.to_finish = FINISH_ABORT("no rule matches the prompt", HTTPStatus.INTERNAL_SERVER_ERROR)
        scripted = self.tokenizer.encode(rule["say"], add_special_tokens=False)
        tokens = chain(scripted, repeat(self.tokenizer.eos_token_id))
        steps = (list(islice(tokens, size)) for size in repeat(rule.get("step", 1)))
        self.running[request.rid] = request, steps, rule.get("delay", 0)

    def step(self, request: Req, tokens: list[int]) -> None:
        """Append one step's tokens. SGLang's own stop check says whether that was the last."""
        request.output_ids.extend(tokens)
        if request.return_logprob:
            add_made_up_logprobs(request, tokens)
        request.update_finish_state(len(tokens))
        self.streamer.stream_output([request], request.return_logprob)
        if request.finished():
            del self.running[request.rid]
            reason = request.finished_reason.to_json()["type"]
            log("finish", request.rid, reason=reason, tokens=len(request.output_ids_through_stop))
        elif request.stream:
            wait_until_taken(request)


def in_background(loop: Callable[[], None]) -> None:
    """Run a loop in a thread, and end the server if it raises, so that no request hangs."""

    def guarded() -> None:
        try:
            loop()
        finally:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()


def main() -> None:
    own = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    own.add_argument("--script", type=Path, required=True, help="JSON list of rules")
    own.add_argument("--launcher", help="a Python file that calls launch_server")
    own.add_argument("--no-call-stop", action="store_true", help="a model whose config does not stop at <|call|>")
    options, flags = own.parse_known_args()
    model = Path(sys.prefix, "model-no-call-stop" if options.no_call_stop else "model")
    defaults = ["--model-path", str(model), "--served-model-name", "gpt-oss"]
    fixed = ["--host", "127.0.0.1", "--device", "cpu", "--skip-server-warmup"]
    sys.argv[1:] = [*defaults, *flags, *fixed]

    def launch(args: ServerArgs, ports: PortArgs, *_: Any, **__: Any) -> tuple[SchedulerInitResult, list[Any]]:
        detokenizer = DetokenizerManager(args, ports)
        scheduler = ScriptedScheduler(options.script, args, ports, detokenizer.tokenizer)
        in_background(detokenizer.event_loop)
        in_background(scheduler.event_loop)
        longest = scheduler.longest
        limits = {"max_total_num_tokens": longest, "max_req_len": longest, "max_req_input_len": longest - 6}
        return SchedulerInitResult([{"status": "ready", "startup_time": None, **limits}]), []

    with (
        patch.object(Engine, "_launch_scheduler_processes", launch),
        patch.object(Engine, "_launch_detokenizer_subprocesses", lambda **_: ([], [])),
        patch.object(output_streamer, "get_parallel", lambda: SimpleNamespace(dp_rank=None, attn_tp_rank=0)),
    ):
        if options.launcher:
            runpy.run_path(options.launcher, run_name="__main__")
        else:
            http_server.launch_server(prepare_server_args(sys.argv[1:]))


if __name__ == "__main__":
    main()
