"""Mistral-native checkpoints, converted to Hugging Face format."""
