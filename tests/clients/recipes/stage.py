"""A client's surroundings: the proxy, the recipes that point to it, and an empty home."""

import os
import re
import subprocess

from tests.clients.recipes.tasks import RESUMES
from tests.support.environments import OFFLINE
from tests.support.servers import ROOT, proxy, wait_for

ENGINES = ["vllm-0.33.0", "dynamo-1.6.1"]
OLLAMA = "ollama-0.24.0"


def snippets_in(page):
    """By their headings."""
    sections = re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text())
    return {title: re.findall(r"(?ms)^```\w*\n(.*?)^```", text) for title, text in sections}


RECIPES = snippets_in("recipes.md")
PLAIN, WITH_MEMORY = RECIPES["The proxy"]


class Stage:
    def __init__(self, rig, relay, upstream, command, home):
        self.rig, self.relay, self.home, self.project = rig, relay, home, home / "project"
        flags = command.removeprefix("harmony-sse serve --upstream http://127.0.0.1:8000").split()
        self.proxy = proxy(upstream, *flags)
        self._earlier = len(self._reasoning_sent())
        self.project.mkdir()

    def recipe(self, title):
        """The snippets under a heading of docs/recipes.md."""
        return [snippet.replace("http://127.0.0.1:8080", self.proxy.url) for snippet in RECIPES[title]]

    def write(self, path, text):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text(text)

    def run(self, *command, **env):
        """What a command prints, run in the project with nothing of our environment but PATH."""
        env |= {"PATH": os.environ["PATH"], "HOME": str(self.home), **OFFLINE}
        done = subprocess.run(command, cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-3000:] + self.proxy.log
        return done.stdout.strip()

    def check(self, task):
        """Each turn was asked for once, with the reasoning of all before it, and was repaired."""
        thoughts = [turn.thought for turn in task]
        assert self._reasoning_sent()[self._earlier :] == [thoughts[:count] for count in range(len(task))]
        wait_for(lambda: self.proxy.log.count("outcome=") >= len(task), 5)
        for turn, repairs in zip(task, re.findall(r"outcome=repaired repairs=(\S+)", self.proxy.log), strict=True):
            assert turn.repair in repairs.split(",")

    def _reasoning_sent(self):
        if self.rig.engine.startswith("dynamo"):  # its rig renders no reasoning
            histories = [chat["messages"] for chat in self.relay.chats]
            return [
                [text for m in ms if (text := m.get("reasoning_content") or m.get("reasoning"))] for ms in histories
            ]
        prompts = [entry["text"] for entry in self.rig.printed("prompt") if not entry["text"].endswith(tuple(RESUMES))]
        return [re.findall(r"analysis<\|message\|>(.*?)<\|end\|>", prompt) for prompt in prompts]
