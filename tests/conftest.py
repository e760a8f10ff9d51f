import logging
import os

import pytest

from tests.support import harness  # noqa: F401 (it names the local vocabulary)

for name in [name for name in os.environ if name.startswith("HARMONY_SSE_")]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def _own_log_level():
    """The commands set one."""
    logging.getLogger("harmony_sse").setLevel(logging.NOTSET)


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param
