"""Where the middleware stands, which paths are its own, and what a request's body may take."""

import gzip
import json
import sys

import anyio
import pytest
from fastapi import FastAPI
from starlette.routing import Route

from harmony_sse import HarmonyMiddleware
from harmony_sse.upstream import vocabulary
from tests.support.harness import FINAL, Body, Server, Upstream, post, request_with, run, stream
from tests.support.servers import wait_for
from tests.support.tapped import TURN, tapped, with_prompt

HI, LOST, RAW = stream("Hi"), stream({"reasoning": "a"}), stream(FINAL, "Hi")
STRIPPED = stream("analysisSo.assistantfinalHi")  # read only for a model that is claimed by name
CURE = "move harmony-sse next to the engine: give the gateway's HTTP client a HarmonyTransport"


@pytest.mark.parametrize("owner", ["vllm", "nvidia", None])
def test_in_a_gateway_it_says_so_once_and_advises_no_setting(owner, caplog):
    def gateway(request):
        return Body({}, 404) if "prompt" in request else LOST

    upstream = Upstream([gateway] * 20, owner)
    app = FastAPI(routes=[Route(path, upstream) for path in ("/v1/models", "/v1/chat/completions")])
    app.add_middleware(HarmonyMiddleware)
    for _ in range(4):
        anyio.run(post, app, request_with())
    assert caplog.text.count(CURE) == 1
    assert "source" not in caplog.text


def test_a_gateway_behind_is_logged_once_a_resume_has_shown_it(caplog):
    Server(with_prompt(LOST), Body({}, 404), HI, owner="vllm").ask()
    assert caplog.text.count(f"cannot be mended here. If it is a gateway, {CURE}") == 1


def test_in_an_engine_it_says_nothing_of_the_kind(caplog):
    upstream = Upstream([tapped(TURN)], "vllm")
    app = FastAPI(routes=[Route(path, upstream) for path in ("/v1/models", "/v1/chat/completions")])
    anyio.run(post, HarmonyMiddleware(app), request_with())
    assert CURE not in caplog.text


def test_each_request_after_the_first_is_marked_in_its_scope():
    refusal = Body({"error": {"message": "unknown field"}}, 400)
    result = run(refusal, with_prompt(LOST), Body({}, 500), HI, owner="vllm")
    assert [scope.get("harmony_sse.repeat") for scope in result.upstream.scopes] == [
        None,
        "stand_in",
        "resume",
        "retry",
    ]


@pytest.mark.parametrize("path", ["/api/Ask", "/tenants/7/generate", "/v1/chat/completions/"])
def test_other_paths(path):
    result = run(LOST, RAW, path=path, paths="/api/ask, /tenants/*/generate")
    assert result.brief[1] == "Hi"
    assert [scope["path"] for scope in result.upstream.scopes] == [path] * 2


def test_a_path_that_is_not_named_passes():
    assert run(RAW, path="/api/other", paths=["/api/ask"]).body == b"".join(RAW)
    with pytest.raises(ValueError, match="paths"):
        run(paths=["api/ask"])


@pytest.mark.parametrize("settings", [{}, {"responses": "bridge"}, {"mode": "observe"}, {"memory": "local"}])
@pytest.mark.parametrize(
    "body", [b'{"stars":5}', b'{"model":"gpt-oss"}', b'{"input":"a"}', b"stars=5", b"[]", b"x" * 2000]
)
def test_a_request_that_is_for_no_model_passes_untouched(settings, body):
    seen = []

    async def survey(scope, receive, send):
        seen.append((scope["method"], scope["path"], (await receive())["body"]))
        await Upstream([]).play(RAW, send)

    result = anyio.run(post, HarmonyMiddleware(survey, max_body_bytes=1000, **settings), body, "/surveys/7/responses")
    assert seen == [("POST", "/surveys/7/responses", body)]
    assert result.body == b"".join(RAW)


@pytest.mark.parametrize(("deployment", "answer"), [("gpt-oss-120b", "Hi"), ("gpt-4o", "analysisSo.assistantfinalHi")])
def test_azure_is_claimed_by_its_deployment(deployment, answer):
    result = run(STRIPPED, request={"model": None}, path=f"/openai/deployments/{deployment}/chat/completions")
    assert result.brief[1] == answer
    assert all(report.model == deployment for report in result.reports)


def compressed(fields=None, **options):
    body = gzip.compress(json.dumps(request_with(fields)).encode())
    return body, run(STRIPPED, request=body, headers=[(b"content-encoding", b"gzip")], **options)


def test_a_compressed_request_is_protected():
    _, result = compressed()
    assert result.brief[1] == "Hi"
    assert result.upstream.requests == [request_with()]
    assert b"content-encoding" not in dict(result.upstream.scopes[0]["headers"])


@pytest.mark.parametrize(
    ("fields", "options"),
    [({"model": "llama"}, {}), ({}, {"mode": "observe"})],
)
def test_a_compressed_request_that_is_not_protected_goes_as_it_came(fields, options):
    body, result = compressed(fields, **options)
    assert result.upstream.bodies == [body]
    assert result.body == b"".join(STRIPPED)


def test_the_limit_is_on_what_it_inflates_to():
    _, result = compressed({"a": "b" * 9000}, max_body_bytes=5000)
    assert result.status == 413
    assert result.upstream.bodies == []


@pytest.mark.parametrize(("mode", "statuses"), [("repair", [200, 503, 200, 200]), ("observe", [200] * 4)])
def test_all_bodies_together_have_a_limit_that_spares_small_ones(mode, statuses):
    large, results = request_with({"padding": "a" * 70_000}), []

    async def meanwhile():
        results.extend([await post(app, large), await post(app, request_with())])

    app = HarmonyMiddleware(Upstream([[meanwhile, *HI], HI, HI, HI]), max_total_body_bytes=100_000, mode=mode)
    results.insert(0, anyio.run(post, app, large))
    results.append(anyio.run(post, app, large))
    assert [result.status for result in results] == statuses
    assert mode == "observe" or "max_total_body_bytes=100000" in results[1].error


@pytest.mark.parametrize(
    ("owner", "is_loaded"), [("library", False), ("llamacpp", False), (None, False), ("vllm", True)]
)
def test_the_vocabulary_is_loaded_only_for_an_engine_that_can_use_it(monkeypatch, owner, is_loaded):
    started, server = [], Server(HI, owner=owner)
    monkeypatch.delitem(sys.modules, "openai_harmony", raising=False)
    monkeypatch.setattr(vocabulary.Loader, "start", lambda loader: (started.append(1), loader.finished.set()))
    server.app._shared.libraries.warm_up()
    server.ask()
    assert bool(started) == is_loaded


def test_a_vocabulary_that_failed_to_load_is_tried_again(monkeypatch, tmp_path):
    def is_tapped():
        server.upstream.scripts[:] = [HI]
        server.ask()
        return "return_token_ids" in server.upstream.requests[-1]

    server = Server(owner="vllm")
    with monkeypatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
        assert not is_tapped()
    assert wait_for(is_tapped)
