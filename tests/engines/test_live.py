import json

import grpc
import httpx
import pytest

from harmony_sse.apis.chat.request import ChatRequest
from harmony_sse.engines import VLLM as VLLM_ENGINE
from harmony_sse.grpc import convert
from harmony_sse.request.prompt import render_prompt
from tests.conformance import check
from tests.support import corpus, histories
from tests.support.harness import encoding, tools
from tests.support.rigs import (
    ANY_PROMPT,
    LIVE,
    MOUNTED,
    asking,
    check_the_bridge,
    doctor,
    expected,
    live,
    rigs,
    score,
)
from tests.support.servers import free_port, proxy, wait_for

VLLM = ("vllm-0.36.0", "vllm-0.35.0", "vllm-0.33.0", "vllm-0.27.1")
HEALTHY = ("raw-analysis-then-final", "preamble-then-call", "whitespace-and-unicode-kept", "final-without-analysis")
RESULT_HEADERS = ("<|channel|>commentary to=assistant", " to=assistant<|channel|>commentary")
CHAT_FIELDS = [
    {"logprobs": True, "top_logprobs": 2},
    {"logprobs": True, "top_logprobs": 20},
    {"chat_template_args": {"reasoning_effort": "high", "other": 1}},
    {"chat_template_kwargs": {"enable_thinking": True}},
    {"thinking": {"type": "enabled"}},
    {"thinking_token_budget": 500},
    {"prediction": {"type": "content", "content": "Hi."}},
    {"mm_processor_kwargs": {"a": 1}},
    {"media_io_kwargs": {}},
    {"store": False, "metadata": {"a": "b"}, "service_tier": "auto", "user": "u", "seed": 1, "modalities": ["text"]},
    {"parallel_tool_calls": False, "max_completion_tokens": 200, "reasoning_effort": "low", "top_k": 5, "min_p": 0.1},
    {"web_search_options": {}},
    {"prompt_cache_key": "k"},
    {"return_tokens_as_token_ids": False},
]
SLOW_RESUME = [
    {"when": "[slow]", "ends_with": "final<|message|>", "say": "word " * 500, "delay": 0.05},
    {"when": "[slow]", "say": "<|channel|>analysis<|message|>Think.<|return|>"},
]
UNPREFIXED_CALL = {"when": "[python]", "say": "<|channel|>analysis to=python<|message|>{}<|call|>"}


@rigs(VLLM, flags=MOUNTED, rules=[*SLOW_RESUME, UNPREFIXED_CALL])
class TestMounted:
    def test_every_live_case_from_the_first_request_on(self, rig):
        assert not score(f"{rig.engine} mounted", rig.url)
        print("generations for", 2 * len(LIVE), "requests:", len(rig.printed("prompt")))
        needs_another = [case for case in LIVE if "retry" in case or case["id"] == "arguments-missing-brace"]
        assert rig.engine == "vllm-0.27.1" or len(rig.printed("prompt")) == 2 * len(LIVE + needs_another)

    @pytest.mark.parametrize("name", ["missing-start-between-messages", "call-token-with-no-recipient"])
    def test_invocations_with_no_model_named(self, rig, name):
        request = {"messages": asking(f"Case {name};")["messages"], "tools": tools("tide_times"), "stream": True}
        reply = httpx.post(f"{rig.url}/invocations", json=request)
        assert [call["name"] for call in check.assemble_stream(reply.content)["tool_calls"]] == ["tide_times"]

    @pytest.mark.parametrize("path", ["/v1/chat/completions", "/invocations"])
    @pytest.mark.parametrize("stream", [True, False])
    def test_stock_vllm_is_not_taken_for_a_gateway(self, rig, path, stream):
        """Its parser drops this well-formed call, which in a gateway would be a guardrail's doing."""
        reply = httpx.post(rig.url + path, json=asking("[python]", tools=tools("python"), stream=stream))
        turn = (check.assemble_stream if stream else check.assemble_json)(reply.content)
        assert turn["tool_calls"] == [{"name": "python", "arguments": "{}"}]
        assert "guardrail" not in rig.log
        assert 'reason="withheld"} 0' in httpx.get(f"{rig.url}/metrics").text

    def test_repairs_show_in_the_log_and_metrics_of_vllm(self, rig):
        assert "outcome=repaired" in rig.log
        assert 'harmony_sse_repairs_total{repair="missing_marker"}' in httpx.get(f"{rig.url}/metrics").text

    def test_a_client_that_leaves_during_a_resume_aborts_it(self, rig):
        with httpx.stream("POST", f"{rig.url}/v1/chat/completions", json=asking("[slow]", stream=True)) as reply:
            next(line for line in reply.iter_lines() if "word" in line)
        assert wait_for(lambda: [entry for entry in rig.printed("abort") if entry["id"].startswith("cmpl")], 5)

    def test_so_does_an_unstreamed_one(self, rig):
        before = len(rig.printed("abort"))
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{rig.url}/v1/chat/completions", json=asking("[slow]"), timeout=2)
        assert wait_for(lambda: len(rig.printed("abort")) > before, 5)


