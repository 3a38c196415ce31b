"""Merges the requests that are waiting into batches, for one worker thread."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bayesian_transformer._workflow.serving import limits
from bayesian_transformer._workflow.serving.failures import log_failure

Answers = list[dict[str, Any]]

# A batch ends at either. That bounds a newcomer's wait, and the work spent on a client that left.
_BATCH_TEXTS = 128
_BATCH_CHARACTERS = 2**15


class QueueFull(Exception):
    pass


class PredictionFailed(Exception):
    """The model failed on this request's own texts. The cause has been logged."""


@dataclasses.dataclass(eq=False)
class _Job:
    texts: list[str]
    result: asyncio.Future[Answers]
    answers: Answers = dataclasses.field(default_factory=list)


class Batcher:
    """A batch is whatever came while the last one ran, so a lone request waits for nothing.

    All but `_answer` runs on the event loop, and so needs no lock.
    """

    def __init__(self, predict: Callable[[list[str]], Answers]) -> None:
        self._predict = predict
        self._waiting: collections.deque[_Job] = collections.deque()
        self._arrived = asyncio.Event()
        self._texts = self._characters = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "predict") as worker:
            task = asyncio.create_task(self._run(worker))
            try:
                yield
            finally:
                task.cancel()

    def submit(self, texts: list[str]) -> asyncio.Future[Answers]:
        """Cancelling the future drops the texts that no batch has taken yet."""
        characters = sum(map(len, texts))
        if (
            self._texts + len(texts) > limits.QUEUE_TEXTS
            or self._characters + characters > limits.QUEUE_CHARACTERS
        ):
            raise QueueFull
        job = _Job(texts, asyncio.get_running_loop().create_future())
        if not texts:
            job.result.set_result([])
            return job.result

        def release(_: object) -> None:
            self._texts -= len(texts)
            self._characters -= characters
            if job.result.cancelled() and job in self._waiting:
                self._waiting.remove(job)

        self._texts += len(texts)
        self._characters += characters
        job.result.add_done_callback(release)
        self._waiting.append(job)
        self._arrived.set()
        return job.result

    async def _run(self, worker: ThreadPoolExecutor) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if not (batch := self._take()):
                self._arrived.clear()
                await self._arrived.wait()
                continue
            parts = await loop.run_in_executor(worker, self._answer, list(batch.values()))
            for job, answers in zip(batch, parts, strict=True):
                self._deliver(job, answers)

    def _take(self) -> dict[_Job, list[str]]:
        """The next texts of the jobs at the front."""
        batch: dict[_Job, list[str]] = {}
        texts = characters = 0
        while self._waiting and texts < _BATCH_TEXTS and characters < _BATCH_CHARACTERS:
            if (job := self._waiting.popleft()).result.done():
                continue
            batch[job] = []
            for text in job.texts[len(job.answers) :]:
                batch[job].append(text)
                texts, characters = texts + 1, characters + len(text)
                if texts >= _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
                    break
        return batch

    def _answer(self, parts: list[list[str]]) -> list[Answers | None]:
        """For each part its answers, or None if the model fails on that part alone."""
        texts = [text for part in parts for text in part]
        try:
            answers = iter([x for _, x in zip(texts, self._predict(texts), strict=True)])
            return [[next(answers) for _ in part] for part in parts]
        except BaseException as error:  # A tokenizer's panic is no `Exception`.
            if len(parts) == 1:
                log_failure(error)
                return [None]
        return [self._answer([part])[0] for part in parts]

    def _deliver(self, job: _Job, answers: Answers | None) -> None:
        if job.result.done():
            return
        if answers is None:
            job.result.set_exception(PredictionFailed())
            return
        job.answers += answers
        if len(job.answers) == len(job.texts):
            job.result.set_result(job.answers)
        else:  # To the back, so that a large request takes turns with small ones.
            self._waiting.append(job)
