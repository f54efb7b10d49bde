import os
import socket

import pytest

from tests.serving.servers import ENDLESS, PATIENCE, events, in_a_process


def test_sigterm_finishes_the_open_requests_and_the_log_holds_no_prompt_or_key(olmoe):
    environment = os.environ | {"MOEFORGE_API_KEY": "sesame", "PYTHONPROFILEIMPORTTIME": "1"}
    with (
        (olmoe.bundle.parent / "serve.log").open("w+") as log,
        in_a_process(olmoe.bundle, "--threads", "1", key="sesame", env=environment, stderr=log) as server,
    ):
        assert server.send("/v1/models", headers={"Authorization": ""}).status == 401
        server.send("/v1/completions?prompt=marzipan", {"prompt": "marzipan", "marzipan": 1})
        body = ENDLESS | {"prompt": "marzipan", "n": 8, "stream": True, "stream_options": {"include_usage": True}}
        response = server.open("/v1/completions", body).getresponse()

        server.process.terminate()

        assert events(response.read())[-1]["usage"]["completion_tokens"] == 8 * 600
        assert server.process.wait(PATIENCE) == 0
        log.seek(0)
        logged = log.read()
    assert "text_completion 200" in logged
    assert not any(word in logged for word in ("marzipan", "sesame", " torch\n", " transformers\n"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs an API key. Set MOEFORGE_API_KEY"),
        (["--api-key", ""], "API key must be"),
        (["--max-queue", "-1"], "--max-queue must be 0 or more"),
        (["--allow-origin", "*"], "is not an origin"),
        (["--port", "{taken}"], "Give another --host or --port"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unsafe_or_impossible_setting_gets_one_message_and_exit_2(flags, words, olmoe, moeforge, monkeypatch):
    monkeypatch.delenv("MOEFORGE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = moeforge("serve", olmoe.bundle, *(flag.format(taken=taken.getsockname()[1]) for flag in flags))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert words in line
