"""The real `mlx_lm.server` on a CPU, with a tiny gpt-oss whose logits follow a script (Linux).

    DIR/bin/python serve.py --port 8080 --script FILE [--no-call-stop] [mlx_lm.server flags]

FILE is a JSON list of rules, read again at each request. The first rule that matches is played:
  when       substring of the prompt (optional)
  ends_with  suffix of the prompt (optional)
  say        raw Harmony text; a marker between ⟦ and ⟧ is spelled with ordinary tokens

The script is one more logits processor. The routes, the model loader, the tokenizer wrapper, the prompt
cache, the batch loop, the sampler, the stop checks and the detokenizer are mlx-lm's own.

A text that runs out is followed by <|return|>. A prompt that matches no rule is refused with status 404,
which is the server's answer to any error before the first token. So is a list of strings as `prompt`,
which without this rig kills the server's generation thread.
Each prompt is printed as one line: `SCRIPTED {json}`.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
import vocab

ROOT = Path(sys.prefix)
NAME = "gpt-oss"
# Both kinds of layer, because the server reuses a prompt's cache differently when there is a sliding window.
TINY = {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_hidden_layers": 2,
    "hidden_size": 4,
    "intermediate_size": 4,
    "head_dim": 4,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
}


def write_model(hub: Path, stub: Path) -> None:
    """Lay the model out as a download: the server lists and loads by name only what is in the hub's cache."""
    from mlx_lm.models import gpt_oss
    from mlx_lm.utils import save_model

    repo, revision = hub / f"models--{NAME}", "0" * 40
    folder = repo / "snapshots" / revision
    config = json.loads((stub / "config.json").read_bytes()) | TINY
    save_model(folder, gpt_oss.Model(gpt_oss.ModelArgs.from_dict(config)))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).symlink_to(stub / name)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(revision)


def follow(script: Path) -> None:
    """Pick a rule when the server has tokenized a prompt, and play it through that request's logits."""
    import mlx.core as mx
    from mlx_lm import server

    encoding = vocab.encoding(vocab.load_ranks(ROOT))
    tokenize, processors = server.ResponseGenerator._tokenize, server._make_logits_processors

    def tokenize_and_choose(self: Any, tokenizer: Any, request: Any, args: Any) -> tuple:
        result = tokenize(self, tokenizer, request, args)
        prompt = encoding.decode(result[0])
        print("SCRIPTED", json.dumps({"event": "prompt", "text": prompt, "ids": result[0]}), flush=True)
        for rule in json.loads(script.read_text(encoding="utf-8")):
            if rule.get("when", "") in prompt and prompt.endswith(rule.get("ends_with", "")):
                args.scripted = chain(vocab.scripted(encoding, rule["say"]), repeat(vocab.SPECIAL["<|return|>"]))
                return result
        raise ValueError("no rule matches the prompt")

    def forcing(tokens: Iterator[int]) -> Any:
        # Finite, so that logprobs stay valid JSON.
        return lambda _, logits: mx.where(mx.arange(vocab.SIZE) == next(tokens), 0.0, -1e4).reshape(logits.shape)

    server.ResponseGenerator._tokenize = tokenize_and_choose
    server._make_logits_processors = lambda args: [forcing(args.scripted), *processors(args)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--script", type=Path, required=True)
    parser.add_argument("--no-call-stop", action="store_true", help="a model whose config does not stop at <|call|>")
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as home:
        hub = Path(home, "hub")
        # These are read at import, so mlx-lm is imported late. MLX's compiler would need g++ on a CPU.
        os.environ.update(
            HOME=home,
            HF_HOME=home,
            HF_HUB_CACHE=str(hub),
            HF_HUB_OFFLINE="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            MLX_DISABLE_COMPILE="1",
        )
        from mlx_lm import server

        write_model(hub, ROOT / ("model-no-call-stop" if args.no_call_stop else "model"))
        follow(args.script)
        # The server ends its generation thread only on KeyboardInterrupt.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.argv[1:] = [*flags, "--model", NAME, "--host", "127.0.0.1", "--port", str(args.port)]
        server.main()


if __name__ == "__main__":
    main()
