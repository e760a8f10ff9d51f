import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import corpus

for name in [name for name in os.environ if name.startswith("HARMONY_SSE_")]:
    del os.environ[name]

# A request waits only 2 s for the vocabulary, which a busy machine can miss.
corpus.library()

settings.register_profile("ci", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("thorough", settings.get_profile("ci"), derandomize=False, max_examples=3000)
settings.load_profile("ci")


@pytest.fixture(autouse=True)
def _own_log_level():
    """The commands set one."""
    logging.getLogger("harmony_sse").setLevel(logging.NOTSET)


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param
