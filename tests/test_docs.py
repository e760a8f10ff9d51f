"""Runs every snippet in the docs, or checks that it is one that a slower target runs."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import openai_harmony
import pytest

from harmony_sse import Settings
from harmony_sse.telemetry.causes import CAUSES
from tests.support.rigs import MOUNTED, PARSERS
from tests.support.servers import ROOT, Process, free_port
from tests.support.vocabulary import FOLDER

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
RUN = [page for page in PAGES if page.name not in ("recipes.md", "transport.md")]  # `make test-clients` runs those
BLOCKS = [(page.name, *block) for page in RUN for block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())]
PRINTS = {
    "client.py": 'call: tide_times {"port":"Brest"}\nanswer: At 06:10.',
    "responses_client.py": "reasoning: Read it out.\nmessage: At 06:10.",
    "grpc_client.py": "reasoning: Read it out.\nanswer: At 06:10.",
    "curl": '"content":" 144"',
    "replay": '"name": "tides"',
    "doctor": "All is well",
    "demo": "with harmony-sse",
}


def blocks(language):
    return [pytest.param(text, id=page) for page, kind, text in BLOCKS if kind == language]


def test_no_snippet_is_of_a_kind_that_is_not_run():
    """`make test-engines` asks Prometheus."""
    assert {kind for _, kind, _ in BLOCKS} == {"python", "sh", "text", "mermaid", "promql"}


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    if "sglang" in code:
        pytest.skip("`make test-engines` runs it in SGLang")
    names = {}
    exec(code, names)
    assert "events" in names or "client" in names or names["app"].__call__


@pytest.mark.parametrize("script", blocks("sh"))
def test_shell(script):
    for port in ("8000", "8080", "9000", "11434"):
        script = script.replace(port, str(free_port()))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with contextlib.ExitStack() as stack:
        for line in (line.partition("  #")[0].strip().removeprefix(".venv/bin/") for line in script.splitlines()):
            if line.startswith("pip install"):
                continue  # `make test-install` runs it
            if line.startswith("vllm serve"):
                assert line.split()[3:] == [*PARSERS, *MOUNTED]  # as `make test-engines` starts it
                continue
            if line.endswith("&") or line.startswith("harmony-sse serve"):
                server = Process("sh", "-c", f"exec {line.removesuffix('&')}", env=env)
                server.url = "http://127.0.0.1:" + re.search(r" --port (\d+)", line)[1]
                stack.enter_context(server)
                continue
            if line == "make test":
                continue  # this is it
            # The environment is filled already.
            line = line.replace("make demo", "$(make -n demo | tail -1 | sed s,.venv/bin/,,)")
            done = subprocess.run(
                line, shell=True, cwd=ROOT, env=os.environ | env | {"MAKEFLAGS": "s"}, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            assert (
                next(text for word, text in reversed(PRINTS.items()) if re.search(rf"[ /]{word}\b|^{word}", line))
                in done.stdout
            )


def test_each_setting_is_explained():
    named = "".join(re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/settings.md").read_text()))
    assert [option.name for option in fields(Settings) if f"`{option.name}`" not in named] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_each_cause_is_explained():
    assert set(CAUSES) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/operating.md").read_text()))


def test_the_image_and_the_docs_name_the_publishers_vocabulary():
    dockerfile = (ROOT / "Dockerfile").read_text()
    checksum, url = re.search(r"sha256:(\w+) \\\n +(\S+)", dockerfile).groups()
    assert hashlib.sha256((FOLDER / "o200k_base.tiktoken").read_bytes()).hexdigest() == checksum
    assert url in (ROOT / "docs/recovery.md").read_text()
    library = b"".join(file.read_bytes() for file in Path(openai_harmony.__file__).parent.glob("*.so"))
    assert url.removesuffix("o200k_base.tiktoken").encode() in library
