"""Mixed requests from more clients than a server has room for."""

import contextlib
import json
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moeforge.pipeline import build
from moeforge.runtime import Engine
from tests.serving.servers import ENDLESS, events, in_a_process
from tests.tiny_models import random_tokens

CLIENTS, QUEUE, NEW_TOKENS = 12, 6, 12
OPENING = random_tokens(40)
PROMPTS = [OPENING[: seed * 3] + random_tokens(1 + seed**3 % 190, seed) for seed in range(1, 25)]
CHATS = [[{"role": "user", "content": "Tell me about tides. " * count}] for count in range(1, 5)]
MALFORMED = [b"{", b"[]", b'{"prompt": [1, "a"]}', b'{"prompt": "a", "beams": 2}', b" " * 30000]


def one_request(server, expected, seed):
    """Returns how it ended."""
    draw = random.Random(seed)
    kind = draw.choices(["greedy", "sampled", "malformed", "left"], [12, 2, 3, 3])[0]
    stream = draw.random() < 0.5
    if kind == "malformed":
        assert server.send("/v1/completions", draw.choice(MALFORMED)).status in (400, 413)
        return kind
    if kind == "left":
        with contextlib.closing(server.open("/v1/completions", ENDLESS | {"stream": stream})) as connection:
            if stream:
                connection.getresponse().read(draw.randrange(1000))
        return kind

    which = draw.randrange(len(expected))
    path, body = (
        "/v1/completions",
        {"prompt": PROMPTS[which % len(PROMPTS)], "echo": draw.random() < 0.2, "logprobs": 1},
    )
    if which >= len(PROMPTS):
        path, body = "/v1/chat/completions", {"messages": CHATS[which - len(PROMPTS)]}
    body |= {"temperature": 0} if kind == "greedy" else {"n": 2, "top_p": 0.9}
    body |= {"max_tokens": NEW_TOKENS, "stream": stream, "return_token_ids": True}
    while (response := server.send(path, body)).status == 429:
        time.sleep(0.02)
    assert response.status == 200
    answers = events(response.content) if stream else [json.loads(response.content)]
    choices = [choice for answer in answers for choice in answer["choices"]]
    assert sum(choice["finish_reason"] is not None for choice in choices) == body.get("n", 1)
    if kind == "greedy":
        assert [token for choice in choices for token in choice["token_ids"]] == expected[which]
    return kind


@pytest.mark.parametrize("precision", ["int8", pytest.param("fp32", marks=pytest.mark.thorough)])
def test_after_2000_mixed_requests_all_have_ended_rightly_and_nothing_is_left(precision, olmoe, tmp_path):
    bundle = build(olmoe.source, output=tmp_path / "bundle", target="cpu", precision=precision, max_batch=4)
    engine = Engine.load(bundle, threads=1)
    alone = {"max_new_tokens": NEW_TOKENS, "reuse_prefix": False}
    expected = [
        engine.generate([each], **alone)[0].token_ids for each in PROMPTS + list(map(engine.chat_prompt, CHATS))
    ]
    flags = ["--threads", "1", "--max-queue", str(QUEUE), "--max-body-bytes", "20000"]
    endings, megabytes = Counter(), []
    with in_a_process(bundle, *flags, stderr=subprocess.DEVNULL) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, 2000, 500):
            endings.update(pool.map(lambda seed: one_request(server, expected, seed), range(first, first + 500)))
            server.wait_until_idle()
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
        assert server.metric("requests_total", status="500") == 0
        endings["turned away first"] = server.metric("requests_total", status="429")
        assert server.metric("reused_tokens_total") > 0
    print(dict(endings), megabytes)

    assert len(+endings) == 5
    assert megabytes[-1] - megabytes[0] < 10
