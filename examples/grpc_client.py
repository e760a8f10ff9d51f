"""Matrix's call, made with the proxy's own message classes. Run it: python examples/grpc_client.py 127.0.0.1:9000"""

import sys

import grpc

from harmony_sse.grpc.convert import SERVICE, ChatReply, ChatRequest

with grpc.insecure_channel(sys.argv[1]) as channel:
    create = channel.unary_unary(
        f"/{SERVICE}/CreateChatCompletion", ChatRequest.SerializeToString, ChatReply.FromString
    )
    request = ChatRequest(model="gpt-oss", messages=[{"role": "user", "content": "When is high tide in Brest?"}])
    message = create(request, timeout=60).choices[0].message
print("reasoning:", message.reasoning_content)
print("answer:", message.content)
