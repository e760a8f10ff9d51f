"""What clients share is not one client's to spend."""

from harmony_sse.request import recovery
from harmony_sse.upstream import limits
from tests.support.harness import FINAL, THINK, Body, Server, stream
from tests.support.tapped import FAIL, completion, tapped

LOST, HI = stream({"reasoning": "a"}), stream("Hi")


def key(name):
    return [(b"authorization", b"Bearer %b" % str(name).encode())]


def test_a_5xx_rests_a_route_for_seconds_and_only_for_those_credentials(monkeypatch):
    def answer(client, resume):
        server.upstream.scripts[:] = [tapped(f"{THINK}{FINAL}Hi", FAIL), resume]
        return server.ask(headers=key(client)).brief[1]

    server, now, rest = Server(owner="vllm"), limits.monotonic(), completion(" you<|return|>")
    monkeypatch.setattr(limits, "monotonic", lambda: now)
    for _ in range(3):
        answer("a", Body({}, 503))
    assert [answer("b", rest), answer("a", rest)] == ["Hi you", "Hi"]
    now += 6
    assert answer("a", rest) == "Hi you"


def test_once_the_budget_is_spent_those_with_few_recoveries_are_served_up_to_twice_the_budget(monkeypatch):
    def is_recovered(client):
        server.upstream.scripts[:] = [LOST, HI]
        return server.ask(headers=key(client)).brief[1] == "Hi"

    monkeypatch.setattr(recovery, "monotonic", lambda: 0)
    server = Server(owner=None)
    assert sum(is_recovered("greedy") for _ in range(110)) == 100
    assert sum(is_recovered("modest") for _ in range(15)) == 10
    assert sum(is_recovered(client) for client in range(100)) == 90
