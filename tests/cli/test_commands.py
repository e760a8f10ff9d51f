"""`serve`, `demo`, and what a missing extra says."""

import socket
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner

from harmony_sse.cli.commands import commands
from tests.support.servers import Process


def invoke(*arguments, data=None):
    return CliRunner().invoke(commands, arguments, input=data)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "--upstream"),
        (["--upstream", "ftp://a"], "http or https"),
        (["--upstream", "http://127.0.0.1", "--mode", "x"], "repair, observe"),
        (["--upstream", "http://127.0.0.1", "--memory", "local", "--workers", "2"], "--memory redis://"),
        (["--upstream", "http://127.0.0.1", "--upstream-key", "k", "--host", "0.0.0.0"], "set --client-key"),
        (["--upstream", "http://127.0.0.1", "--upstream-key", "k", "--host", "::"], "set --client-key"),
    ],
)
def test_serve_refuses_wrong_flags(monkeypatch, flags, said):
    monkeypatch.setattr("os.environ", {})
    result = invoke("serve", *flags)
    assert result.exit_code == 2
    assert said in result.output


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("click", ["demo"], "server"),
        ("rich", ["replay"], "server"),
        ("grpc", ["serve", "--upstream", "http://127.0.0.1", "--grpc-port", "1"], "grpc"),
    ],
)
def test_a_missing_extra_gives_one_line(module, arguments, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from harmony_sse.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, input="")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert f"harmony-sse[{extra}]" in result.stderr


def test_the_demo_needs_no_harmony_library_and_ends_by_itself():
    code = "import sys; sys.modules['openai_harmony'] = None; from harmony_sse.cli import main; main()"
    shown = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True, check=True, timeout=60)
    repairs = [line.strip() for line in shown.stdout.splitlines() if "repairs" in line]
    last_words = ["run_on", "retried", "retried", "tapped", "loop", "forced_call", "repairs"]
    assert [line.split()[-1] for line in repairs] == last_words
    assert not shown.stderr


def test_the_demo_can_stay_up():
    with Process(
        sys.executable, "-m", "harmony_sse", "demo", "--serve", "--port", "{port}", ready="/v1/models"
    ) as demo:
        request = {"model": "gpt-oss-20b", "messages": [{"role": "user", "content": "empty"}]}
        bare, repaired = (
            httpx.post(f"{demo.url}{p}/chat/completions", json=request).json() for p in ("/bare/v1", "/v1")
        )
    assert [reply["choices"][0]["message"]["content"] for reply in (bare, repaired)] == [None, "It is 144."]


def test_the_proxy_keeps_an_idle_connection_longer_than_balancers_do(monkeypatch):
    started = {}
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)
    monkeypatch.setattr("uvicorn.run", lambda _, **options: started.update(options))
    invoke("serve", "--upstream", "http://127.0.0.1", "--mode", "observe")
    assert started["timeout_keep_alive"] > 600


def test_a_port_that_is_taken_gets_a_message_that_says_what_to_do():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = invoke("serve", "--upstream", "http://127.0.0.1:1", "--port", str(port))
    assert result.exit_code == 1
    assert f"port {port} is in use by another program. Choose another, as with --port {port + 1}" in result.output
