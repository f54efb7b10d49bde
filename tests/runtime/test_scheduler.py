"""The scheduler on a backend that stores tokens in place of keys, so that any mix-up of rows changes an answer."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.runtime import RequestError
from moeforge.runtime.request import Request
from moeforge.runtime.scheduler import Scheduler
from moeforge.runtime.senders import TRUSTING, Sender
from tests.runtime.interruptions import at_line

CHUNK, TURN, CONTEXT = 32, 8, 400
POISON = 999  # a token that makes the backend raise


def following(tokens):
    return 1 + zlib.crc32(np.array(tokens, np.int64).tobytes()) % 500


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tokens))
    return tokens


class TokenCache:
    def __init__(self, rows):
        self.rows = rows
        self.cache = np.zeros((rows, CONTEXT), np.int64)
        self.shapes = []

    def run(self, step):
        self.shapes.append(step.input_ids.shape)
        answers = []
        for row, (tokens, past) in enumerate(zip(step.input_ids, step.past_lengths, strict=True), step.first_row):
            self.cache[row, past : past + len(tokens)] = tokens
            answers.append(following(self.cache[row, : past + len(tokens)]))
        if POISON in step.input_ids:
            raise MemoryError
        return {"logits": np.array(answers, np.float32).reshape(-1, 1, 1)}

    def move_row(self, source, destination, length):
        assert not self.cache[destination].any()
        self.cache[destination, :length] = self.cache[source, :length]

    def clear_row(self, row, length):
        self.cache[row, :length] = 0


class Counted(Request):
    def __init__(self, prompt, count, shares_prefix=True, sender=TRUSTING):
        super().__init__(prompt, shares_prefix=shares_prefix, sender=sender)
        self.expected = alone(prompt, count)

    def advance(self, logits):
        self.tokens.append(int(logits[0]))
        self.finished = len(self.tokens) == len(self.expected)


def scheduled(rows):
    backend = TokenCache(rows)
    return Scheduler(backend, CHUNK, TURN), backend


def finish(scheduler, *requests):
    scheduler.submit(requests)
    while scheduler.step():
        pass


def text(seed, length):
    return np.random.default_rng(seed).integers(1, 500, length).tolist()


def stranger(*keys, messages_length=None):
    return Sender(frozenset(keys), messages_length)


def reused(scheduler, prompt, sender, count=1):
    finish(scheduler, request := Counted(prompt, count, sender=sender))
    assert request.tokens == request.expected
    return request.reused


ARRIVAL = st.tuples(
    st.sampled_from(["new", "new", "next turn", "same opening", "poison", "cancel"]),
    st.integers(0, 50),  # which earlier request it concerns
    st.integers(1, 45),  # new prompt tokens
    st.integers(1, 12),  # tokens to generate
    st.integers(0, 9),  # steps until the next arrival
)


@settings(max_examples=300)
@given(
    rows=st.integers(1, 5),
    arrivals=st.lists(ARRIVAL, min_size=5, max_size=25),
    sharing=st.booleans(),
    sender=st.sampled_from([TRUSTING, stranger(), stranger(messages_length=17)]),
)
def test_every_request_ends_as_it_would_alone_whoever_comes_and_goes(rows, arrivals, sharing, sender):
    scheduler, backend = scheduled(rows)
    requests, cancelled = [Counted(text(0, 20), 3, sharing)], []
    scheduler.submit(requests)
    for seed, (kind, which, length, count, steps) in enumerate(arrivals, 1):
        earlier = requests[which % len(requests)]
        if kind == "cancel":
            earlier.finished = True
            cancelled.append(earlier)
        else:
            start = {"next turn": earlier.tokens[:300], "same opening": earlier.tokens[:18], "poison": [POISON]}
            prompt = start.get(kind, []) + text(seed, length)
            group = [Counted(prompt, count, sharing, sender) for _ in range(1 + which % 2)]
            requests += group
            scheduler.submit(group)
        for _ in range(steps):
            scheduler.step()
    finish(scheduler)

    for request in requests:
        assert request.finished
        if request in cancelled:
            assert request.tokens == request.expected[: len(request.tokens)]
        elif POISON in request.tokens:
            assert isinstance(request.error, MemoryError)
        else:
            assert request.tokens == request.expected
    assert scheduler.rows_in_use == 0
    assert POISON not in backend.cache
    assert sharing or not backend.cache.any()


def test_a_group_alone_is_prefilled_in_whole_chunks_and_then_decodes_together():
    scheduler, backend = scheduled(4)
    finish(scheduler, Counted(text(1, 5), 3), Counted(text(2, 70), 3))
    assert backend.shapes == [(1, 5), (1, 32), (1, 32), (1, 6), (2, 1), (2, 1)]


def test_a_long_prompt_holds_up_neither_a_running_request_nor_a_later_one():
    scheduler, backend = scheduled(4)
    running, long, later = Counted(text(1, 5), 100), Counted(text(2, 300), 1), Counted(text(3, 5), 4)
    scheduler.submit([running])
    scheduler.step()
    scheduler.submit([long])
    for _ in range(6):
        scheduler.step()
    assert backend.shapes[1:] == [(1, TURN), (1, 1)] * 3

    scheduler.submit([later])
    while not later.finished:
        scheduler.step()
    assert long.cached <= 8 * TURN


@pytest.mark.parametrize("rows", [4, 8])
def test_chats_that_take_turns_each_find_their_own_history(rows):
    scheduler, _ = scheduled(rows)
    histories = [text(0, 16) + text(chat, 30) for chat in (1, 2, 3)]
    for turn in range(3):
        for chat, history in enumerate(histories):
            request = Counted(history + text(10 + turn, 7), 5)
            finish(scheduler, request)
            assert request.tokens == request.expected
            assert request.reused == (len(history) - 1 if turn else 16 * bool(chat))
            histories[chat] = request.tokens


def test_a_chat_keeps_its_history_when_it_finishes_below_another_row():
    scheduler, _ = scheduled(3)
    first = Counted(text(1, 30), 2)
    finish(scheduler, first, Counted(text(2, 30), 9))
    finish(scheduler, second := Counted([*first.tokens, 7], 2))
    assert second.reused == 31


def test_a_request_that_does_not_share_neither_takes_a_prefix_nor_leaves_one():
    scheduler, _ = scheduled(4)
    requests = [Counted(text(1, 30), 2, shares) for shares in (False, True, False, True)]
    for request in requests:
        finish(scheduler, request)
    assert [request.reused for request in requests] == [0, 0, 0, 29]


@pytest.mark.parametrize(
    ("right", "expected"), [(20, 0), (29, 0), (30, 30), (32, 30), (33, 33), (34, 33), (41, 33), (42, 42)]
)
@pytest.mark.parametrize("key", ["same", "other"])
def test_a_stranger_learns_nothing_from_a_guess_that_is_partly_right(right, expected, key):
    scheduler, _ = scheduled(4)
    finish(scheduler, secret := Counted(text(1, 33), 10, sender=stranger("same", messages_length=30)))
    assert reused(scheduler, [*secret.tokens[:right], 600], stranger(key)) == (right if key == "same" else expected)


def test_a_stranger_learns_nothing_from_a_request_that_is_still_running():
    scheduler, _ = scheduled(4)
    scheduler.submit([secret := Counted(text(1, 100), 200, sender=stranger())])
    scheduler.step()
    scheduler.submit([guess := Counted(secret.tokens[:30], 1, sender=stranger())])
    finish(scheduler)
    assert (guess.reused, guess.tokens) == (0, guess.expected)


@pytest.mark.parametrize("flushed", range(4))
def test_a_planted_guess_stays_in_the_cache_just_as_long_whether_it_was_right_or_wrong(flushed):
    secret, seen = text(1, 40), []
    for guess in (secret[:30], [*secret[:29], 600]):
        scheduler, _ = scheduled(4)
        reused(scheduler, guess, stranger())
        reused(scheduler, secret, stranger())
        for filler in range(flushed):
            reused(scheduler, text(2 + filler, 20), stranger())
        seen.append(reused(scheduler, [*guess, 601], stranger()))
    assert seen[0] == seen[1]


def test_a_chat_reuses_nothing_of_a_raw_prompt_that_a_stranger_planted():
    scheduler, _ = scheduled(4)
    reused(scheduler, text(1, 40)[:30], stranger("planter"))
    assert reused(scheduler, text(1, 40), stranger(messages_length=38)) == 0
    assert reused(scheduler, [*text(1, 40)[:30], 600, 601], stranger("planter", messages_length=31)) == 30


def test_the_chats_of_strangers_keep_one_row_each_and_survive_an_edit_of_the_last_message():
    scheduler, _ = scheduled(4)
    histories = [text(chat, 30) for chat in (1, 2, 3)]
    for history in histories:
        reused(scheduler, history[:-1], stranger(messages_length=27))
    for turn in range(3):
        for chat, history in enumerate(histories):
            for edit in (10, 20):
                request = Counted(history + text(edit + turn, 7), 5, sender=stranger(messages_length=len(history) + 5))
                finish(scheduler, request)
                assert request.tokens == request.expected
                assert request.reused == len(history) - 1
            histories[chat] = request.tokens


def test_an_exception_at_any_line_of_a_step_leaves_a_scheduler_that_works():
    def interrupt():
        raise KeyboardInterrupt

    for line in itertools.count():
        scheduler, _ = scheduled(3)
        requests = [Counted(text(1, 17) + text(count, 3), count) for count in (2, 4, 3, 1)]
        scheduler.submit(requests[:2])
        scheduler.submit(requests[2:])
        try:
            with at_line(line, interrupt):
                while scheduler.step():
                    pass
            break
        except KeyboardInterrupt:
            finish(scheduler, later := Counted(text(1, 17) + text(9, 5), 3))
        assert later.tokens == later.expected
        assert all(each.tokens == each.expected or isinstance(each.error, RequestError) for each in requests)
        assert scheduler.rows_in_use == 0
    assert line > 500


def test_ten_times_the_prompts_take_ten_times_the_work():
    def lines(count):
        scheduler, _ = scheduled(4)
        # The first outlasts the others, which finish behind it.
        requests = [Counted([1], count // 2), *(Counted([2, 3], 2) for _ in range(count))]
        with at_line(-1, None) as executed:
            finish(scheduler, *requests)
        return executed()

    assert lines(600) < 11 * lines(60)
