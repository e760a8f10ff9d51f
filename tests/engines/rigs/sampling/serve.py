"""Unmodified llama.cpp or Ollama, runner and sampler included, with the tiny model that train.py made.

Run it with the Python of either engine's rig: DIR/bin/python serve.py --port 8080

Send the user message `answer`, or `call` with a tool `tide` that has the string `port`. At temperature 1 about a
quarter of the turns are malformed. It says nothing about how often gpt-oss errs, or how.
"""

import argparse
import importlib
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
import vocab

HERE = Path(__file__).resolve().parent
ROOT = Path(sys.prefix)
CONTEXT, WIDTH = 1024, 64


def write_model(path: Path) -> None:
    tokens, merges = vocab.byte_level(vocab.load_ranks(ROOT))
    kinds = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(vocab.SPECIAL)
    tokens += vocab.SPECIAL
    out = gguf.GGUFWriter(path, "gpt-oss")
    out.add_context_length(4096)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(WIDTH)
    out.add_expert_feed_forward_length(WIDTH)
    out.add_block_count(2)
    out.add_head_count(2)
    out.add_head_count_kv(2)
    out.add_key_length(32)
    out.add_value_length(32)
    out.add_expert_count(2)
    out.add_expert_used_count(2)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_sliding_window(16)
    out.add_rope_freq_base(150000.0)
    out.add_rope_scaling_orig_ctx_len(4096)
    out.add_file_type(0)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-4o")
    out.add_token_list(tokens)
    out.add_token_types(kinds)
    out.add_token_merges([" ".join(pair) for pair in merges])
    out.add_bos_token_id(vocab.SPECIAL["<|startoftext|>"])
    out.add_eos_token_id(vocab.SPECIAL["<|return|>"])
    out.add_add_bos_token(False)
    out.add_array(
        "tokenizer.ggml.eos_token_ids", [vocab.SPECIAL[f"<|{name}|>"] for name in ("return", "endoftext", "call")]
    )

    weights = dict(np.load(HERE / "weights.npz"))
    trained = weights.pop("trained")
    embedding = np.tile(weights["token_embd.weight"][0], (len(tokens), 1))
    embedding[trained] = weights["token_embd.weight"][1:]
    output = np.zeros((len(tokens), WIDTH), np.float32)
    output[trained] = weights["output.weight"]
    for name, value in (weights | {"token_embd.weight": embedding, "output.weight": output}).items():
        out.add_tensor(name, value)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def start_llamacpp(home: Path, port: int) -> subprocess.Popen:
    (home / "template.jinja").write_text(importlib.import_module("llamacpp.serve").TEMPLATE)
    command = [
        ROOT / "llama/bin/llama-server",
        "--model",
        "model.gguf",
        "--alias",
        "gpt-oss",
        "--offline",
        "--no-webui",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--jinja", "--chat-template-file", "template.jinja"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", str(CONTEXT), "--fit", "off", "--no-warmup"]
    return subprocess.Popen(command, cwd=home, env={"HOME": str(home), "OMP_NUM_THREADS": "1"})


def start_ollama(home: Path, port: int) -> subprocess.Popen:
    template = importlib.import_module("ollama.serve").TEMPLATE
    (home / "Modelfile").write_text(f'FROM model.gguf\nPARAMETER num_thread 1\nTEMPLATE """{template}"""\n')
    env = {"HOME": str(home), "LD_LIBRARY_PATH": str(ROOT / "ollama/lib"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    ollama = ROOT / "ollama/bin/ollama"
    server = subprocess.Popen([ollama, "serve"], cwd=home, env=env)
    while (
        server.poll() is None
        and subprocess.run([ollama, "create", "gpt-oss"], cwd=home, env=env, capture_output=True).returncode
    ):
        time.sleep(0.5)
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, required=True)
    port = parser.parse_args().port
    with tempfile.TemporaryDirectory() as tmp:
        write_model(Path(tmp, "model.gguf"))
        server = (start_ollama if (ROOT / "ollama").exists() else start_llamacpp)(Path(tmp), port)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.terminate())
        sys.exit(server.wait())


if __name__ == "__main__":
    main()
