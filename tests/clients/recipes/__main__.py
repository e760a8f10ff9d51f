"""Installs what these tests need, as they run with no network."""

from tests.clients.recipes.stage import ENGINES, OLLAMA
from tests.support import environments, rigs

for engine in (*ENGINES, OLLAMA):
    rigs.installed(engine)
for name in environments.NODE_PACKAGES:
    environments.node_modules(name)
for name in ("loops", "aider", "litellm"):
    environments.installed(name)
