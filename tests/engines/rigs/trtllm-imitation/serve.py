"""NOT TensorRT-LLM. An imitation of what its source was read to do, over the real Harmony library.

    python serve.py --port 8000 --script rules.json [--old] [--middleware pkg.Class]

It shows how harmony-sse treats these wire shapes. It proves nothing about the engine itself.
--old is the 1.2 era: a new id on every chunk, and a `chat.completion.chunk` to end a completion.
"""

import argparse
import json
import pkgutil
import uuid
from pathlib import Path

import openai_harmony as harmony
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

ENCODING = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
RETURN, CALL, START, MESSAGE = 200002, 200012, 200006, 200008
SHARED = {"model", "max_tokens", "n", "seed", "stop", "stream", "stream_options", "temperature", "top_p", "user",
          "logprobs", "stop_token_ids", "skip_special_tokens", "include_stop_str_in_output", "min_tokens"}  # fmt: skip
CHAT = SHARED | {"messages", "tools", "tool_choice", "reasoning_effort", "max_completion_tokens", "top_logprobs",
                 "response_format", "cache_salt", "chat_template_kwargs"}  # fmt: skip
COMPLETION = SHARED | {"prompt", "detokenize"}


def generate(prompt, body):
    """The ids, the finish reason and the stop reason. <|call|> is a stop word, so it is trimmed."""
    print("SCRIPTED", json.dumps({"event": "prompt", "text": prompt}), flush=True)
    rules = json.loads(ARGS.script.read_text())
    rule = next(r for r in rules if r.get("when", "") in prompt and prompt.endswith(r.get("ends_with", "")))
    ids = [*ENCODING.encode(rule["say"], allowed_special="all"), RETURN]
    end = next(n for n, token in enumerate(ids) if token in (RETURN, CALL))
    limit = body.get("max_tokens") or body.get("max_completion_tokens") or len(ids)
    return (ids[:limit], "length", None) if limit <= end else (ids[:end], "stop", CALL if ids[end] == CALL else None)


