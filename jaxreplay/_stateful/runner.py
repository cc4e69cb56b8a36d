"""How a `StatefulBuffer` runs a program: after the steps that wait, and in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core.program import Program
from jaxreplay._core.state import State
from jaxreplay._methods import Methods
from jaxreplay._stateful import programs
from jaxreplay._stateful.devices import whole
from jaxreplay._stateful.owner import Owner, refuse_tracing
from jaxreplay._stateful.signals import relayed
from jaxreplay._stateful.staging import Packing, Staging
from jaxreplay._step import PyTree

T = TypeVar("T")

_NO_DRAW = None, None, None


class Runner(Owner, Methods):
    """The methods of `buffer`, on a state that stays here. Use them through `call` and `update`."""

    def __init__(self, buffer: Methods, state: State, device: Any, seed: int) -> None:
        self.buffer, self._local, self._devices = buffer, buffer._local, buffer._devices
        self.layout, self.keys = buffer._layout(state), {"seed": seed, "draws": 0}
        self.device = device or jnp.asarray(refuse_tracing(state.counters)).device
        super().__init__(self.placed(state))
        self.device_set = self.state.counters.devices()
        self.staging = Staging(Packing(self.layout.given, buffer._envs))
        # Hashing the buffer at every call would take longer than a sample's kernels.
        self.advance = programs.advance(buffer, self.staging.packing)
        self._alone = functools.cache(functools.partial(programs.alone, buffer))

    def placed(self, state: State) -> State:
        refuse_tracing(state.counters)
        return jax.device_put(state, self.device)

    def here(self, tree: PyTree) -> PyTree:
        """Moves arrays to the store's devices."""

        def move(x: Any) -> Any:
            elsewhere = isinstance(refuse_tracing(x), jax.Array) and x.devices() != self.device_set
            return jax.device_put(x, whole(self.device)) if elsewhere else x

        return jax.tree.map(move, tree)

    def keyed(self, work: Callable[[Any], T]) -> T:
        """Gives `work` the next key, which is used up only if it succeeds. Hold the lock.

        Keys count up from a place that the seed decides, which costs no work on the device.
        """
        self.keys["draws"] = draws = self.keys["draws"] + 1
        try:
            return work(divmod((self.keys["seed"] * 0x9E3779B97F4A7C15 + draws) % 2**64, 2**32))
        except BaseException:
            self.take_back(draws)
            raise

    def take_back(self, draws: int) -> None:
        """Frees the key of that number, unless another thread or a handler has drawn since."""
        self.keys["draws"] -= self.keys["draws"] == draws

    def send(self, program: programs.AfterAdds, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a program that adds the waiting steps first, and has a key."""
        return self.change(lambda: self.keyed(lambda key: self._send(program, key, args, kwargs)))

    def _send(self, program: programs.AfterAdds, key: Any, args: Any, kwargs: Any) -> Any:
        staging = self.staging

        def run(steps: int, program: programs.AfterAdds, args: Any, kwargs: Any) -> Any:
            result = self.run(program[staging.cuts], staging.words(steps, key), *args, **kwargs)
            del staging.waiting[:steps]  # Other threads may have added more meanwhile.
            return result

        steps = len(staging.waiting)
        while steps > staging.room:
            run(staging.room, self.advance, _NO_DRAW, {})
            steps -= staging.room
        return run(steps, program, args, kwargs)

    @relayed
    def call(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls `method` with this runner and its state, which no thread gives away meanwhile."""
        with self.lock:
            if self.staging.waiting:
                self.change(lambda: self._send(self.advance, (0, 0), _NO_DRAW, {}))
            return method(self, self.state, *args, **kwargs)

    def draw(self, method: Callable[..., T], **kwargs: Any) -> T:
        """`call` for a method that has a `key`."""

        def with_key(*given: Any) -> T:
            return self.keyed(lambda key: method(*given, key=np.array(key, np.uint32), **kwargs))

        return self.call(with_key)

    @relayed
    def update(self, method: Callable[..., T], *args: Any, then: Any = tuple, **kwargs: Any) -> T:
        """`call` as one change, which no handler comes into. `then` is part of it."""
        return self.change(lambda: (self.call(method, *args, **kwargs), then()))[0]

    def _launch(self, program: Program, state: State, *args: Any, **static: Any) -> Any:
        """A program that writes returns its checked arguments, since the state stays here."""
        args, compiled = self.here(args), self._alone(program)
        if not program.writes:
            return self.show(compiled, *args, **static)
        self.run(compiled, *args, **static)
        return args
