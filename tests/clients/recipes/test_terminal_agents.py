"""Codex, Claude Code and opencode, set up as docs/recipes.md says, edit files through malformed scripted output."""

import base64
import json
import re
import shutil
from pathlib import Path

from tests.clients.recipes.tasks import ANSWER, CLAUDE_CODE, CODEX, OPENCODE, PLAIN_CODEX
from tests.support.environments import node_modules

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
QUIET_CODEX = ["analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"]
PDF = "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
PDF += "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
QUIET_CLAUDE_CODE = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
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


def test_claude_code_edits_a_file_and_goes_on_after_a_pdf(stage):
    (exports,) = stage.recipe("Claude Code")
    for name, text in {"quay.txt": "Quay: unknown\n", "almanac.pdf": PDF, "notice.txt": "Notice: no change\n"}.items():
        stage.write(f"project/{name}", text)
    claude = min(node_modules("claude-code").glob("@anthropic-ai/claude-code-linux-*/claude"))
    command = [claude, "--print", CLAUDE_CODE[0].cue, "--allowedTools=Read,Edit"]

    assert stage.run("sh", "-ec", f'{exports}exec "$@"', "sh", *command, **QUIET_CLAUDE_CODE) == ANSWER
    assert (stage.project / "quay.txt").read_text() == "Quay: 06:10\n"
    stage.check(CLAUDE_CODE)
    assert "attachment" in stage.proxy.log


def test_opencode(stage):
    (settings,) = stage.recipe("opencode")
    stage.write("project/opencode.json", settings)
    stage.write("project/west.txt", "West: unknown\n")
    opencode = min(node_modules("opencode").glob("opencode-linux-*/bin/opencode"))

    # With no title, it would ask the model for one.
    assert stage.run(opencode, "run", "--title=Tides", OPENCODE[0].cue, **QUIET_OPENCODE) == ANSWER
    assert (stage.project / "west.txt").read_text() == "West: 06:10\n"
    stage.check(OPENCODE)
