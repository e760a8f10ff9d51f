"""Message classes from `service.binpb`, which `make stubs` compiles from `service.proto`.

They live in a pool of their own. Generated modules would go into protobuf's global pool, where they
clash with Matrix's, and would tie the package to the protobuf version that generated them.
"""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "matrix.app_server.llm"
SERVICE = f"{PACKAGE}.OpenaiService"


def _load_pool() -> descriptor_pool.DescriptorPool:
    compiled = files(__package__).joinpath("service.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


_pool = _load_pool()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{PACKAGE}.{name}"))


ChatRequest = _message("ChatRequest")
ChatReply = _message("ChatReply")
TextRequest = _message("TextRequest")
TextReply = _message("TextReply")
