"""vLLM's own Harmony parser on the benchmark's turn. It runs in a rig's Python, with the ids on standard input."""

import json
import statistics
import sys
import time
from pathlib import Path

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.harmony import HarmonyParser
from vllm.tokenizers import get_tokenizer

turn = json.load(sys.stdin)
tokenizer = get_tokenizer(str(Path(sys.prefix, "gpt-oss-stub")))
request, ratios, costs = ChatCompletionRequest(messages=[], model="gpt-oss"), [], []
for _ in range(9):
    parser, began = HarmonyParser(tokenizer), time.process_time()
    deltas = [parser.parse_delta("", [id], request, finished=False) for id in turn["ids"]]
    parsed = time.process_time()
    for payload in turn["payloads"]:
        json.dumps(json.loads(payload))
    costs.append((parsed - began) / len(deltas) * 1e6)
    ratios.append((parsed - began) / (time.process_time() - parsed))
    assert "".join(delta.content or "" for delta in deltas if delta) == turn["answer"]
print(f"vLLM's Harmony parser alone: {statistics.median(costs):.1f} us an event, ratio {statistics.median(ratios):.2f}")
