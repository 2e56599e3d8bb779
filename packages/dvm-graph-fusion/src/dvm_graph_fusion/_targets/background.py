"""Threads for the builds of hot kernels.

``ThreadPoolExecutor`` will not do. Once the main thread returns it refuses work, though a server's
threads go on; and it finishes its whole queue before the process exits.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

# The model's own threads keep most of the cores.
THREADS = max(2, (os.cpu_count() or 1) // 4)

Result = TypeVar("Result")


class Background:
    def __init__(self, threads: int = THREADS) -> None:
        self._most_threads = threads
        self._lock = threading.Lock()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: set[threading.Thread] = set()
        self._is_closed = False
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget_parent)

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        """The future is cancelled if the process exits, or has begun to, before the job starts."""
        future: Future[Result] = Future()
        with self._lock:
            if self._has_a_thread():
                self._queue.append((future, job))
            else:
                future.cancel()
        return future

    def close(self) -> None:
        """A job that has started is waited for: its compiler must not be unloaded under it."""
        with self._lock:
            self._is_closed = True
            while self._queue:
                self._queue.pop()[0].cancel()
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _has_a_thread(self) -> bool:
        if self._is_closed:
            return False
        if len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._work, name="dvm-builds", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts none once the main thread has returned.
                return bool(self._threads)
            self._threads.add(thread)
        return True

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads.discard(threading.current_thread())
                    return
                future, job = self._queue.popleft()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _forget_parent(self) -> None:
        self._lock, self._queue, self._threads = threading.Lock(), deque(), set()
