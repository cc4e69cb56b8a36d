"""The code that only accelerators run gives the model's values."""

import ast
import dataclasses
from pathlib import Path

import pytest

import jaxreplay
from jaxreplay._arrays import sum_tree
from tests.model import CONFIGS, Model, Operation, Pure, run
from tests.xla.arms import arms_of

KINDS = ("extend", "add", "update", "compare", "cut", "write", "extend", "update", "add")


def _places():
    for file in Path(jaxreplay.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and node.attr == "platform_dependent":
                yield str(file), node.lineno


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_a_history_through_every_arm(platform, monkeypatch):
    zeros = sum_tree.zeros
    monkeypatch.setattr(sum_tree, "zeros", lambda _: zeros(5000))  # A tree that keeps two levels.
    config = CONFIGS["frames, sequences"]
    buffer = dataclasses.replace(config.buffer, capacity=45, num_envs=5)  # Enough for a search.
    config = dataclasses.replace(config, buffer=buffer)
    history = [Operation(kind, seed, 0.8) for seed, kind in enumerate(KINDS)]
    with arms_of(platform) as places:
        run(Pure(config.buffer, config.example), Model(config), history)
    assert places == set(_places())
