"""Two Ray Serve replicas, each with the middleware on its ingress. Run it: serve run examples.ray_serve:deployment"""

from fastapi import FastAPI
from ray import serve

from harmony_sse import HarmonyMiddleware


def build_app():
    """Built inside each replica, as an app with middleware does not survive pickling."""
    from examples.server import chat  # your engine's route goes here

    app = FastAPI()
    app.add_route("/v1/chat/completions", chat, methods=["POST"])
    app.add_middleware(HarmonyMiddleware)
    return app


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0})
@serve.ingress(build_app)
class Chat:
    pass


deployment = Chat.bind()
