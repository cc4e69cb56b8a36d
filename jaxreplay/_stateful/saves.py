"""A `StatefulBuffer`'s saves, which take turns, in the caller's thread or in the background."""

import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from jaxreplay._saving.saving import Moment, Save, shards_of
from jaxreplay._stateful.runner import Runner
from jaxreplay._stateful.signals import is_in_handler, uninterrupted, wait_for
from jaxreplay._xla import in_this_precision

_MAX_COPIED_BYTES = 2**30

Notes = Callable[[], dict[str, Any]]


class _Overtaken(Exception):
    """A signal handler has updated the state that was being copied."""


class _Latch:
    """Like `threading.Event`, but a signal handler may wait for it while its thread does."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._lock.release()

    def wait(self) -> None:
        wait_for(lambda seconds: self.is_set or self._lock.acquire(timeout=seconds or -1))


class _Background(Future[None]):
    """A save in the background. It knows whether its failure has reached the user."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.copied, self.ended = _Latch(), _Latch()
        self.is_seen = False
        self.failed_early = False

    def run(self, save: Callable[[Callable[[], None]], None]) -> None:
        try:
            save(self.copied.set)
        except BaseException as error:
            self.failed_early = not self.copied.is_set
            atexit.register(self._report)
            self.set_exception(error)
        else:
            self.set_result(None)
        finally:
            self.copied.set()
            self.ended.set()

    def _report(self) -> None:
        logging.getLogger("jaxreplay").error("A background save failed.", exc_info=self.exception())

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        atexit.unregister(self._report)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class Saves:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._turn = threading.RLock()
        self._background: _Background | None = None

    def save(self, new: Callable[[], Save], notes: Notes, wait: bool) -> Future[None] | None:
        with self._turn:
            self.finish()
            self.compile()
            # A thread would wait for the call that a handler has interrupted, and so for ever.
            if wait or is_in_handler():
                self._run(new, notes, 0, lambda: None)
                done = Future[None]()
                done.set_result(None)
                return None if wait else done
            future = _Background()
            run = functools.partial(self._run, new, notes, _MAX_COPIED_BYTES)
            uninterrupted(self._start, future, in_this_precision(run))
            future.copied.wait()
            if future.failed_early:
                future.result()
            return future

    def _start(self, future: _Background, run: Callable[..., None]) -> None:
        # The thread is no daemon, so Python waits for it at exit.
        threading.Thread(
            target=future.run, args=(run,), name="jaxreplay-save", daemon=False
        ).start()
        self._background = future

    def finish(self) -> None:
        """Waits for the save in the background, and raises its failure if nobody has asked."""
        with self._turn:
            if future := self._background:
                if not future.done():
                    future.ended.wait()
                self._background = None
                if not future.is_seen:
                    future.result()

    def compile(self) -> None:
        """Compiles what a save runs, so that it does not while others wait."""
        runner = self._runner

        def split() -> Any:
            leaves = runner.leaves
            return shards_of(
                runner.executor, leaves.layout, runner.usable_state(), leaves.lease(())
            )

        for shard in runner.retry(runner.locked, split):
            shard.compile()

    def _run(
        self, new: Callable[[], Save], notes: Notes, ahead: int, on_copied: Callable[[], None]
    ) -> None:
        runner = self._runner

        @contextlib.contextmanager
        def moment() -> Iterator[Moment]:
            found: dict[str, Any] = {}
            with runner.frozen(lambda: found.update(notes())) as (state, lease):
                try:
                    yield Moment(state, until_the_end.enter_context(lease), found)
                except (RuntimeError, ValueError):
                    if runner.state is not state and state.counters.is_deleted():
                        raise _Overtaken from None
                    raise
            on_copied()

        while True:
            with contextlib.suppress(_Overtaken), contextlib.ExitStack() as until_the_end:
                return new().run(moment(), ahead)
