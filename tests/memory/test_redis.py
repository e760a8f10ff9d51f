"""Two proxy workers, and a real Redis or Valkey server."""

import contextlib
import shutil
import signal
import socket
import subprocess

import httpx
import pytest
import redis

from tests.memory.test_reasoning import USER, calling, step
from tests.memory.test_references import ask, response
from tests.support.harness import Server, Upstream, request_with, stream, tools
from tests.support.servers import free_port, proxy, serving, wait_for

SERVER = shutil.which("redis-server") or shutil.which("valkey-server")
pytestmark = pytest.mark.skipif(not SERVER, reason="it needs redis-server or valkey-server")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def store_on(port, folder):
    options = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--requirepass", "hush"]
    with subprocess.Popen([SERVER, *options], cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: is_listening(port))
            yield server
        finally:
            server.kill()


def test_workers_restore_each_others_reasoning_and_outlive_the_store(tmp_path):
    port, upstream = free_port(), Upstream([])
    flags = ("--memory", f"redis://:hush@127.0.0.1:{port}", "--memory-seconds", "60")

    def post(worker, script, path="chat/completions", **fields):
        upstream.scripts[:] = [script]
        request = request_with({"tools": tools("tides"), **fields})
        return httpx.post(f"{worker.url}/v1/{path}", json=request, headers={"authorization": "Bearer key"})

    def handed_over(first, second, id):
        assert post(first, calling(id=id), messages=[USER]).status_code == 200
        assert "Hi" in post(second, stream("Hi"), messages=[USER, *step(id)]).text
        return upstream.requests[-1]["messages"][1].get("reasoning_content")

    with serving(upstream) as url, proxy(url, *flags) as one, proxy(url, *flags) as two:
        with store_on(port, tmp_path):
            assert [handed_over(one, two, "a"), handed_over(two, one, "b")] == ["Think."] * 2
            store = redis.Redis("127.0.0.1", port, password="hush")
            assert [0 < store.ttl(key) <= 60 for key in store.scan_iter()] == [True, True]
            assert b"key" not in b"".join(store.keys() + store.mget(store.keys()))

        assert handed_over(one, two, "c") is None
        needs_it = post(one, None, "responses", messages=None, tools=None, input="Go.", previous_response_id="resp_1")
        assert needs_it.status_code == 503
        assert needs_it.json()["error"]["code"] == "memory_unavailable"

        with store_on(port, tmp_path) as restarted:
            assert handed_over(one, two, "d") == "Think."
            restarted.send_signal(signal.SIGSTOP)
            assert handed_over(one, two, "e") is None
        assert one.log.count("the memory store fails") == 2
        assert one.log.count("works again") == 1
        assert "hush" not in one.log + two.log


def test_one_slow_answer_costs_only_the_response_that_met_it(tmp_path):
    port = free_port()
    with store_on(port, tmp_path) as store:
        server = Server(owner=None, memory=f"redis://:hush@127.0.0.1:{port}")
        store.send_signal(signal.SIGSTOP)
        assert response(ask(server))["store"] is False
        store.send_signal(signal.SIGCONT)
        made = response(ask(server))
        assert made["store"] is True
        assert ask(server, previous_response_id=made["id"]).status == 200
