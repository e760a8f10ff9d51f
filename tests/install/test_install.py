"""Installs the committed tree into clean environments. Run with `make test-install`; PYTHONS names more Pythons."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from tests.support import engine
from tests.support.servers import ROOT, Process, free_port, serving

PYTHONS = [sys.executable, *os.environ.get("PYTHONS", "").split()]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def sh(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def fresh(folder, python, *requirements):
    sh(python, "-m", "venv", "env", cwd=folder)
    sh("env/bin/pip", "install", "-q", "--no-compile", *requirements, cwd=folder)
    return folder / "env/bin"


def lowest():
    extras = PROJECT["optional-dependencies"]
    declared = [*PROJECT["dependencies"], *extras["server"], *extras["grpc"], *extras["harmony"]]
    return [line.partition(";")[0].replace(">=", "==") for line in declared if ">=" in line]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    sh("git", "clone", "-q", ROOT, "clone", cwd=folder)
    sh(fresh(folder, sys.executable, "build") / "python", "-m", "build", "-o", ".", "clone", cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")).as_uri(),
        "sdist": next(folder.glob("*.tar.gz")).as_uri(),
        "git": f"git+file://localhost{ROOT}",
    }


def check(bin, extras, folder):
    sh(bin / "python", Path(__file__).with_name("smoke.py"), cwd=folder)
    listed = sh(bin / "pip", "freeze", cwd=folder)
    assert bool(re.search("openai.harmony", listed)) == ("harmony" in extras)
    if "server" in extras or "grpc" in extras:
        assert "repairs: missing_marker, tapped" in sh(bin / "harmony-sse", "demo", cwd=folder)
        flags = ["--grpc-port", grpc_port := free_port()] if "grpc" in extras else []
        command = [bin / "harmony-sse", "serve", "--port", "{port}", "--engine", "vllm", *flags, "--upstream"]
        with serving(engine.build([])) as url, Process(*command, url, ready="/harmony-sse/health") as front:
            request = {"model": "gpt-oss", "messages": [{"role": "user", "content": "Hi"}]}
            assert (
                httpx.post(f"{front.url}/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"]
                == "Hi"
            )
            assert ("tap can work" in front.log) == ("harmony" in extras)
            if flags:
                assert "Brest" in sh(
                    bin / "python", ROOT / "examples/grpc_client.py", f"127.0.0.1:{grpc_port}", cwd=folder
                )


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    ("source", "extras"), [("wheel", ""), ("sdist", "server"), ("git", "grpc"), ("wheel", "harmony")]
)
def test_a_clean_install(sources, tmp_path, python, source, extras):
    check(fresh(tmp_path, python, f"harmony-sse[{extras}] @ {sources[source]}"), extras, tmp_path)


@pytest.mark.parametrize("wanted", re.findall(r'(?m)^pip install "?(.*?)"?$', (ROOT / "README.md").read_text()))
def test_the_readmes_commands(tmp_path, wanted):
    sh("git", "clone", "-q", ROOT, ".", cwd=tmp_path)
    check(fresh(tmp_path, sys.executable, wanted), wanted, tmp_path)


def test_the_lowest_versions_that_are_declared(sources, tmp_path):
    check(
        fresh(tmp_path, sys.executable, f"harmony-sse[grpc,harmony] @ {sources['wheel']}", *lowest()),
        "grpc harmony",
        tmp_path,
    )


def test_the_hosts_harmony_library_is_left_alone(sources, tmp_path):
    bin = fresh(tmp_path, sys.executable, "oss-harmony")
    module = next(tmp_path.glob("env/lib/*/site-packages/openai_harmony/__init__.py"))
    before = module.stat().st_mtime_ns
    sh(bin / "pip", "install", "-q", f"harmony-sse[server] @ {sources['wheel']}", cwd=tmp_path)
    assert module.stat().st_mtime_ns == before
    assert "openai-harmony" not in sh(bin / "pip", "freeze", cwd=tmp_path)
