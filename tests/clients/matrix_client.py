"""`python matrix_client.py ADDRESS`: Matrix's own generated client. Requests come on standard input, as JSON."""

import json
import sys
import sysconfig
import types

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict

# The stubs need none of what the package's own __init__ files import.
for package in ("matrix", "matrix.app_server", "matrix.app_server.llm"):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [f"{sysconfig.get_path('purelib')}/{package.replace('.', '/')}"]

from matrix.app_server.llm import openai_pb2, openai_pb2_grpc  # noqa: E402

stub = openai_pb2_grpc.OpenaiServiceStub(grpc.insecure_channel(sys.argv[1]))
replies = [
    stub.CreateChatCompletion(ParseDict(asked, openai_pb2.ChatCompletionRequest())) for asked in json.load(sys.stdin)
]
print(json.dumps([MessageToDict(reply.choices[0].message, preserving_proto_field_name=True) for reply in replies]))
