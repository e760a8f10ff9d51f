"""Real engine frontends on a CPU, with a script in place of the model. Run with `make test-engines`."""

import pytest

from tests.support.rigs import Rig


@pytest.fixture(scope="class")
def rig(request, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), **request.param) as started:
        yield started
