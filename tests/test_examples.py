"""Each example, run as a script. All but DQN get far fewer steps than their default."""

import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay

for package in ("flax", "optax", "gymnax", "gymnasium", "safetensors", "tqdm"):
    pytest.importorskip(package)
plt = pytest.importorskip("matplotlib.pyplot")

EXAMPLES = Path(jaxreplay.__file__).parent / "examples"
NAMES = ["dqn", "rainbow", "hindsight", "contrastive", "gymnasium_dqn", "sac", "apex", "nfsp"]


@pytest.fixture(autouse=True)
def _no_cache_in_the_users_folder(monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", before or "")
    yield
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example's file with a command line, in an empty folder, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        output = capsys.readouterr()
        assert "100%" in output.err
        assert plt.imread(f"{name}.png").std() > 0
        return output.out

    yield run
    plt.close("all")


@pytest.fixture
def loops(monkeypatch):
    """Collects the compiled training loops, and fails one that copies its store."""
    jit, found = jax.jit, []

    def checking_jit(fn=None, **options):
        if getattr(getattr(fn, "func", None), "__name__", None) != "train_round":
            return jit(**options) if fn is None else jit(fn, **options)
        loop = jit(fn, **options)

        def checked(run):
            if loop not in found:
                jaxreplay.assert_in_place(loop, run)
                found.append(loop)
            return loop(run)

        return checked

    monkeypatch.setattr(jax, "jit", checking_jit)
    return found


@pytest.fixture
def optimised():
    """For a run in which training outlasts compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def final_return(output):
    return float(re.fullmatch(r"evaluation return: (\S+)", output.splitlines()[-1])[1])


@pytest.mark.slow
def test_dqn_solves_cartpole_by_default(run, loops, optimised):
    assert final_return(run("dqn")) >= 475
    assert len(loops) == 1


@pytest.mark.slow
def test_rainbow_starts_to_learn(run, loops, optimised):
    # Random play scores about 0.5.
    assert final_return(run("rainbow", "--steps", 48_000)) > 2
    assert len(loops) == 1


@pytest.mark.slow
def test_only_hindsight_learns_to_flip_bits(run, loops):
    output = run("hindsight", "--bits", 13, "--steps", 32_000)
    success = dict(re.findall(r"success rate (\w+) hindsight: (\S+)", output))
    assert float(success["without"]) < 0.2 and float(success["with"]) > 0.5
    assert len(loops) == 2


@pytest.mark.slow
def test_contrastive_beats_the_random_policy(run, loops, optimised):
    output = run("contrastive", "--steps", 64_000)
    success = dict(re.findall(r"success rate of the (\w+) policy: (\S+)", output))
    assert 0.1 < float(success["random"]) < 0.3 and float(success["contrastive"]) > 0.5
    assert len(loops) == 1


@pytest.mark.slow
def test_sac_learns_on_several_devices(run, loops):
    output = run("sac", "--steps", 20_000)
    assert "devices: 4" in output
    assert final_return(output) > -900  # Doing nothing scores about -1200.
    assert len(loops) == 1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_gymnasium_dqn_resumes(stop, run, tmp_path, monkeypatch):
    args, saved = ["--steps", "9600"], tmp_path / "saves" / "CartPole-v1-seed0" / "agent"
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent.parent))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    command = [sys.executable, "-m", "jaxreplay.examples.gymnasium_dqn", *args]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        try:
            while not saved.exists():
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(0.05)
            process.send_signal(stop)
            said = re.findall(r"saved to .* at step (\d+)", process.communicate(timeout=60)[1])
        finally:
            process.kill()

    output = run("gymnasium_dqn", *args)
    step, held = map(int, re.search(r"at step (\d+): (\d+) steps stored", output).groups())
    assert 0 < step < 9600 and held > 0.8 * step  # The calls that reset an env store nothing.
    assert said == ([str(step)] if stop == signal.SIGINT else [])
    assert final_return(output) > 50  # Random play scores about 22.


@pytest.mark.slow
def test_apex_resumes_at_another_ratio_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent.parent))
    command = [sys.executable, "-m", "jaxreplay.examples.apex", "--steps", "48000"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "saves/apex-seed0/agent").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    command += ["--ratio", "16", "--kill"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    assert int(re.search(r"after round \d+: (\d+) steps stored", output)[1]) > 1000
    assert "actor 0 died" in output
    assert final_return(output) > 100  # Random play scores about 22.


@pytest.mark.slow
def test_nfsp_approaches_an_equilibrium(run, loops, optimised):
    output = run("nfsp", "--steps", 512_000)
    assert float(re.search(r"with a reservoir: (\S+)", output)[1]) < 0.15  # Uniform play has 0.46.
    assert len(loops) == 2


def test_the_exploitability_of_kuhn_poker_is_exact():
    exploitability = runpy.run_path(str(EXAMPLES / "nfsp.py"))["exploitability"]
    equilibrium = np.array([[0.2, 1 / 3, 0, 0], [0, 0, 1 / 3, 0.2 + 1 / 3], [0.6, 1, 1, 1]])
    assert exploitability(equilibrium) == pytest.approx(0, abs=1e-12)
    assert exploitability(np.full((3, 4), 0.5)) == pytest.approx(11 / 24)


def test_contrastive_distances_keep_full_precision_on_an_accelerator():
    closeness = runpy.run_path(str(EXAMPLES / "contrastive.py"))["closeness"]
    vectors = jax.ShapeDtypeStruct((2, 3), "float32")
    assert "precision = [HIGHEST, HIGHEST]" in jax.jit(closeness).lower(vectors, vectors).as_text()


@pytest.mark.parametrize("name", NAMES)
def test_help(run, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    assert {"--seed", "--steps", "--plot"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [(name, ["--steps", 0], "--steps must be at least") for name in NAMES]
    + [("hindsight", ["--bits", 0], "--bits must be at least")]
    + [
        (name, ["--env", env], message)
        for name in ("dqn", "rainbow", "gymnasium_dqn")
        for env, message in [("Cartpole", "one of .*CartPole-v1"), ("Pendulum-v1", "have discrete")]
    ],
)
def test_bad_arguments(run, capsys, name, args, message):
    with pytest.raises(SystemExit, match="2"):
        run(name, *args)
    assert re.search(message, capsys.readouterr().err)
