"""What only the sync transport has to show."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from harmony_sse import HarmonyTransport
from harmony_sse.transport.loop_thread import LoopThread
from tests.conformance import check
from tests.support.servers import ROOT, wait_for
from tests.transport.engine import asking

SCRIPT = """
import importlib, os, sys, threading, time
from harmony_sse import HarmonyTransport

client = importlib.import_module(sys.argv[1]).Client(transport=HarmonyTransport(), timeout=20)

def ask(said, **fields):
    return {"model": "gpt-oss", "messages": [{"role": "user", "content": said}], "stream": True, **fields}

def post(said, **fields):
    return client.post(sys.argv[2], json=ask(said, **fields)).text
"""
INTERRUPTED = """
for said in ("hang", "silent"):
    try:
        post(said)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.readline()
print('"Hi."' in post("Hi."), flush=True)
"""
FORKED = """
with client.stream("POST", sys.argv[2], json=ask("endless")) as response:
    pieces = response.iter_text()
    next(pieces)
    if os.fork() == 0:
        os._exit(0 if '"child"' in post("child") else 1)
    print(os.wait()[1], '"parent"' in post("parent"), any('"x"' in piece for piece in pieces))
"""


@pytest.fixture
def client(library):
    with library.Client(transport=HarmonyTransport(library.HTTPTransport(verify=False))) as made:
        yield made


def answer(client, engine, said, **fields):
    return check.assemble_stream(client.post(engine.chat, json=asking(said, **fields)).content)["content"]


def run(library, engine, code):
    command = [sys.executable, "-c", SCRIPT + code, library.__name__, engine.chat]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def test_threads_share_it_and_one_that_waits_holds_up_no_other(engine, client):
    with client.stream("POST", engine.chat, json=asking("silent")), ThreadPoolExecutor(8) as threads:
        texts = [f"Number {number}." for number in range(32)]
        assert list(threads.map(lambda said: answer(client, engine, said), texts)) == texts


def test_a_stream_can_be_closed_while_another_thread_waits_for_it(engine, client, library):
    response = client.send(client.build_request("POST", engine.chat, json=asking("silent")), stream=True)
    pieces = response.iter_bytes()
    next(piece for piece in pieces if b"silent" in piece)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(next, pieces)
        wait_for(waiting.running)
        response.close()
        assert isinstance(waiting.exception(5), library.ReadError)
    engine.wait_until_stopped()


def test_it_works_inside_a_running_event_loop(engine, client, backend):
    async def main():
        return answer(client, engine, "Hi.")

    assert anyio.run(main, backend=backend) == "Hi."


def test_it_leaves_no_thread_behind_even_before_it_is_closed(engine, client):
    before = set(threading.enumerate())
    assert answer(client, engine, "Hi.", user="x" * 300_000) == "Hi."  # a large request is worked on in a thread
    wait_for(lambda: set(threading.enumerate()) <= before, 5)
    assert answer(client, engine, "Again.") == "Again."


def test_ctrl_c_stops_the_engine_and_leaves_the_client_usable(engine, library):
    with run(library, engine, INTERRUPTED) as child:
        for count in (1, 2):
            wait_for(lambda count=count: len(engine.asked) == count)
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"
            engine.wait_until_stopped()
            print(file=child.stdin, flush=True)
        assert child.stdout.read() == "True\n"


def test_a_fork_in_the_middle_of_a_stream_harms_neither_process(engine, library):
    with run(library, engine, FORKED) as child:
        assert child.communicate(timeout=30)[0] == "0 True True\n"


def test_a_call_that_is_stopped_before_its_first_step_still_ends():
    loop, is_stopping, ended = LoopThread(), threading.Event(), threading.Event()

    async def hold_the_loop():
        loop.start(anyio.sleep_forever, ended.set)
        loop.stop(0)
        is_stopping.set()

    loop.start(hold_the_loop, lambda: None)
    assert is_stopping.wait(5)
    assert ended.wait(5)
