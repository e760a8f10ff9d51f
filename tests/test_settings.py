import subprocess
import sys

import pytest

from harmony_sse import HarmonyMiddleware, Settings
from tests.support.harness import run, stream
from tests.support.servers import ROOT, free_port


def test_arguments_win_over_variables(monkeypatch):
    for name, value in {
        "RETRIES": " 3",
        "TAP": "Off",
        "MODELS": "a, B*",
        "ENGINE": "llama.cpp",
        "MODE": "observe",
    }.items():
        monkeypatch.setenv(f"HARMONY_SSE_{name}", value)
    assert Settings.load(mode="repair") == Settings(retries=3, tap=False, models=["a", "b*"], engine="llamacpp")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mode": "loud"}, "repair, observe"),
        ({"retries": -1}, "0 or more"),
        ({"retries": 1.5}, "whole number"),
        ({"retry_budget": "nan"}, "a number"),
        ({"tap": "maybe"}, "true or false"),
        ({"max_calls": 0}, "1 or more"),
        ({"models": 5}, "list of names"),
        ({"on_repair": 5}, "function"),
        ({"retrys": 1}, "retries"),
    ],
)
def test_a_wrong_value_names_the_valid_ones(options, named):
    with pytest.raises(ValueError, match=named):
        HarmonyMiddleware(None, **options)


def test_an_unknown_variable_warns_and_those_of_kubernetes_do_not(monkeypatch, caplog):
    injected = {
        "PORT": "tcp://10.0.0.1:80",
        "SERVICE_HOST": "10.0.0.1",
        "PORT_80_TCP_PROTO": "tcp",
        "SERVICE_PORT_HTTP": "80",
    }
    for name, value in {**injected, "RETRYS": "2"}.items():
        monkeypatch.setenv(f"HARMONY_SSE_{name}", value)
    assert Settings.load() == Settings()
    assert [record.args for record in caplog.records] == [("HARMONY_SSE_RETRYS",)]


def test_models_replaces_the_default():
    assert run(stream("Hi<|return|>"), request={"model": "House-1"}, models=["house-*"]).brief[1] == "Hi"
    assert run(stream("Hi<|return|>"), models=["house-*"]).brief[1] == "Hi<|return|>"


def test_a_wrong_variable_stops_the_server_under_add_middleware(monkeypatch):
    monkeypatch.setenv("HARMONY_SSE_ON_EMPTY", "shrug")
    command = [sys.executable, "-m", "uvicorn", "examples.server:app", "--port", str(free_port())]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30)
    assert result.returncode != 0
    assert "must be one of pass, error" in result.stderr
