"""Serves a bundle over HTTP, and adapts it to Ray Serve and lm-evaluation-harness."""
