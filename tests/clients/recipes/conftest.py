import socket

import pytest

from tests.clients.recipes.stage import ENGINES, PLAIN, Stage
from tests.clients.recipes.tasks import LOOP, RULES
from tests.support.relay import Relay
from tests.support.rigs import Rig
from tests.support.servers import serving


@pytest.fixture(scope="session", params=ENGINES)
def engine(request, tmp_path_factory):
    """The rig, the relay, and the proxy's upstream, which is the relay only on Dynamo."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("these clients may contact outside addresses: run them under loopback.sh, as the Makefile does")
    with (
        Rig(tmp_path_factory.mktemp("rig"), request.param, rules=[*RULES, *LOOP]) as rig,
        serving(relay := Relay(rig.url)) as url,
    ):
        yield rig, relay, url if rig.engine.startswith("dynamo") else rig.url


@pytest.fixture
def command():
    """How the proxy is started, unless the test has a parameter of this name."""
    return PLAIN


@pytest.fixture
def stage(engine, command, tmp_path):
    stage = Stage(*engine, command, tmp_path)
    with stage.proxy:
        yield stage
