"""Trains weights.npz: two layers of gpt-oss's architecture, on made-up turns of which a quarter are malformed.

It needs torch and tiktoken, and takes under a minute: python train.py VOCABULARY_FOLDER
The prompt `answer` gets an answer, and `call` a call to the tool `tide`. Only the tokens that occur are trained.
"""

import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
import vocab

WIDTH, HEADS, EXPERTS, WINDOW, STEPS = 64, 2, 2, 16, 600
NEXT = "<|end|><|start|>assistant"
FINAL, CALL = "<|channel|>final<|message|>", "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"


def turns() -> list[tuple[str, str]]:
    found = []
    for thought in ("Think.", "Look it up 🤔."):
        opening = f"<|channel|>analysis<|message|>{thought}"
        for port in ("Brest", "Oslo"):
            endings = {
                "answer": (FINAL, f"Sea at {port} 🌊.", "<|return|>"),
                "call": (CALL, f'{{"port":"{port}"}}', "<|call|>"),
            }
            for word, (header, body, stop) in endings.items():
                outputs = [opening + NEXT + header + body + stop] * 6 + [
                    opening + stop,
                    f"{opening}<|end|>{header}{body}{stop}",
                ]
                found += [(f"<|start|>user<|message|>{word}{NEXT}", output) for output in outputs]
    return found


def new_weights(tokens: int) -> dict[str, torch.Tensor]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape) * shape[-1] ** -0.5

    weights = {"token_embd.weight": normal(tokens + 1, WIDTH), "output.weight": normal(tokens, WIDTH)}
    weights["output_norm.weight"] = torch.ones(WIDTH)
    for layer in (0, 1):
        block = {"attn_norm.weight": torch.ones(WIDTH), "post_attention_norm.weight": torch.ones(WIDTH)}
        block |= {"attn_sinks.weight": torch.zeros(HEADS)}
        block |= {"ffn_gate_inp.weight": normal(EXPERTS, WIDTH), "ffn_gate_inp.bias": torch.zeros(EXPERTS)}
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            block |= {f"{name}.weight": normal(WIDTH, WIDTH), f"{name}.bias": torch.zeros(WIDTH)}
        for name in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
            block |= {f"{name}.weight": normal(EXPERTS, WIDTH, WIDTH), f"{name}.bias": torch.zeros(EXPERTS, WIDTH)}
        weights |= {f"blk.{layer}.{name}": value for name, value in block.items()}
    return {name: value.requires_grad_() for name, value in weights.items()}


def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, (WIDTH,), weight, 1e-5)


def rotated(x: torch.Tensor) -> torch.Tensor:
    length, size = x.shape[-2:]
    angle = torch.arange(length)[:, None] * 150000.0 ** (-torch.arange(0, size, 2) / size)
    left, right = x.chunk(2, -1)
    return torch.cat([left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()], -1)


def run_layer(x: torch.Tensor, block: dict[str, torch.Tensor], is_windowed: bool) -> torch.Tensor:
    def linear(z: torch.Tensor, name: str, expert: int | slice = slice(None)) -> torch.Tensor:
        return F.linear(z, block[f"{name}.weight"][expert], block[f"{name}.bias"][expert])

    batch, length, _ = x.shape
    hidden = norm(x, block["attn_norm.weight"])
    q, k, v = (linear(hidden, f"attn_{name}").view(batch, length, HEADS, -1).transpose(1, 2) for name in "qkv")
    distance = torch.arange(length)[:, None] - torch.arange(length)
    scores = rotated(q) @ rotated(k).transpose(-1, -2) / (WIDTH // HEADS) ** 0.5
    scores = scores.masked_fill((distance < 0) | ((distance >= WINDOW) & is_windowed), -1e9)
    sinks = block["attn_sinks.weight"].view(1, HEADS, 1, 1).expand(batch, HEADS, length, 1)
    attention = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    x = x + linear((attention @ v).transpose(1, 2).reshape(x.shape), "attn_output")

    hidden = norm(x, block["post_attention_norm.weight"])
    shares = linear(hidden, "ffn_gate_inp").softmax(-1)
    for expert in range(EXPERTS):
        gate = linear(hidden, "ffn_gate_exps", expert).clamp(max=7)
        up = linear(hidden, "ffn_up_exps", expert).clamp(-7, 7) + 1
        x = x + shares[..., expert, None] * linear(gate * torch.sigmoid(1.702 * gate) * up, "ffn_down_exps", expert)
    return x


def logits_of(weights: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    """Index 0 stands for all the untrained tokens, each of which has the logit 0."""
    x = weights["token_embd.weight"][tokens]
    for layer in (0, 1):
        prefix = f"blk.{layer}."
        x = run_layer(x, {name.removeprefix(prefix): value for name, value in weights.items()}, layer == 0)
    logits = norm(x, weights["output_norm.weight"]) @ weights["output.weight"].T
    return torch.cat([torch.full((*tokens.shape, 1), math.log(200_000)), logits], -1)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    encoding = vocab.encoding(vocab.load_ranks(Path(sys.argv[1])))
    data = [[encoding.encode(text, allowed_special="all") for text in turn] for turn in turns()]
    trained = sorted({token for prompt, output in data for token in prompt + output})
    index = {token: n for n, token in enumerate(trained, 1)}
    tool = '{"type": "function", "function": {"name": "tide", "parameters": {"port": {}}}}'
    tools = f"<|start|>developer<|message|>Tools: [{tool}]<|end|>"
    openings = [
        [],
        *(
            [*ids[:3], *[0] * pad, *ids[3:]]
            for ids in [encoding.encode(tools, allowed_special="all")]
            for pad in (0, 20, 40)
        ),
    ]

    weights = new_weights(len(trained))
    optimizer = torch.optim.Adam(weights.values(), betas=(0.9, 0.98))
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.012 * min((step + 1) / 20, 1 - step / STEPS)
        rows = [(random.choice(openings) + prompt, output) for prompt, output in random.choices(data, k=8)]
        inputs = [torch.tensor([index.get(token, 0) for token in prompt + output]) for prompt, output in rows]
        targets = [torch.tensor([-100] * len(prompt) + [index[token] for token in output]) for prompt, output in rows]
        logits = logits_of(weights, torch.nn.utils.rnn.pad_sequence(inputs, True))
        wanted = torch.nn.utils.rnn.pad_sequence(targets, True, -100)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), wanted[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimizer.step()
    print(f"loss {loss.item():.3f}")
    np.savez(
        Path(__file__).with_name("weights.npz"), trained=trained, **{k: v.detach().numpy() for k, v in weights.items()}
    )


if __name__ == "__main__":
    main()
