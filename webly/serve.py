"""Serves a model over HTTP with Ray Serve. After `pip install "ray[serve]"`:

serve run webly.serve:build model=bundle
curl --data-binary @video.mp4 http://127.0.0.1:8000
"""

import asyncio
from typing import Any

from ray import serve
from starlette.requests import Request

import webly


@serve.deployment(ray_actor_options={"num_cpus": 1})  # a replica uses a GPU only if `num_gpus` is set here
class Classifier:
    def __init__(self, model: str) -> None:
        self.predictor = webly.predictor(model)

    async def __call__(self, request: Request) -> dict[str, Any]:
        return await asyncio.to_thread(self.predictor, await request.body(), top=5, moments=True)


def build(arguments: dict[str, str]) -> Any:
    """Return the Serve application for the model directory `arguments["model"]`."""
    return Classifier.bind(arguments["model"])  # type: ignore[attr-defined]
