"""The public names and signatures are those in public_api.txt, which may only grow.

After adding one: `python -m tests.test_public_api > tests/public_api.txt`.
"""

import dataclasses
import inspect
from pathlib import Path

import jaxreplay
from jaxreplay import Buffer, ShardedBuffer, State, StatefulBuffer

SUBMODULES = ("custom", "datasets", "envs", "plot", "sequences", "testing")
MODULES = (jaxreplay, *(getattr(jaxreplay, name) for name in SUBMODULES))


def _signature(function):
    empty = inspect.Parameter.empty
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=empty) for p in parameters if p.name != "self"])


def _members(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    ours = [base for base in cls.__mro__[::-1] if base.__module__.startswith("jaxreplay")]
    members = {name: member for base in ours for name, member in vars(base).items()}
    names = set(members) - {*fields, *getattr(cls, "_fields", ())}
    return {name: members[name] for name in sorted(names) if not name.startswith("_")}


def public_api():
    for module in MODULES:
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if value is State:
                yield from (path, f"{path}.example", f"{path}.nbytes")
                continue
            made_for_you = name in ("Anchors", "Change", "Closed", "Reader")
            yield path if made_for_you else f"{path}{_signature(value)}"
            for member, method in _members(value).items() if inspect.isclass(value) else ():
                yield f"{path}.{member}{_signature(method) if callable(method) else ''}"


def test_names_and_signatures_are_pinned():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(public_api()) == pinned


def test_the_wrappers_have_every_method_of_the_buffer():
    for name, method in inspect.getmembers(Buffer, inspect.isfunction):
        if name.startswith("_"):
            continue
        assert _signature(getattr(ShardedBuffer, name)) == _signature(method)
        if name != "init":
            wanted = _signature(method).parameters.keys() - {"state", "key"}
            assert wanted <= _signature(getattr(StatefulBuffer, name)).parameters.keys()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
