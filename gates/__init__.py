"""Accuracy gates: a bundle against transformers' own model in float32."""
