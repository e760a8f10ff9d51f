"""What /v1/models says of each name."""

import pytest

from harmony_sse.upstream.discovery import models_in
from tests.support.harness import run, stream

BASE = {"id": "house", "root": "openai/gpt-oss-20b", "parent": None, "owned_by": "vllm", "max_model_len": 8192}
ADAPTER = {"id": "sql", "root": "/adapters/sql", "parent": "house", "owned_by": "vllm", "max_model_len": None}
OTHER = {"id": "other", "root": "Qwen/Qwen3", "owned_by": "vllm"}


def card(name, owner, **more):
    return {"id": name, "owned_by": owner, **more}


def is_claimed(name, cards):
    """Only a model that is claimed by name has its stripped markers read."""
    result = run(stream("analysisSo.assistantfinalYes."), request={"model": name}, owner=cards, source="chat")
    return result.brief[1] == "Yes."


@pytest.mark.parametrize(
    ("name", "cards", "expected"),
    [
        ("sql", [ADAPTER, BASE], True),
        ("sql", [{**ADAPTER, "parent": "openai/gpt-oss-20b"}], True),
        ("sql", [BASE, OTHER, {**ADAPTER, "parent": "other"}], False),
        ("other", [BASE, OTHER, ADAPTER], False),
        ("house", [card("gpt-oss-20b.gguf", "llamacpp", aliases=["house", "chat"])], True),
        ("house", [card("house", "llamacpp", aliases=["gpt-oss"])], True),
        ("house", [card("house", "llamacpp"), card("gpt-oss", "llamacpp", aliases=["house"])], False),
        ("house", [card("house", "llamacpp", aliases=7), card("a", "llamacpp", aliases=[None, {}])], False),
        (None, [BASE, OTHER], True),
        (None, [OTHER, BASE], False),
        (None, [card("gpt-oss", "openai")], False),
    ],
)
def test_a_model_is_claimed_through_any_of_its_names(name, cards, expected):
    assert is_claimed(name, cards) == expected


def test_an_adapter_has_the_context_of_its_base_model():
    assert models_in({"data": [ADAPTER, BASE]})["sql"].context == 8192


@pytest.mark.parametrize(
    ("name", "cards", "engine"),
    [
        ("gpt-oss", [card("gpt-oss", "vllm-frontend-rs")], "vllm"),
        ("gpt-oss", [card("ada/tides:7b", "ada"), card("gpt-oss:latest", "library")], "ollama"),
        ("gpt-oss", [card("gpt-oss:latest", "library"), card("other", "vllm")], "ollama"),
        ("ada/gpt-oss", [card("ada/gpt-oss:latest", "ada")], "ollama"),
        ("hf.co/nvidia/gpt-oss:Q4", [card("hf.co/nvidia/gpt-oss:Q4", "nvidia")], "ollama"),
        ("nvidia/gpt-oss", [card("nvidia/gpt-oss", "nvidia")], "dynamo"),
        ("openai/gpt-oss:free", [card("openai/gpt-oss:free", "openai"), card("openai/gpt-oss", "openai")], "generic"),
        ("gpt-oss-120b", [card("gpt-oss-120b", "Cerebras")], "hosted"),
        ("gpt-oss", [card("gpt-oss", ["vllm"])], "generic"),
    ],
)
def test_the_engine_is_known_by_its_cards(name, cards, engine):
    assert models_in({"data": cards})[name].engine.name == engine
