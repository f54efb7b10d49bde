"""Runs bundles. Nothing here imports torch."""

import os

from moeforge.runtime.engine import Engine
from moeforge.runtime.errors import BundleError, RequestError
from moeforge.runtime.generation import Completion

# ONNX Runtime uploads usage events unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["BundleError", "Completion", "Engine", "RequestError"]
