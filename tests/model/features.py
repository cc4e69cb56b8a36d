"""The views, samplers and options that a configuration uses, by name."""

import itertools

from jaxreplay import Queue, Step, Uniform, Windows

VIEWS = (
    "Steps",
    "Transitions",
    "Hindsight",
    "Windows",
    "cross",
    "pad",
    "Chunks",
    "Episodes",
    "Tape",
)
SAMPLERS = ("Uniform", "replace", "Priority", "Weighted", "Recent", "Queue")
OPTIONS = (
    "Frames",
    "stacked_input",
    "only",
    "Normalize",
    "return_to_go",
    "EpisodeHook",
    "no next_obs",
)

PAIRS = {
    *itertools.product(VIEWS, SAMPLERS + OPTIONS),
    *itertools.product(SAMPLERS, OPTIONS),
    *itertools.combinations(OPTIONS, 2),
    *(("Queue", sampler) for sampler in SAMPLERS if sampler != "Queue"),
}


def _view(view):
    if isinstance(view, Windows) and view.episodes in VIEWS:
        return view.episodes
    return "Hindsight" if getattr(view, "hindsight", None) else type(view).__name__


def _sampler(sampler):
    return type(sampler).__name__ if sampler.with_replacement else "replace"


def _samplers(buffer):
    sampler = buffer.sampler or buffer.priority or Uniform()
    chain = (sampler, sampler.then) if isinstance(sampler, Queue) else (sampler,)
    return [_sampler(sampler) for sampler in chain if sampler]


def _options(config):
    buffer = config.buffer
    used = (
        buffer.frames,
        buffer.frames and buffer.frames.stacked_input,
        buffer.frames and buffer.frames.only,
        buffer.normalize,
        buffer.return_to_go is not None,
        buffer.on_episode_end,
        isinstance(config.example, Step) and config.example.next_obs is None,
    )
    return list(itertools.compress(OPTIONS, used))


def pairs(config):
    """The pairs that meet in `config`. Only the default view meets the buffer's sampler."""
    views = [_view(view) for view in config.declared]
    samplers = _samplers(config.buffer)
    per_call = [_sampler(sampler) for sampler in config.samplers]
    options = _options(config)
    return {
        *itertools.product(views, options),
        *itertools.product(views[:1], samplers),
        *itertools.product(views[1:], ["Uniform"]),
        *itertools.product(set(views) - {"Tape"}, per_call),
        *itertools.product(samplers + per_call, options),
        *itertools.combinations(options, 2),
        *itertools.combinations(samplers, 2),
    }


def covering(configs):
    """The names of a few of `configs` that have every default view, sampler and pair of options.

    Most of a test's time goes into compiling, so saves and wrappers are tested on these.
    """
    left = {
        name: {
            _view(config.declared[0]),
            tuple(_samplers(config.buffer)),
            *itertools.combinations_with_replacement(_options(config), 2),
        }
        for name, config in configs.items()
    }
    chosen = []
    while any(left.values()):
        chosen.append(max(left, key=lambda name: len(left[name])))
        left = {name: features - left[chosen[-1]] for name, features in left.items()}
    return chosen
