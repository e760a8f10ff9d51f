"""SageMaker's /invocations, which takes chat among other things."""

import json

import pytest

from tests.support.harness import FINAL, THINK, Body, run, stream
from tests.support.tapped import completion, tapped

LOST = tapped(f"{THINK}<|return|>")


def invoke(*scripts, **options):
    return run(*scripts, path="/invocations", owner="vllm", **options)


def paths(result):
    return [scope["path"] for scope in result.upstream.scopes]


def test_an_invocation_is_tapped_and_resumed_also_with_no_model_named():
    request = json.dumps({"messages": [{"role": "user", "content": "Go."}], "stream": True}).encode()
    result = invoke(LOST, completion("Hi.<|return|>"), request=request)
    assert result.brief == ("Think.", "Hi.", [], "stop")
    assert paths(result) == ["/invocations", "/v1/completions"]
    assert result.reports[0].api == "chat"


def test_an_adapter_that_a_header_names_is_not_continued_by_the_base_model():
    headers = [(b"x-amzn-sagemaker-adapter-identifier", b"sql")]
    result = invoke(LOST, tapped(f"{THINK}{FINAL}Hi.<|return|>"), headers=headers)
    assert result.brief[1] == "Hi."
    assert paths(result) == ["/invocations"] * 2


@pytest.mark.parametrize("body", [b'{"model":"gpt-oss","prompt":"Go.","stream":true}', b"1,2,3", b"x" * 2000])
def test_other_requests_pass_untouched_at_any_size(body):
    script = stream(THINK)
    result = invoke(script, request=body, max_body_bytes=1000)
    assert result.upstream.bodies == [body]
    assert result.body == b"".join(script)


def test_a_wrong_header_of_ours_is_still_refused():
    assert invoke(Body({}), headers=[(b"x-harmony-reasoning-field", b"x")]).status == 400
