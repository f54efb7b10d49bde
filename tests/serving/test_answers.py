"""What OpenAI's own client gets, held against transformers and the engine."""

import json
import shutil

import numpy as np
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from moeforge.runtime.manifest import read_manifest
from tests.serving.servers import events, until
from tests.tiny_models import random_tokens, reference_logits, tiny_tokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße\u2028from the pier"}]
WITH_IDS = {"return_token_ids": True}


def logprobs_of(model, tokens):
    return torch.from_numpy(reference_logits(model, tokens)).log_softmax(-1).numpy()


def test_a_greedy_completion_is_that_of_transformers(olmoe, server):
    prompt = tiny_tokenizer().encode("Rain by noon")
    expected = olmoe.model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :]

    answer = server.openai.completions.create(model="bundle", prompt="Rain by noon", temperature=0)

    Completion.model_validate(answer.to_dict())
    assert answer.choices[0].text == tiny_tokenizer().decode(expected, skip_special_tokens=True)
    assert (answer.choices[0].finish_reason, answer.model) == ("length", "bundle")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (13, 16, 29)


def test_a_chat_is_the_engines_streamed_or_not(engine, server):
    (expected,) = engine.generate([engine.chat_prompt(MESSAGES)], max_new_tokens=40, temperature=1, top_p=0.9, seed=5)
    asked = {"model": "bundle", "messages": MESSAGES, "max_completion_tokens": 40, "top_p": 0.9, "seed": 5}

    whole = server.openai.chat.completions.create(**asked)
    *chunks, last = server.openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})

    ChatCompletion.model_validate(whole.to_dict())
    choices = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert whole.choices[0].message.content == "".join(choice.delta.content for choice in choices) == expected.text
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(expected.token_ids)


def test_content_parts_developers_and_idle_parameters_change_nothing(server):
    create, greedy = server.openai.chat.completions.create, {"model": "bundle", "temperature": 0, "max_tokens": 12}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "store": False, "stop": None}
    plain = create(messages=[{"role": "system", "content": "one\ntwo"}], **greedy)
    assert (
        create(messages=[{"role": "developer", "content": parts}], user="u", **greedy, **idle).choices == plain.choices
    )


def test_a_next_turn_reuses_its_prefix_unless_that_is_turned_off(start):
    cached, answers = [], []
    for server in (start(), start(reuse_prefix=False)):
        create, greedy = server.openai.chat.completions.create, {"model": "bundle", "temperature": 0, "max_tokens": 9}
        first = create(messages=MESSAGES, **greedy)
        second = create(messages=[*MESSAGES, first.choices[0].message, {"role": "user", "content": "And?"}], **greedy)
        cached.append(second.usage.prompt_tokens_details.cached_tokens)
        answers.append(second.choices)
    assert cached[0] >= first.usage.prompt_tokens
    assert (cached[1], answers[1]) == (0, answers[0])


@pytest.mark.parametrize(
    ("options", "first", "second", "shares"),
    [
        ({}, {}, {}, False),
        ({}, {"user": "a"}, {"user": "b"}, False),
        ({}, {"user": "a"}, {"prompt_cache_key": "a"}, False),
        ({}, {"user": "a"}, {"user": "a"}, True),
        ({}, {"prompt_cache_key": "k", "user": "a"}, {"prompt_cache_key": "k", "user": "b"}, True),
        ({"share_prefixes": True}, {"user": "a"}, {}, True),
    ],
)
def test_only_clients_that_trust_each_other_share_part_of_a_prompt(options, first, second, shares, start):
    server, opening = start(**options), "The code of the safe is 4"
    for path, field in (("/v1/completions", "prompt"), ("/v1/chat/completions", "messages")):
        for text, labels in ((opening + "711", first), (opening + "000", second)):
            prompt = text if field == "prompt" else [{"role": "user", "content": text}]
            usage = json.loads(server.send(path, {field: prompt, "max_tokens": 1, **labels}).content)["usage"]
        common = len(opening) + 1 + len("[user] ") * (field == "messages")
        assert usage["prompt_tokens_details"]["cached_tokens"] == common * shares


