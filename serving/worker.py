"""The thread that steps the engine, so that the event loop never waits for a step."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from moeforge.runtime.engine import Engine
from moeforge.runtime.generation import Generation
from moeforge.serving.errors import ApiError
from moeforge.serving.metrics import Metrics

log = logging.getLogger(__name__)


class Job:
    """One HTTP request's generations. It is made and awaited on the event loop."""

    def __init__(self, generations: Sequence[Generation], streamed: bool, arrived: float) -> None:
        self.generations = generations
        self.streamed = streamed
        self.tokens = 0  # as the worker last counted them
        self.told = 0  # how many of them the loop has been woken for
        self.last_token = arrived  # the time of it, or until then of the request
        self.ended = False
        self.has_news = asyncio.Event()

    @property
    def failure(self) -> Exception | None:
        return next((generation.error for generation in self.generations if generation.error), None)

    def is_worth_telling(self, due: bool) -> bool:
        """A stream's first token and the end of any job do not wait until news is `due`."""
        return self.ended or (self.streamed and self.told < self.tokens and (due or not self.told))

    async def news(self) -> None:
        """Returns when the job has ended or, if it is streamed, has more tokens."""
        await self.has_news.wait()
        self.has_news.clear()
        if failure := self.failure:
            raise RuntimeError("The engine failed.") from failure


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, stream_interval: float) -> None:
        self._engine = engine
        self._metrics = metrics
        self._stream_interval = stream_interval
        self._last_told = 0.0
        self._jobs: list[Job] = []
        self._lock = threading.Lock()  # over `_jobs` and `healthy`
        self._wake = threading.Event()
        self.healthy = True

    def start(self) -> None:
        """On the event loop."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, name="moeforge-steps", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.healthy = False
        self._wake.set()
        self._thread.join()

    def expect_healthy(self) -> None:
        if not self.healthy:
            raise ApiError(503, "The engine has stopped. Restart the server; its log has the cause.")

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Leaving the block cancels whatever has not finished, which frees its rows at the next step."""
        with self._lock:
            self.expect_healthy()
            self._engine.submit(job.generations)
            self._jobs.append(job)
        self._wake.set()
        try:
            yield
        finally:
            for generation in job.generations:
                generation.finished = True

    def _work(self) -> None:
        cause: Exception = RuntimeError("The server is shutting down.")
        try:
            while self.healthy:
                busy = self._engine.step()
                self._report()
                if not busy:
                    self._wake.wait()
                    self._wake.clear()
        except Exception as error:  # beyond any one request, such as a GPU that no longer answers
            log.exception("The engine has stopped.")
            cause = error
        with self._lock:
            self.healthy = False
        for generation in (generation for job in self._jobs for generation in job.generations):
            if not generation.finished:
                generation.fail(cause)
        self._report()

    def _report(self) -> None:
        """Waking the loop takes a core from the kernels, so streams share one wake-up in each interval."""
        now = time.monotonic()
        with self._lock:
            jobs = self._jobs
            for job in jobs:
                self._follow(job, now)
            self._jobs = [job for job in jobs if not job.ended]
        due = now - self._last_told >= self._stream_interval
        if news := [job for job in jobs if job.is_worth_telling(due)]:
            for job in news:
                job.told = job.tokens
            self._last_told = now if due else self._last_told
            self._loop.call_soon_threadsafe(_announce, news)

    def _follow(self, job: Job, now: float) -> None:
        job.ended = job.failure is not None or all(generation.finished for generation in job.generations)
        if new := sum(len(generation.pieces) for generation in job.generations) - job.tokens:
            (self._metrics.between_tokens if job.tokens else self._metrics.first_token).observe(now - job.last_token)
            self._metrics.generated_tokens.inc(new)
            job.tokens, job.last_token = job.tokens + new, now
        if job.ended:
            self._metrics.prompt_tokens.inc(sum(min(each.cached, each.prompt_length) for each in job.generations))
            self._metrics.reused_tokens.inc(sum(each.reused for each in job.generations))


def _announce(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.has_news.set()
