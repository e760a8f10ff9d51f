"""What users may rely on, and which way the imports point."""

import ast
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from prometheus_client import REGISTRY

import harmony_sse
from harmony_sse.cli.commands import commands
from harmony_sse.proxy.options import ProxyOptions
from harmony_sse.settings import COMMAND_OPTIONS

PACKAGE = Path(harmony_sse.__file__).parent
SETTINGS = """models mode engine source responses tap resume retries retry_budget on_empty tool_calls reasoning_field
keepalive metrics max_body_bytes max_event_bytes max_arguments_bytes max_held_chars max_resume_bytes max_calls
max_choices messages memory memory_seconds max_memory_bytes max_entry_bytes on_bad_call loop_chars
max_reasoning_tokens answer_reserve paths stall_timeout max_total_body_bytes record max_recorded_files
max_recorded_bytes"""
PROXY = "upstream host port workers grpc_port connect_timeout read_timeout drain_timeout upstream_key ca_file"
PROXY += " client_key log_level log_format"
REPAIRS = """leaked_harmony answer_in_reasoning trailing_terminator stripped_markers reasoning_tags content_list
malformed_header missing_marker stray_marker unlabelled_text run_on call_without_tools tool_name tool_arguments
tool_call_shape cut_call finish_reason response_shape unfinished_stream history tapped salvaged resumed retried
not_a_call lost_recipient reasoning_effort hosted_tool verbosity tool_image bad_call restored_reasoning
stop_string forced_call loop reasoning_cap
string_escapes missed_schema fenced_json bad_answer attachment"""
EXPORTS = """Answer AsyncHarmonyTransport End HarmonyMiddleware HarmonyParser HarmonyTransport Reasoning Repair Report
Settings ToolCall"""
# Each imports only from itself and from those before it, so no folders make a circle.
LAYERS = """engines repairs settings base harmony harmony/grammar harmony/read parser request stream stream/filters
apis/api apis/attachments apis/openai_fields apis/translating apis/chat apis/responses apis/messages apis/ollama apis
background telemetry memory upstream asgi middleware transport grpc proxy cli/pasted cli __init__ __main__"""
DOES_IO = {"anyio", "asyncio", "trio", "starlette", "socket", "subprocess", "threading", "aiohttp", "http", "pathlib"}


def test_exports_settings_and_repairs():
    assert harmony_sse.__all__ == EXPORTS.split()
    assert {option.name for option in fields(harmony_sse.Settings)} == {*SETTINGS.split(), "on_repair", "on_report"}
    assert [repair.value for repair in harmony_sse.Repair] == REPAIRS.split()
    assert set(COMMAND_OPTIONS) == {*(option.name for option in fields(ProxyOptions)), "api_key"}


def test_commands_and_flags():
    flags = {name: {opt for p in command.params for opt in p.opts} for name, command in commands.commands.items()}
    assert flags == {
        "serve": {"--" + name.replace("_", "-") for name in f"{SETTINGS} {PROXY}".split()},
        "demo": {"--serve", "--port"},
        "replay": {"file", "--tools", "--no-tools", "--json", "--case"},
        "doctor": {"url", "--model", "--api-key", "--ca-file", "--timeout"},
    }


def test_metric_names():
    harmony_sse.HarmonyMiddleware(None)
    names = {metric.name.removeprefix("harmony_sse_") for metric in REGISTRY.collect() if "harmony" in metric.name}
    counters = {"responses", "repairs", "recoveries", "extra_tokens", "turns", "unprotected"}
    assert names == counters | {"open_streams", "protection", "added_seconds", "recovery_seconds"}


def layer_of(parts):
    layers = LAYERS.split()
    return layers.index(next(name for name in ("/".join(parts[:2]), parts[0]) if name in layers))


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: str(file.relative_to(PACKAGE)))
def test_imports_point_one_way_and_the_core_does_no_io(file):
    parts = file.relative_to(PACKAGE).with_suffix("").parts
    own, outside = layer_of(parts), set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*parts[: -node.level], *(node.module.split(".") if node.module else ())]
            assert max(layer_of([*module, alias.name]) for alias in node.names) <= own
        elif isinstance(node, ast.ImportFrom):
            outside.add(node.module.split(".")[0])
        elif isinstance(node, ast.Import):
            outside |= {alias.name.split(".")[0] for alias in node.names}
    assert own >= layer_of(["background"]) or not outside & DOES_IO


def test_importing_the_package_loads_no_extra():
    code = "import sys, harmony_sse; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    extras = "openai_harmony sse_starlette uvicorn aiohttp prometheus_client grpc redis httpx httpx2"
    assert not set(extras.split()) & set(loaded)