def respond(body, kind, ids, whole, choices):
    made = {"id": f"{'chat' * (kind == 'chat')}cmpl-{uuid.uuid4().hex}", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": 9, "total_tokens": 9 + len(ids), "completion_tokens": len(ids)}
    if not body.get("stream"):
        name = "chat.completion" if kind == "chat" else "text_completion"
        return JSONResponse({**made, "object": name, "choices": [{"index": 0, **whole()}], "usage": usage})
    name = "chat.completion.chunk" if kind == "chat" else "text_completion"
    events = [{**made, "object": name, "choices": [{"index": 0, **choice}]} for choice in choices()]
    if (body.get("stream_options") or {}).get("include_usage", kind == "chat"):
        events.append({**made, "object": "chat.completion.chunk" if ARGS.old else name, "choices": [], "usage": usage})
    if ARGS.old:
        events = [{**event, "id": made["id"][:-32] + uuid.uuid4().hex} for event in events]
    lines = [f"data: {json.dumps(event, separators=(',', ':'), ensure_ascii=False)}\n\n" for event in events]
    return StreamingResponse(iter([*lines, "data: [DONE]\n\n"]), media_type="text/event-stream")


def refusal(body, known):
    if extra := set(body) - known:
        error = {"object": "error", "message": f"extra_forbidden: {sorted(extra)}", "type": "BadRequestError"}
        return JSONResponse({**error, "param": None, "code": 400}, 400)
    return None


class Channels(list):
    def admit(self, channel):
        """False from the third run of a channel on, once there has been both reasoning and an answer."""
        if self[-1:] != [channel]:
            self.append(channel)
        return not ({"analysis", "final"} <= set(self) and len(self) > 2)


def callee(channel, recipient):
    if not recipient or recipient == "assistant":
        return None
    is_call = channel == "commentary" or (channel == "analysis" and "functions." in recipient)
    return recipient.split("functions.")[-1] if is_call else None


async def chat(request):
    body = await request.json()
    if refused := refusal(body, CHAT):
        return refused
    tools = {tool["function"]["name"] for tool in body.get("tools") or []}
    turns = "".join(f"<|start|>{m['role']}<|message|>{m.get('content')}<|end|>" for m in body["messages"])
    effort = f"<|start|>system<|message|>Reasoning: {body.get('reasoning_effort', 'low')}<|end|>"
    ids, finish, stop = generate(f"{effort}{turns}<|start|>assistant", body)

    def whole():
        kept = ids
        while START in kept and MESSAGE not in kept[(last := len(kept) - 1 - kept[::-1].index(START)) :]:
            kept = kept[:last]
        try:
            messages = ENCODING.parse_messages_from_completion_tokens(kept, harmony.Role.ASSISTANT)
        except (harmony.HarmonyError, ValueError):
            return {"message": {"role": "assistant", "content": ENCODING.decode(ids)}, "finish_reason": finish}
        said, calls, channels = {"analysis": "", "commentary": "", "final": ""}, [], Channels()
        for message in messages:
            if not channels.admit(message.channel):
                continue
            text, kind = message.content[0].text, message.content_type or ""
            if name := callee(message.channel, message.recipient):
                try:
                    usable = (json.loads(text) or True) if "<|constrain|>json" in kind else "code" in kind
                except ValueError:
                    usable = False
                if usable and name in tools:
                    calls.append({"id": "call_1", "type": "function", "function": {"name": name, "arguments": text}})
            elif (channel := message.channel or "final") in said:
                said[channel] += text
        preamble = said["commentary"].strip() and f"<|channel|>commentary<|message|>{said['commentary'].strip()}<|end|>"
        content = "\n".join(filter(None, [preamble, said["final"].strip()]))
        thought = dict.fromkeys(["reasoning", "reasoning_content"], said["analysis"] or None)
        message = {"role": "assistant", "content": content, **thought, "tool_calls": calls}
        return {"message": message, "finish_reason": "tool_calls" if calls else finish}

    def choices():
        parser, channels = harmony.StreamableParser(ENCODING, harmony.Role.ASSISTANT), Channels()
        in_preamble = called = False
        yield {"delta": {"role": "assistant"}}
        for token in ids:
            before = parser.current_channel, parser.current_recipient
            try:
                parser.process(token)
            except (harmony.HarmonyError, ValueError):
                continue  # logged, and no more
            channel, text = parser.current_channel, parser.last_content_delta
            if in_preamble and before != (channel, parser.current_recipient):
                in_preamble = False
                yield {"delta": {"content": "<|end|>"}}
            if not text:
                continue
            if not channels.admit(channel):
                yield {"delta": {}, "finish_reason": "stop"}
                return
            if name := callee(channel, parser.current_recipient):
                if name in tools:
                    call = {"type": "function", "index": 0, "function": {"arguments": text}}
                    if not called:
                        call["id"], call["function"]["name"], called = "call_1", name, True
                    yield {"delta": {"tool_calls": [call]}}
            elif channel == "analysis":
                yield {"delta": {"reasoning_content": text, "reasoning": text}}
            elif channel == "commentary":
                yield {"delta": {"content": text if in_preamble else f"<|channel|>commentary<|message|>{text}"}}
                in_preamble = True
            elif channel == "final":
                yield {"delta": {"content": text}}
        reason = "tool_calls" if called and finish == "stop" and not ARGS.old else finish
        yield {"delta": {}, "finish_reason": reason, **({"stop_reason": stop} if stop else {})}

    return respond(body, "chat", ids, whole, choices)


async def completions(request):
    body = await request.json()
    if refused := refusal(body, COMPLETION):
        return refused
    ids, finish, stop = generate(ENCODING.decode(body["prompt"]), body)
    shown = [token for token in ids if token < 199998 or not body.get("skip_special_tokens", True)]
    rest = {"token_ids": None, "logprobs": None, "avg_decoded_tokens_per_iter": 1.0}
    ending = {**rest, "finish_reason": finish, "stop_reason": stop}

    def choices():
        sent = 0
        for n in range(1, len(shown) + 1):
            if not (text := ENCODING.decode(shown[:n])).endswith("\ufffd"):
                yield {"text": text[sent:], **rest, "finish_reason": None, "stop_reason": None}
                sent = len(text)
        yield {"text": "", **ending}

    return respond(body, "text", ids, lambda: {"text": ENCODING.decode(shown), **ending}, choices)


async def models(_):
    return JSONResponse({"object": "list", "data": [{"id": "gpt-oss", "object": "model", "owned_by": "tensorrt_llm"}]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--script", type=Path, required=True)
    parser.add_argument("--old", action="store_true")
    parser.add_argument("--middleware")
    ARGS = parser.parse_args()
    posts = {"/v1/chat/completions": chat, "/v1/completions": completions}
    app = Starlette(routes=[Route("/v1/models", models), *(Route(p, f, methods=["POST"]) for p, f in posts.items())])
    if ARGS.middleware:
        app.add_middleware(pkgutil.resolve_name(ARGS.middleware))
    uvicorn.run(app, host="127.0.0.1", port=ARGS.port, log_level="warning")