@rigs(VLLM, flags=(*MOUNTED, "--api-key", "right"), step=6)
class TestSixTokensAStepWithAKey:
    @pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}])
    def test_no_key_means_the_servers_own_401_and_no_generation(self, rig, headers):
        reply = httpx.post(f"{rig.url}/v1/chat/completions", json=asking("Case empty-channel;"), headers=headers)
        assert reply.status_code == 401
        assert reply.json() == {"error": "Unauthorized"}
        assert not rig.printed("prompt")

    def test_no_case_ends_cleanly_with_a_wrong_result(self, rig):
        errors = 0
        for case, stream in ((case, stream) for case in LIVE for stream in (True, False)):
            request = check.request_for(case, stream) | asking(live.prompt_of(case))
            reply = httpx.post(
                f"{rig.url}/v1/chat/completions", json=request, headers={"authorization": "Bearer right"}
            )
            turn = (check.assemble_stream if stream else check.assemble_json)(reply.content)
            errors += turn["finish_reason"] == "error"
            assert turn["finish_reason"] == "error" or (
                turn["content"],
                live.comparable(turn["tool_calls"]),
            ) == expected(case), case["id"]
        print(f"\n{rig.engine}, six tokens a step: {errors} of {2 * len(LIVE)} requests end in an error")


@rigs((*VLLM, "dynamo-1.6.1"), rules=ANY_PROMPT)
class TestBehindTheProxy:
    def test_every_live_case(self, rig):
        assert score(f"{rig.engine} alone", rig.url)
        with proxy(rig.url) as front:
            assert not score(f"{rig.engine} proxied", front.url)

    def test_every_live_case_from_completions(self, rig):
        with proxy(rig.url, "--source", "completions") as front:
            assert not score(f"{rig.engine} from completions", front.url)

    def test_every_live_case_over_the_bridge(self, rig):
        with proxy(rig.url, "--responses", "bridge") as front:
            check_the_bridge(front.url)

    def test_every_live_case_over_grpc(self, rig):
        port = free_port()
        with proxy(rig.url, "--grpc-port", port), grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            method = channel.unary_unary(f"/{convert.SERVICE}/CreateChatCompletion")
            for case in LIVE:
                names = case.get("request", {}).get("tools", [])
                request = convert.ChatRequest(
                    **asking(live.prompt_of(case)), tools=[{"function": {"name": n}} for n in names]
                )
                message = convert.ChatReply.FromString(method(request.SerializeToString())).choices[0].message
                calls = [{"name": c.function.name, "arguments": c.function.arguments} for c in message.tool_calls]
                assert (message.content, live.comparable(calls)) == expected(case), case["id"]

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_healthy_turn_is_the_same_with_the_tap(self, rig, stream):
        with proxy(rig.url) as front:
            for case in (case for case in LIVE if case["id"] in HEALTHY):
                request = check.request_for(case, stream) | asking(live.prompt_of(case))
                turns = [live.ask(url, request) for url in (rig.url, front.url)]
                bare, tapped = ({**turn, "tool_calls": live.comparable(turn["tool_calls"])} for turn in turns)
                assert bare == tapped

    def test_doctor_finds_all_well(self, rig):
        result = doctor(rig.url)
        assert result.returncode == 0, result.stdout

    @pytest.mark.parametrize("name", histories.REQUESTS)
    def test_prompts_are_rendered_as_vllm_renders_them(self, rig, name):
        if not rig.engine.startswith("vllm"):
            pytest.skip("only vLLM reports its prompt")
        request = {"model": "gpt-oss", **histories.REQUESTS[name], "return_token_ids": True}
        theirs = httpx.post(f"{rig.url}/v1/chat/completions", json=request).json()["prompt_token_ids"]
        ours = render_prompt(ChatRequest().read(request), VLLM_ENGINE, corpus.library(), 4096)
        # The fork of the Harmony library turns the header of a tool's result round. We keep the published order.
        turned = encoding().decode(theirs).replace(*RESULT_HEADERS)
        assert encoding().decode(ours) == turned
        assert ours == theirs or (RESULT_HEADERS[0] in encoding().decode(theirs))
        print("\nPROMPT", json.dumps({name: theirs}))


