"""OpenAI's client against a trained model."""

import os
import subprocess

import pytest

from moeforge.pipeline import build
from tests.serving.servers import in_a_process

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """MOEFORGE_TEST_GRANITE may name a bundle of it that is built already."""
    bundle = os.environ.get("MOEFORGE_TEST_GRANITE") or build(
        "granite", output=tmp_path_factory.mktemp("granite") / "bundle", target="cpu"
    )
    with in_a_process(bundle, stderr=subprocess.DEVNULL) as server:
        (model,) = server.openai.models.list()
        yield server.openai, {"model": model.id, "temperature": 0}


def test_a_completion_streamed_or_not(granite):
    client, greedy = granite
    asked = greedy | {"prompt": "Monday, Tuesday, Wednesday,", "max_tokens": 8, "logprobs": 2}
    (choice,) = client.completions.create(**asked).choices
    assert choice.text.startswith(" Thursday")
    assert "".join(choice.logprobs.tokens) == choice.text
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)) == choice.text


def test_a_chat_and_its_streamed_next_turn(granite):
    client, greedy = granite
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    first = client.chat.completions.create(messages=messages, max_completion_tokens=60, **greedy)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"

    messages += [first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=messages, max_completion_tokens=60, **greedy, **streamed)
    assert "Rome" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert last.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
