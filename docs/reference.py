"""Writes the API reference from the docstrings: `python docs/reference.py`."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxreplay

SECTIONS = {
    "The buffer": "Buffer State Step StepId",
    "Samples": "Sample Transition mix EpisodeStats Stats",
    "Views": "Steps Transitions Windows Chunks Episodes Tape Hindsight",
    "Samplers": "Uniform Priority Weighted Recent Queue",
    "Options": "Frames Normalize EpisodeHook",
    "Python loops and several devices": "StatefulBuffer Offload Rate Closed ShardedBuffer",
    "Stores that choose what they keep": "Reservoir Pool Ranked",
    "Saving": "save load",
    "Updating in place": "assert_in_place absent_devices after jit",
}
MODULES = ("custom", "envs", "sequences", "datasets", "plot", "testing")
NOTE = "<!-- Written by docs/reference.py from the docstrings. -->"
INTRODUCTION = """# API reference

Everything here is public and keeps working in later releases. Names with a leading underscore, and
all of a `State` but `example` and `nbytes`, are private. `B` is the batch size, `L` a length and
`E` is `num_envs`. The examples assume `jax`, `jnp` and jaxreplay's names. `custom`, `envs`,
`sequences`, `datasets`, `plot` and `testing` are on [the next page](api_modules.md)."""


def _markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Examples":
            return re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", body) + "\n\n"
        if title == "Returns":
            return f"Returns: {body}\n\n"
        items = re.sub(r"(?m)^(\S+): ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        return f"Raises:\n\n{items}\n\n" if title == "Raises" else f"{items}\n\n"

    titles = "Args|Attributes|Returns|Raises|Examples"
    return re.sub(rf"(?m)^({titles}):\n((?:    .*\n|\n)+)", section, docstring + "\n").strip()


def _signature(name: str, value: Any) -> str:
    empty = inspect.Parameter.empty
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=empty) for p in parameters if p.name != "self"]
    call = f"{name}{inspect.Signature(bare)}"
    return "```py\n" + textwrap.fill(call, 96, subsequent_indent="    ") + "\n```"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if name not in (
        "State",
        "Anchors",
        "Change",
        "Reader",
        "View",
        "Sampler",
        "MassSampler",
        "Closed",
    ):
        yield _signature(name, value)
    yield _markdown(inspect.getdoc(value) or "")
    if not inspect.isclass(value):
        return
    bases = value.__mro__[:3] if name == "Buffer" else [value]
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for base in bases:
        for member, method in vars(base).items():
            hidden = name == "State" and member not in ("example", "nbytes")
            shown = inspect.isfunction(method) or isinstance(method, property)
            if shown and method.__doc__ and not (member[0] == "_" or hidden or member in fields):
                yield f"#### {name}.{member}"
                yield from [_signature(member, method)] if callable(method) else []
                yield _markdown(inspect.cleandoc(method.__doc__))


def pages() -> dict[str, str]:
    first, second = [NOTE, INTRODUCTION], [NOTE, "# API reference: modules"]
    listed = " ".join(SECTIONS.values()).split()
    assert sorted(listed) == sorted(jaxreplay.__all__), "SECTIONS must list every public name."
    for title, names in SECTIONS.items():
        first.append(f"## {title}")
        for name in names.split():
            first += _entry(name, getattr(jaxreplay, name))
    for module in (importlib.import_module(f"jaxreplay.{name}") for name in MODULES):
        second += [f"## {module.__name__}", _markdown(inspect.getdoc(module) or "")]
        for name in module.__all__:
            second += _entry(name, getattr(module, name))
    return {"api.md": "\n\n".join(first) + "\n", "api_modules.md": "\n\n".join(second) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text)
