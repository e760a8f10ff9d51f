import httpx
import httpx2
import pytest

from tests.support.servers import serving
from tests.transport.engine import Engine


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture(scope="session")
def served():
    with serving(engine := Engine()) as url:
        engine.url = url
        yield engine


@pytest.fixture
def engine(served):
    served.reset()
    return served