@rigs(["vllm-0.12.0"], rules=ANY_PROMPT)
class TestVllmWithGapsInItsIds:
    def test_the_proxy_mends_cases_and_breaks_none(self, rig):
        alone = score("vllm-0.12.0 alone", rig.url)
        with proxy(rig.url) as front:
            found = score("vllm-0.12.0 proxied", front.url)
        assert set(found) < set(alone)
        assert len(found) <= 6

    def test_doctor_names_the_cure_and_with_it_every_live_case_passes(self, rig):
        assert "Settings to use: --source completions" in doctor(rig.url).stdout
        with proxy(rig.url, "--source", "completions") as front:
            assert not score("vllm-0.12.0 from completions", front.url)


@rigs(["dynamo-1.6.1"])
class TestDynamo:
    @pytest.mark.parametrize("fields", CHAT_FIELDS, ids=lambda fields: ",".join(fields))
    def test_no_field_that_chat_takes_turns_a_resume_into_a_retry(self, rig, dynamo_proxy, fields):
        """The script would repeat its fault in a retry."""
        request = asking("Case call-token-with-no-recipient;", tools=tools("tide_times"), **fields)
        if httpx.post(f"{rig.url}/v1/chat/completions", json=request).status_code == 400:
            pytest.skip("its chat route refuses that too")
        assert live.ask(dynamo_proxy.url, request)["finish_reason"] == "tool_calls"

    @pytest.fixture(scope="class")
    @classmethod
    def dynamo_proxy(cls, rig):
        with proxy(rig.url) as front:
            yield front


@rigs(["dynamo-0.9.1"], rules=ANY_PROMPT)
class TestDynamoWithNoTap:
    def test_every_live_case_with_no_settings(self, rig):
        assert score("dynamo-0.9.1 alone", rig.url)
        with proxy(rig.url) as front:
            assert not score("dynamo-0.9.1 proxied", front.url)
            assert front.log.count("sends no token ids") == 1
        result = doctor(rig.url)
        assert (result.returncode, "/v1/completions" in result.stdout) == (0, True), result.stdout

    def test_on_the_chat_route_lost_answers_are_resumed_and_the_cure_is_named(self, rig):
        with proxy(rig.url, "--source", "chat") as front:
            found = set(score("dynamo-0.9.1 from chat", front.url))
            assert (
                not {"final-header-removed", "final-missing-message-marker", "missing-start-between-messages"} & found
            )
            assert front.log.count("--source completions") == 1

    def test_every_live_case_from_completions(self, rig):
        with proxy(rig.url, "--source", "completions") as front:
            assert not score("dynamo-0.9.1 from completions", front.url)
