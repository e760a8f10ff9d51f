"""Runs examples/ray_serve.py, and prints what came through Ray's HTTP proxy. For a loopback-only namespace."""

import json
import time
import urllib.request

import ray
from ray import serve

from examples.ray_serve import deployment

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
serve.run(deployment)
request = {"model": "gpt-oss", "stream": True, "messages": [{"role": "user", "content": "Go."}]}
streams = []
for _ in range(6):
    with urllib.request.urlopen("http://127.0.0.1:8000/v1/chat/completions", json.dumps(request).encode(), 30) as reply:
        streams.append([(time.monotonic(), line.decode()) for line in reply])
replicas = serve.status().applications["default"].deployments["Chat"].replica_states
print("RESULT", json.dumps({"replicas": replicas["RUNNING"], "streams": streams}))
serve.shutdown()
ray.shutdown()
