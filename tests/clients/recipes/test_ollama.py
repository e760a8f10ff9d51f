"""Clients of Ollama's own API, set up as docs/recipes.md says, go through malformed scripted output."""

import json
from pathlib import Path

import pytest

from tests.clients.recipes.stage import OLLAMA, WITH_MEMORY
from tests.clients.recipes.tasks import AIDER, ANSWER, PORTS, TIDES
from tests.support.environments import installed

HERE = Path(__file__).parent
QUIET_AIDER = ["--analytics-disable", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"]

pytestmark = pytest.mark.parametrize("engine", [OLLAMA], indirect=True)


@pytest.mark.parametrize("command", [WITH_MEMORY], ids=["memory"])
def test_chat_ollama(stage):
    _, model = stage.recipe("LangChain")
    stage.write("project/recipe.py", model)

    printed = stage.run(installed("loops"), HERE / "langchain_loop.py", "recipe.py", TIDES[0].cue)
    assert json.loads(printed) == {"ports": PORTS, "answer": ANSWER}
    stage.check(TIDES)


def test_aider(stage):
    (recipe,) = stage.recipe("Aider")
    stage.write("project/pier.txt", "Pier: unknown\n")
    flags = [*QUIET_AIDER, "--no-git", "--yes-always", "--edit-format=whole", f"--message='{AIDER[0].cue}'", "pier.txt"]

    stage.run("sh", "-ec", f"PATH={installed('aider').parent}:$PATH\n{recipe.strip()} {' '.join(flags)}")
    assert (stage.project / "pier.txt").read_text() == "Pier: 06:10\n"
    stage.check(AIDER)


@pytest.mark.parametrize("command", [WITH_MEMORY], ids=["memory"])
def test_the_agents_sdk_on_responses(stage):
    printed = stage.run(installed("loops"), HERE.parent / "loops.py", "agents_responses", f"{stage.proxy.url}/v1")
    assert json.loads(printed) == {"ports": ["Brest"], "answer": "At 06:10."}
