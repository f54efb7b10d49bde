import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.runtime import RequestError
from moeforge.runtime.chat_template import ChatTemplate
from moeforge.serving.bodies import ChatBody, CompletionBody

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHATS: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
}


def refusal(response):
    error = json.loads(response.content)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (COMPLETIONS, {"suffix": "end"}, 'not implement "suffix"'),
        (COMPLETIONS, {"best_of": 2}, 'not implement "best_of"'),
        (COMPLETIONS, {"temprature": 0}, 'not implement "temprature"'),
        (COMPLETIONS, {"stream_options": {"other": 1}}, 'not implement "other"'),
        (COMPLETIONS, {"prompt": None}, "prompt: Field required"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt: Input should be a string, a list of token ids"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [300]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": "a" * 700}, "context holds 640"),
        (COMPLETIONS, {"max_tokens": 639}, "2 tokens and the completion up to 639"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens: Input should be a valid integer"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"stop": ""}, "stop string"),
        (COMPLETIONS, {"logit_bias": {"300": 1}}, "outside the vocabulary"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "130 choices"),
        (COMPLETIONS, {"n": 128, "logprobs": 20, "max_tokens": 600}, "log-probabilities"),
        (CHATS, {"tools": [{"type": "function"}]}, 'not implement "tools"'),
        (CHATS, {"response_format": {"type": "json_object"}}, 'not implement "response_format"'),
        (CHATS, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        (CHATS, {"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        (CHATS, {"messages": [{"role": "user", "content": "a" * 200_000}]}, "over 163840 characters"),
        (CHATS, {"messages": []}, "messages"),
        (CHATS, {"top_logprobs": 2}, '"logprobs": true'),
        (CHATS, {"max_completion_tokens": 3}, "differ"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_parameter_gets_a_400_that_names_it(path, change, words, server):
    status, message = refusal(server.send(path, VALID[path] | change))
    assert status == 400
    assert words in message


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, rb'{"prompt": "\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_no_json_object_gets_a_400(body, server):
    status, message = refusal(server.send(COMPLETIONS, body))
    assert status == 400
    assert "JSON" in message


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-1, 3) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["1", "role", "content"]), inner),
    max_leaves=4,
)
NAMES = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, *ChatBody.IDLE} - {"model"})


@settings(max_examples=300)
@given(path=st.sampled_from(list(VALID)), name=st.sampled_from(NAMES), value=ANY_JSON)
def test_no_value_of_any_parameter_makes_the_server_fail(server, path, name, value):
    assert server.send(path, VALID[path] | {name: value}).status in (200, 400)


def test_openais_client_sees_the_codes_that_it_knows(server):
    with pytest.raises(openai.NotFoundError, match='one model, "bundle"') as missing:
        server.openai.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as long:
        server.openai.completions.create(model="bundle", prompt="a" * 700, stream=True)
    assert (missing.value.code, long.value.code) == ("model_not_found", "context_length_exceeded")
    assert [refusal(server.send(path))[0] for path in ("/v1/embeddings", COMPLETIONS)] == [404, 405]


def test_a_body_over_the_limit_gets_a_413_whether_or_not_its_length_is_declared(start):
    server, body = start(max_body_bytes=100), json.dumps(VALID[COMPLETIONS]).encode()
    assert server.send(COMPLETIONS, body.ljust(100)).status == 200
    assert refusal(server.send(COMPLETIONS, b"", {"Content-Length": str(10**12)}))[0] == 413
    assert refusal(server.send(COMPLETIONS, b" " * 20_000_000))[0] == 413
    assert refusal(server.send(COMPLETIONS, iter([body, b" " * 100])))[0] == 413


def test_a_key_guards_everything_but_health(start):
    server = start(api_key="sesame")
    for path, body in [*VALID.items(), ("/v1/models", None), ("/v1/models/bundle", None), ("/metrics", None)]:
        assert server.send(path, body, {"Host": "models.example"}).status == 200
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            assert refusal(server.send(path, body, {"Authorization": wrong}))[0] == 401
    assert server.send("/health", headers={"Authorization": ""}).status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_a_web_page_cannot_use_a_server_that_has_no_key(headers, status, server):
    assert server.send(COMPLETIONS, VALID[COMPLETIONS], headers).status == status
    assert server.send("/v1/models", None, headers).status == status


def test_an_allowed_origin_may_call_and_read(start):
    page = {"Origin": "http://localhost:3000"}
    server = start(allowed_origins=[page["Origin"]])
    asking = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response in (server.send(CHATS, None, asking, "OPTIONS"), server.send(CHATS, VALID[CHATS], page)):
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, page["Origin"])


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{{ range(10**9) }}"])
def test_a_template_that_leaves_its_sandbox_is_a_bad_request(source):
    with pytest.raises(RequestError, match="refused"):
        ChatTemplate(source, {}).render(VALID[CHATS]["messages"])
