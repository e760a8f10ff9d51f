"""Codex and opencode, set up as docs/recipes.md says, edit files through malformed scripted output."""

import base64
import json
import re
import shutil
from pathlib import Path

from tests.clients.recipes.tasks import ANSWER, CODEX, OPENCODE, PLAIN_CODEX
from tests.support.environments import node_modules

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
QUIET_CODEX = ["analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"]
QUIET_OPENCODE = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")}


def codex(stage, task):
    flags = ["--skip-git-repo-check", "--sandbox=workspace-write", *(f"--config={line}" for line in QUIET_CODEX)]
    return stage.run(node_modules("codex") / ".bin/codex", "exec", *flags, task[0].cue)


def test_codex_with_nothing_set_but_its_provider(stage):
    provider, _, _, _ = stage.recipe("Codex")
    stage.write(".codex/config.toml", provider)
    stage.write("project/east.txt", "East: unknown\n")
    (stage.project / "chart.png").write_bytes(base64.b64decode(PIXEL))

    assert codex(stage, PLAIN_CODEX) == ANSWER
    assert (stage.project / "east.txt").read_text() == "East: 06:10\n"
    stage.check(PLAIN_CODEX)


def test_codex_with_apply_patch_and_an_mcp_server(stage):
    provider, model, catalogue, server = stage.recipe("Codex")
    stage.write(".codex/config.toml", model + provider + server)
    stage.write(".codex/models.json", catalogue)
    stage.write("project/north.txt", "North: unknown\n")
    stage.write("project/south.txt", "South: unknown\n")
    shutil.copy(Path(__file__).with_name("harbour.py"), stage.project)

    assert codex(stage, CODEX) == ANSWER
    assert (stage.project / "north.txt").read_text() == "North: 06:10\n"
    assert (stage.project / "south.txt").read_text() == "South: 06:10\n"
    assert json.loads((stage.project / "calls.jsonl").read_text()) == {"port": "Brest"}
    stage.check(CODEX)
    (record,) = stage.home.glob(".codex/sessions/**/*.jsonl")
    assert 120_000 < int(re.search(r'"model_context_window":(\d+)', record.read_text())[1]) <= 131_072


def test_opencode(stage):
    (settings,) = stage.recipe("opencode")
    stage.write("project/opencode.json", settings)
    stage.write("project/west.txt", "West: unknown\n")
    opencode = min(node_modules("opencode").glob("opencode-linux-*/bin/opencode"))

    # With no title, it would ask the model for one.
    assert stage.run(opencode, "run", "--title=Tides", OPENCODE[0].cue, **QUIET_OPENCODE) == ANSWER
    assert (stage.project / "west.txt").read_text() == "West: 06:10\n"
    stage.check(OPENCODE)
