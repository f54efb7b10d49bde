"""What happens to a server's other requests when one client or one step misbehaves."""

import contextlib
import http.client
import json
import socket

import numpy as np
import pytest

from moeforge.serving import admission
from tests.serving.servers import ENDLESS, PATIENCE, events, until


def test_a_full_queue_gets_a_429_and_those_in_it_are_answered(start):
    server = start(max_queue=2)
    server.valve.open.clear()
    waiting = [server.open("/v1/completions", {"prompt": "a", "n": n}) for n in (4, 1, 1)]
    until(lambda: server.metric("open_sequences") == 6)

    refused = server.send("/v1/completions", {"prompt": "a"})

    assert (refused.status, refused.getheader("retry-after"), server.send("/health").status) == (429, "1", 200)
    server.valve.open.set()
    assert [len(json.load(connection.getresponse())["choices"]) for connection in waiting] == [4, 1, 1]
    server.wait_until_idle()
    assert len(server.complete(prompt="a", n=9)["choices"]) == 9  # more than the queue, on an idle server


def test_a_client_that_leaves_frees_its_row_streamed_or_not(start):
    server = start()
    for left, stream in enumerate((True, False), start=1):
        server.valve.open.clear()
        with contextlib.closing(server.open("/v1/completions", ENDLESS | {"stream": stream})):
            until(lambda: server.metric("rows_in_use") == 1)
        until(lambda: server.metric("requests_total", status="499") == left)  # noqa: B023
        server.valve.open.set()
        server.wait_until_idle()
    assert server.metric("generated_tokens_total") <= 2


def test_a_streams_first_token_goes_out_while_the_next_is_being_computed(start, monkeypatch):
    server = start(stream_interval=3600)
    run = server.valve.backend.run
    monkeypatch.setattr(server.valve.backend, "run", lambda step: server.valve.open.clear() or run(step))
    response = server.open("/v1/completions", {"prompt": "a", "stream": True, "ignore_eos": True}).getresponse()

    first = response.readline()

    assert server.metric("generated_tokens_total") == 1
    monkeypatch.undo()
    server.valve.open.set()
    assert sum(chunk["choices"][0]["finish_reason"] is None for chunk in events(first + response.read())) >= 15


def test_a_client_that_stops_sending_or_reading_is_dropped(start):
    server = start(client_timeout=0.5)
    assert server.send("/v1/completions", b"{", {"Content-Length": "50"}).status == 408

    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    megabytes = {"prompt": "a" * 600, "echo": True, "logprobs": 20, "n": 4, "max_tokens": 1}
    for dropped, stream in enumerate((True, False), start=1):
        with contextlib.closing(server.open("/v1/completions", megabytes | {"stream": stream})):
            until(lambda: server.metric("requests_total", status="499") == dropped)  # noqa: B023
            server.wait_until_idle()


def stalled(server, **body):
    """Asks for over 100 KB, and reads none of it."""
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(("127.0.0.1", server.port))
    asked = {"prompt": "a" * 300, "echo": True, "logprobs": 20, "max_tokens": 1}
    connection.request("POST", "/v1/completions", json.dumps(asked | body))
    return contextlib.closing(connection)


# The short answer fits in the HTTP server's own buffer, so its request is over before the stall begins.
@pytest.mark.parametrize("body", [{}, {"stream": True, "n": 2}, {"prompt": "a" * 60}], ids=["whole", "stream", "short"])
def test_a_stalled_reader_is_reset_and_does_not_hold_up_a_shutdown(body, start):
    server = start(client_timeout=0.2, drain_seconds=10 * PATIENCE)
    with stalled(server, **body) as connection:
        until(lambda: server.metric("generated_tokens_total"))
        server.server.should_exit = True
        server.thread.join(PATIENCE)
        assert not server.thread.is_alive()
        with pytest.raises(ConnectionResetError):
            connection.getresponse().read()


@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_readers_finished_sequences_leave_room_for_others(stream, start):
    server = start(max_queue=0)
    with stalled(server, n=4, stream=stream) as connection:
        until(lambda: server.metric("generated_tokens_total") == 4)
        assert server.metric("open_sequences") == 4
        assert len(server.complete(prompt="a", n=4)["choices"]) == 4
        assert connection.getresponse().read().count(b'"length"') == 4


def test_the_oldest_unread_answer_is_dropped_when_too_many_wait(start, monkeypatch):
    monkeypatch.setattr(admission, "LEAST_UNREAD", 4)
    server = start(max_queue=0, client_timeout=10 * PATIENCE)
    with stalled(server, n=3):
        until(lambda: server.metric("generated_tokens_total") == 3)
        with stalled(server, n=2) as newer:
            until(lambda: server.metric("generated_tokens_total") == 5)
            server.complete(prompt="a")
            until(lambda: server.metric("requests_total", status="499") == 1)
            assert len(json.load(newer.getresponse())["choices"]) == 2


def test_a_row_that_overflows_fails_alone(engine, start, monkeypatch):
    server = start()
    run = server.valve.backend.run

    def overflowing(step):
        outputs = run(step)
        outputs["logits"][step.past_lengths == 102] = np.nan
        return outputs

    monkeypatch.setattr(server.valve.backend, "run", overflowing)
    server.valve.open.clear()
    doomed = {"prompt": [7] * 100, "ignore_eos": True}
    bodies = [{"prompt": "abc", "temperature": 0, "max_tokens": 30}, doomed, doomed | {"stream": True}]
    connections = [server.open("/v1/completions", body) for body in bodies]
    until(lambda: server.metric("open_sequences") == 3)
    server.valve.open.set()

    sound, failed, streamed = (connection.getresponse() for connection in connections)
    assert json.load(sound)["choices"][0]["text"] == engine.generate(["abc"], max_new_tokens=30)[0].text
    assert (failed.status, events(streamed.read())[-1]["error"]["type"]) == (500, "server_error")
    server.wait_until_idle()
    assert server.send("/health").status == 200


def test_an_engine_that_is_lost_ends_its_requests_and_fails_the_health_check(start):
    def lost(*_):
        raise RuntimeError("the device is gone")

    server = start()
    server.valve.clear_row = lost
    statuses = [server.send("/v1/completions", {"prompt": "a", "n": 5, "max_tokens": 2}).status for _ in range(2)]
    assert (statuses, server.send("/health").status) == ([500, 503], 503)
