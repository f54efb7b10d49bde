"""Lowerings of the traced graph, one for each backend, and their builders."""
