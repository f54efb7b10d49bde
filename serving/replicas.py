"""The server as a Ray Serve application. Needs the `ray` extra; ray.yaml is a sample config."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from moeforge.runtime import Engine
from moeforge.serving.app import create_app
from moeforge.serving.errors import ServeError
from moeforge.serving.options import KEY_VARIABLE, Options

# Ray's own default is 5, which would leave most rows idle. This is past any queue of ours, so a full one answers 429.
MAX_ONGOING_REQUESTS = 1024


class Replica:
    def __init__(self, bundle: str, max_batch: int | None = None, **options: Any) -> None:
        # From the environment, since Ray stores and shows a config.
        if not (key := os.environ.get(KEY_VARIABLE)):
            raise ServeError(f"A replica cannot tell who can reach Ray's proxy. Set {KEY_VARIABLE} on every node.")
        cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
        engine = Engine.load(bundle, threads=max(1, cores), max_batch=max_batch)
        self._app = create_app(engine, Options(api_key=key, **options))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        self._app.state.service.worker.expect_healthy()


def application(arguments: Mapping[str, Any]) -> Any:
    """`arguments` are the config's `args`: `bundle`, and optionally `max_batch` and the server's options."""
    known = {"bundle", "max_batch", *(field.name for field in fields(Options))} - {"api_key"}
    if "bundle" not in arguments or arguments.keys() - known:
        raise ServeError(f"args must have bundle, and may have {', '.join(sorted(known - {'bundle'}))}.")
    deployment = serve.deployment(serve.ingress()(Replica), name="moeforge", max_ongoing_requests=MAX_ONGOING_REQUESTS)
    return deployment.bind(**arguments)
