"""Threads in this process."""

import queue
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tidemill import Worker
from tidemill.job.conf import Tuning
from tidemill.run.container import Container
from tidemill.run.work import Session, Work
from tidemill.stream.feed import Input


class Local(Container):
    def run(self, work: Work, tasks: Sequence[str]) -> None:
        waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        for task in tasks:
            waiting.put(task)

        def drain() -> None:
            try:
                with Session(work) as session, suppress(queue.Empty):
                    while True:
                        session.perform(waiting.get_nowait())
            finally:
                # After a failure, the other threads start nothing new.
                with suppress(queue.Empty):
                    while True:
                        waiting.get_nowait()

        threads = min(Tuning(**work.tuning).threads, len(tasks))
        with ThreadPoolExecutor(threads) as pool:
            for outcome in [pool.submit(drain) for _ in range(threads)]:
                outcome.result()

    def stream(self, work: Work, input: Input) -> None:
        def counts() -> Counter[str]:
            return worker.counts

        with Session(work) as session:
            worker = Worker(session.job, session.store, **work.tuning)
            with worker, session.read(input, counts) as batches:
                try:
                    for batch in batches:
                        worker.submit(batch.changes, batch.commit)
                finally:
                    worker.flush()
