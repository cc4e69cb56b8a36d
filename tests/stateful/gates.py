"""Stops a thread at a chosen call, so that tests can order events without sleeping."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax

PATIENCE = 30  # Seconds. Only a test that fails waits this long.


class Gate:
    """The first call of `stop` in another thread waits until the `with` block is left."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()
        self._owner = threading.current_thread()

    def stop(self):
        if threading.current_thread() is not self._owner and not self._reached.is_set():
            self._reached.set()
            assert self._opened.wait(PATIENCE), "The test's own thread had to wait for this one."

    def before(self, monkeypatch, owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: self.stop() or method(*a, **k))
        return self

    def wait(self):
        assert self._reached.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._opened.set()

    @contextlib.contextmanager
    def stopping(self, call, *args, **kwargs):
        """Yields the future of `call`, while that stands at the gate in another thread."""
        with ThreadPoolExecutor(1) as pool, self:
            future = pool.submit(call, *args, **kwargs)
            self.wait()
            yield future
        future.result()


@contextlib.contextmanager
def on_compiling(call):
    """Calls `call(name)` in each thread that has compiled a program, before it goes on."""

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            call(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
