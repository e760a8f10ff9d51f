"""The AI SDK and LangChain, set up as docs/recipes.md says, run a tool loop through malformed scripted output."""

import json
from pathlib import Path

import pytest

from tests.clients.recipes.stage import PLAIN, RECIPES, WITH_MEMORY
from tests.clients.recipes.tasks import ANSWER, PORTS, TIDES
from tests.support.environments import installed, node_modules

HERE = Path(__file__).parent


@pytest.mark.parametrize("generate", ["streamText", "generateText"])
@pytest.mark.parametrize("command", [PLAIN, WITH_MEMORY], ids=["openai-compatible", "openai"])
def test_the_ai_sdk(stage, command, generate):
    on_chat, on_responses = stage.recipe("The AI SDK")
    model = on_chat if command == PLAIN else on_responses
    stage.write("project/loop.mjs", model + (HERE / "ai_sdk_loop.js").read_text())
    (stage.project / "node_modules").symlink_to(node_modules("ai-sdk"))

    assert json.loads(stage.run("node", "loop.mjs", generate, TIDES[0].cue)) == {"ports": PORTS, "answer": ANSWER}
    stage.check(TIDES)


@pytest.mark.parametrize("command", [WITH_MEMORY], ids=["memory"])
def test_langchain(stage):
    model, _ = stage.recipe("LangChain")
    stage.write("project/recipe.py", model)

    printed = stage.run(installed("loops"), HERE / "langchain_loop.py", "recipe.py", TIDES[0].cue)
    assert json.loads(printed) == {"ports": PORTS, "answer": ANSWER}
    stage.check(TIDES)


def test_no_recipe_is_left_out():
    with_snippets = {title for title, snippets in RECIPES.items() if snippets}
    assert with_snippets == {"The proxy", "Codex", "Claude Code", "opencode", "The AI SDK", "LangChain", "Aider"}
