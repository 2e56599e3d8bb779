"""Gives hot kernels machine code of their own, which a background thread makes."""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future

from ..._lazy import cached_property
from ..._ledger import LEDGER
from ..background import Background
from ..extension import native
from .codegen import Form, source_for
from .llvm import Llvm

# Code is never unloaded, as another thread may be running it.
MAX_BUILDS = 1024
SUBJECT = "specialized CPU kernel"


class CpuBuilds:
    def __init__(self) -> None:
        self.builds: dict[bytes, Future[None] | None] = {}
        """By form; None once it is made, or has failed."""
        self._numbers = itertools.count()
        # llvmlite lets in one thread at a time.
        self._background = Background(threads=1)
        # A fork waits for the build in progress: the child would inherit its locks, taken.
        self._building = threading.RLock()
        os.register_at_fork(
            before=lambda: self._building.acquire(),
            after_in_parent=lambda: self._building.release(),
            after_in_child=self._forget_parent,
        )

    def request(self, form: bytes) -> None:
        """The launcher calls this for a hot kernel, and finds the build once it is there."""
        if form in self.builds:
            return
        if len(self.builds) >= MAX_BUILDS:
            LEDGER.declined(SUBJECT, f"a process makes at most {MAX_BUILDS}")
        else:
            future = self._background.submit(functools.partial(self._build, form))
            self.builds.setdefault(form, future)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For tests and benchmarks: every kernel that runs inside is hot, and is built on exit."""
        usual = native().set_hot_work(0)
        try:
            yield
        finally:
            native().set_hot_work(usual)
            self.wait()

    def wait(self) -> None:
        started = [one for one in list(self.builds.values()) if one and not one.cancelled()]
        concurrent.futures.wait(started)

    def _build(self, form: bytes) -> None:
        with self._building:
            try:
                if self._llvm:
                    source = source_for(Form.from_buffer_copy(form), f"dvm_{next(self._numbers)}")
                    native().install_cpu_build(form, self._llvm.compile(source), source.slots)
            except Exception as error:
                _report(f"failed to build a hot kernel, which stays interpreted: {error!r}")
            self.builds[form] = None

    @cached_property
    def _llvm(self) -> Llvm | None:
        try:
            return Llvm()
        except Exception as error:
            _report(
                f"interprets hot CPU kernels, because llvmlite cannot be used ({error}). "
                "To speed them up: pip install 'llvmlite>=0.44'"
            )
            return None

    def _forget_parent(self) -> None:
        self._building = threading.RLock()
        self.builds = {form: None for form, waiting in self.builds.items() if not waiting}


def _report(problem: str) -> None:
    LEDGER.declined(SUBJECT, problem)
    warnings.warn(f"dvm-graph-fusion {problem}", stacklevel=1)


cpu_builds = functools.cache(CpuBuilds)
