"""Each group of clients has an environment of its own, kept in CLIENTS_DIR, by default `.clients`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

HOME = Path(os.environ.get("CLIENTS_DIR", ROOT / ".clients"))
OURS = ["anyio", "jsonschema-rs", "msgspec", "openai-harmony", "starlette"]  # the source itself is put on the path
PACKAGES = {
    "loops": [
        *OURS,
        "langchain-ollama==1.2.0",
        "langchain-openai==1.8.11",
        "openai-agents==0.28.0",
        "pydantic-ai-slim[openai]==2.82.0",
    ],
    "aider": ["aider-chat==0.86.2"],
    "litellm": ["litellm[proxy]==1.108.22", *OURS],
    "ray": ["ray[serve]==2.61.*", "sse-starlette", "msgspec", "jsonschema-rs"],
    "matrix": ["--no-deps", "fair-matrix==0.2.6", "grpcio", "protobuf", "typing-extensions"],
}
NODE_PACKAGES = {
    "codex": ["@openai/codex@0.177.3"],
    "claude-code": ["@anthropic-ai/claude-code@2.1.358"],
    "opencode": ["opencode-ai@1.19.5"],
    "ai-sdk": ["ai@6.0.347", "@ai-sdk/openai@3.0.141", "@ai-sdk/openai-compatible@2.0.92", "zod@4.6.7"],
}
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def installed(name):
    """The environment's Python."""
    folder = HOME / name
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "--no-compile", *PACKAGES[name]], check=True)
        (folder / ".ready").touch()
    return folder / "bin/python"


def node_modules(name):
    """The folder of the environment's packages. None of their code runs while they are installed."""
    folder = HOME / name
    if not (folder / ".ready").exists():
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        subprocess.run(["npm", "install", "--prefix", folder, *flags, *NODE_PACKAGES[name]], check=True)
        (folder / ".ready").touch()
    return folder / "node_modules"


def javascript():
    """The JavaScript loop, beside its installed SDK."""
    folder = HOME / "javascript"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("package.json", "loop.js"):
        shutil.copy(ROOT / "tests/clients" / name, folder)
    if not (folder / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--no-package-lock"], cwd=folder, check=True)
    return folder / "loop.js"
