"""The pieces of work. Each row names its contenders, which are built only when it runs."""

from functools import partial

from benchmarks import host_peers, jax_peers, ours
from benchmarks.data import Stream
from benchmarks.timing import FLOOR, OURS, Contender
from jaxreplay import (
    Buffer,
    Episodes,
    Frames,
    Priority,
    Steps,
    Tape,
    Transitions,
    Windows,
)

BATCH = 256


def _transitions(num_envs, unequal=False):
    stream = Stream(num_envs)
    contenders = {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(), unequal=unequal),
        FLOOR: partial(ours.floor, stream, BATCH),
        "flashbax item": partial(jax_peers.flashbax_item, stream, BATCH),
    }
    if num_envs <= 64 and not unequal:
        contenders["flashbax flat"] = partial(jax_peers.flashbax_flat, stream, BATCH)
        contenders["Brax"] = partial(jax_peers.brax_queue, stream, BATCH)
    return contenders


def _large_batch():
    stream = Stream(4096, size=100)
    return {
        OURS: partial(ours.compiled, stream, 32768, 20, view=Transitions()),
        "flashbax item": partial(jax_peers.flashbax_item, stream, 32768, 20),
    }


def _n_step():
    stream = Stream()
    return {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(3)),
        FLOOR: partial(ours.floor, stream, BATCH, 3),
        "flashbax": partial(jax_peers.flashbax_windows, stream, BATCH, 3, jax_peers.n_step),
    }


def _windows():
    stream = Stream()
    return {
        OURS: partial(ours.compiled, stream, 32, view=Windows(64)),
        FLOOR: partial(ours.floor, stream, 32, 64),
        "flashbax": partial(jax_peers.flashbax_windows, stream, 32, 64),
    }


def _prioritised():
    stream = Stream()
    return {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(), priority=Priority()),
        FLOOR: partial(ours.floor, stream, BATCH),
        "flashbax": partial(jax_peers.flashbax_prioritised, stream, BATCH),
        "cpprb": partial(host_peers.cpprb, stream, BATCH, True),
        "Tianshou": partial(host_peers.tianshou, stream, BATCH, True),
        "TorchRL": partial(host_peers.torchrl, stream, BATCH, True),
    }


def _prioritised_n_step():
    stream = Stream()
    return {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(3), priority=Priority()),
        "flashbax": partial(jax_peers.flashbax_prioritised, stream, BATCH, 3),
    }


def _tape():
    stream = Stream(episode=50)
    return {
        OURS: partial(ours.compiled, stream, 1, view=Tape(1000)),
        FLOOR: partial(ours.floor, stream, 20, 50),
        "NumPy": partial(host_peers.numpy_tape, stream, 1000),
    }


def _stacks():
    stream = Stream(capacity=100_000, image=True)
    return {
        OURS: partial(ours.compiled, stream, 32, 200, view=Transitions(), frames=Frames(4)),
        FLOOR: partial(ours.floor, stream, 64, 4, 200, fields=["obs"]),
        "flashbax": partial(jax_peers.flashbax_stacks, stream, 32, 200),
        "Tianshou": partial(host_peers.tianshou, stream, 32, stack=4),
    }


def _python_loop(num_envs):
    stream = Stream(num_envs)
    return {
        OURS: partial(ours.stateful, stream, BATCH),
        "cpprb": partial(host_peers.cpprb, stream, BATCH),
        "Stable-Baselines3": partial(host_peers.stable_baselines3, stream, BATCH),
        "Tianshou": partial(host_peers.tianshou, stream, BATCH),
        "TorchRL": partial(host_peers.torchrl, stream, BATCH),
    }


def _extend():
    stream = Stream()
    return {
        OURS: partial(ours.extend, stream),
        "flashbax": partial(jax_peers.flashbax_extend, stream),
    }


def _return_to_go(num_envs, episode):
    make = partial(ours.compiled, Stream(num_envs, episode=episode), BATCH, view=Transitions())
    return {OURS: partial(make, return_to_go=0.99), "without it": make}


def _dqn():
    def contender(make_buffer):
        import gymnax

        from jaxreplay.examples import dqn

        buffer, steps = make_buffer(200_000, dqn.NUM_ENVS, dqn.BATCH_SIZE), 320_000
        rounds = dqn.train(buffer, gymnax.make("CartPole-v1")[0], steps, seed=0)
        return Contender(partial(next, rounds), steps // dqn.NUM_ENVS // dqn.ROUNDS)

    return {
        OURS: partial(
            contender, lambda capacity, envs, _: Buffer(capacity, envs, view=Transitions(5))
        ),
        "flashbax": partial(contender, jax_peers.FlashbaxForDqn),
    }


ROWS = {
    "transitions, 1 env": partial(_transitions, 1),
    "transitions, 64 envs": partial(_transitions, 64),
    "transitions, 1,024 envs": partial(_transitions, 1024),
    "transitions, unequal envs": partial(_transitions, 64, unequal=True),
    "4,096 envs, batch of 32,768": _large_batch,
    "3-step transitions": _n_step,
    "windows": _windows,
    "prioritised": _prioritised,
    "prioritised 3-step": _prioritised_n_step,
    "tape": _tape,
    "frame stacks": _stacks,
    "Python loop, 1 env": partial(_python_loop, 1),
    "Python loop, 64 envs": partial(_python_loop, 64),
    "extend": _extend,
    "DQN example": _dqn,
} | {
    f"return-to-go, {num_envs:,} envs, episodes of {episode:,}": partial(
        _return_to_go, num_envs, episode
    )
    for num_envs in (64, 1024)
    for episode in (100, 1000)
}

CAPACITIES = (10**4, 10**5, 10**6, 10**7)
VIEWS = {
    "Steps": (BATCH, {"view": Steps()}),
    "Transitions(3)": (BATCH, {"view": Transitions(3)}),
    "Windows(16)": (32, {"view": Windows(16)}),
    "Episodes(50)": (16, {"view": Episodes(50)}),
    "Tape(1000)": (1, {"view": Tape(1000)}),
    "priority": (BATCH, {"view": Transitions(), "priority": Priority()}),
    "frames": (BATCH, {"view": Transitions(), "frames": Frames(4)}),
    "return_to_go": (BATCH, {"view": Steps(), "return_to_go": 0.99}),
}


def chosen(names, parts):
    """The names that are among `parts`, or have a part that is no name itself."""
    return [n for n in names if n in parts or any(p in n for p in parts or [""] if p not in names)]


def capacities(view):
    """One view at each capacity. The smallest is the one that ratios refer to."""
    batch_size, options = VIEWS[view]
    return {
        OURS if capacity == CAPACITIES[0] else str(capacity): partial(
            ours.compiled, Stream(capacity=capacity, episode=50), batch_size, **options
        )
        for capacity in CAPACITIES
    }