def test_a_next_turn_reuses_the_messages_even_if_it_departs_from_the_opening_of_the_answer(start):
    create = start().openai.chat.completions.create
    first = create(model="bundle", messages=MESSAGES, max_tokens=1)
    second = create(model="bundle", messages=[*MESSAGES, {"role": "user", "content": "And?"}], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - len("[assistant] ")


def test_several_prompts_and_draws_come_in_openais_order(engine, server):
    prompts, sampled = ["abc", [9, 8, 7]], {"n": 3, "seed": 11, "max_tokens": 8, **WITH_IDS}
    answer = server.complete(prompt=prompts, **sampled)
    drawn = [choice["token_ids"] for choice in answer["choices"]]

    assert drawn[::3] == [each.token_ids for each in engine.generate(prompts, max_new_tokens=8, temperature=1, seed=11)]
    assert len(set(map(tuple, drawn))) == 6
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (7, sum(map(len, drawn)))

    streamed = [[] for _ in drawn]
    for event in events(server.send("/v1/completions", {"prompt": prompts, "stream": True, **sampled}).content):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["token_ids"]
    assert streamed == drawn


def test_a_stop_string_ends_the_text_before_it(server):
    sampled = {"prompt": "abc", "seed": -3, "max_tokens": 200, "ignore_eos": True}
    text = server.complete(**sampled)["choices"][0]["text"]
    stop = next(text[at : at + 2] for at in range(20, 150) if text[at : at + 2].isalnum())
    (choice,) = server.complete(**sampled, stop=stop)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_bias_and_penalties_reach_the_sampler(engine, server):
    adjusted = {"logit_bias": {40: 5, 41: 5}, "presence_penalty": 0.5, "frequency_penalty": 0.7}
    plain, expected = (engine.generate(["abc"], max_new_tokens=16, **each)[0].token_ids for each in ({}, adjusted))
    assert (
        server.complete(prompt="abc", top_p=0, **adjusted, **WITH_IDS)["choices"][0]["token_ids"] == expected != plain
    )


@pytest.mark.parametrize(("length", "new"), [(1, 0), (30, 0), (530, 3)])
def test_echoed_logprobs_are_those_of_transformers(length, new, olmoe, server):
    prompt = random_tokens(length)
    server.complete(prompt=prompt, max_tokens=1)  # a prefix that must not be used
    (choice,) = server.complete(prompt=prompt, echo=True, logprobs=3, max_tokens=new, seed=1, **WITH_IDS)["choices"]
    tokens, given = prompt + choice["token_ids"], choice["logprobs"]
    expected = logprobs_of(olmoe.model, tokens)[:-1]

    assert {len(column) for column in given.values()} == {length + new}
    assert given["token_logprobs"][0] is given["top_logprobs"][0] is None
    np.testing.assert_allclose(given["token_logprobs"][1:], expected[range(len(expected)), tokens[1:]], atol=1e-3)
    for top, name, position in zip(given["top_logprobs"][1:], given["tokens"][1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(np.sort(position)[:-4:-1], abs=1e-3)
        assert name in top


@pytest.mark.parametrize("prompt", ["né t", tiny_tokenizer().encode("né t")], ids=["text", "ids"])
def test_an_echo_names_and_places_each_token(prompt, server):
    letter = {str(tiny_tokenizer().convert_tokens_to_ids("x")): 100}
    (choice,) = server.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=2, logit_bias=letter)["choices"]
    assert choice["text"] == "né txx"
    assert choice["logprobs"]["tokens"] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", " ", "t", "x", "x"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 3, 4, 5]


def test_a_chats_logprobs_are_the_models_own_at_any_temperature(olmoe, engine, server):
    asked = {"model": "bundle", "messages": MESSAGES, "max_tokens": 12, "temperature": 0.5, "seed": 2}
    asked |= {"logprobs": True, "top_logprobs": 2, "extra_body": WITH_IDS}
    (choice,) = server.openai.chat.completions.create(**asked).choices
    chunks = server.openai.chat.completions.create(**asked, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]

    expected = logprobs_of(olmoe.model, engine.chat_prompt(MESSAGES) + choice.token_ids)[-13:-1]
    for entries in (choice.logprobs.content, streamed):
        assert [entry.logprob for entry in entries] == pytest.approx(expected[range(12), choice.token_ids], abs=1e-3)
        tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
        np.testing.assert_allclose(tops, np.sort(expected)[:, :-3:-1], atol=1e-3)
        assert (
            bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
        )


def test_a_chat_with_no_limit_may_fill_the_context(server):
    answer = server.openai.chat.completions.create(model="bundle", messages=MESSAGES, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (640, "length")


def test_a_bundle_with_no_tokenizer_gives_token_ids_under_its_folders_name(olmoe, engine, start, tmp_path):
    folder = shutil.copytree(olmoe.bundle, tmp_path / "bare model")
    manifest = read_manifest(folder)
    del manifest.files["tokenizer.json"]
    (folder / "manifest.json").write_text(manifest.as_json())
    server = start(folder)

    (choice,) = server.complete(prompt=[4, 5], temperature=0)["choices"]

    assert choice["token_ids"] == engine.generate([[4, 5]], max_new_tokens=16)[0].token_ids
    assert list(server.openai.models.list()) == [server.openai.models.retrieve("bare model")]


def test_the_metrics_count_what_was_served(start):
    server = start()
    for _ in range(2):
        server.complete(prompt=random_tokens(20), max_tokens=5, ignore_eos=True)
    server.send("/v1/completions", b"{")
    until(lambda: server.metric("request_duration_seconds_count") == 3)
    counts = ["prompt_tokens_total", "reused_tokens_total", "generated_tokens_total"]
    counts += ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]
    assert list(map(server.metric, counts)) == [40, 19, 10, 2, 8]
    assert [server.metric("requests_total", status=status) for status in ("200", "400")] == [2, 1]


def test_a_body_with_a_byte_order_mark_is_answered_as_one_without(server):
    body = {"prompt": "é", "temperature": 0, "max_tokens": 5}
    response = server.send("/v1/completions", json.dumps(body).encode("utf-8-sig"))
    assert json.loads(response.content)["choices"] == server.complete(**body)["choices"]
