import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Episodes, Step, Tape, Windows
from jaxreplay.sequences import advantages, associative_scan, discounted_returns, pack, segments

KEY = jax.random.key(0)
GAMMA, LAMBDA = 0.9, 0.7


def looped(steps, value, next_value, mask):
    """Returns and advantages as forward sums from each step, in float64."""
    returns, advantage = np.zeros((2, *steps.reward.shape))
    for start in np.flatnonzero(mask):
        discount = 1.0
        for t in range(start, len(mask)):
            c = 0.0 if steps.terminated[t] else GAMMA * steps.continuation[t]
            returns[start] += discount * steps.reward[t]
            error = steps.reward[t] + c * next_value[t] - value[t]
            advantage[start] += discount * LAMBDA ** (t - start) * error
            discount = discount * c
            stops = t + 1 == len(mask) or steps.first[t + 1] or not mask[t + 1]
            if stops or steps.terminated[t] or steps.truncated[t]:
                break
        returns[start] += discount * next_value[t]
    return returns, advantage


def both(steps, value, next_value, mask, gamma=GAMMA):
    return (
        discounted_returns(steps, next_value, mask, gamma=gamma),
        advantages(steps, value, next_value, mask, gamma=gamma, lambda_=LAMBDA),
    )


@pytest.mark.parametrize(
    ("length", "reward", "continuation"),
    [(1, (), ()), (13, (), ()), (4, (4,), ()), (3, (3, 2), (2,))],
)
def test_returns_and_advantages_match_loops(strict, length, reward, continuation):
    rng, rows = np.random.default_rng(0), (40, length)
    terminated, truncated, first, padding = rng.random((4, *rows)) < 0.12
    reward, value, next_value = rng.normal(size=(3, *rows, *reward)).astype(np.float32)
    continuation = rng.choice(np.float32([0, 0.5, 1, 1]), (*rows, *continuation))
    steps = Step(None, None, reward, terminated, truncated, None, first, continuation)
    inputs = (steps, value, next_value, ~padding)
    got = jax.jit(jax.vmap(both))(*inputs)
    expected = [looped(*jax.tree.map(lambda x, i=i: x[i], inputs)) for i in range(rows[0])]
    np.testing.assert_allclose(np.stack(got, 1), expected, atol=1e-5)


@pytest.mark.slow
def test_a_tape_bootstraps_at_truncations_and_at_its_cut_off_end():
    buffer = Buffer(8, view=Tape(5), return_to_go=0.5)
    steps = Step(obs=[0, 1, 2], reward=[1.0, 2.0, 4.0], truncated=[False, False, True])
    tape = buffer.sample(buffer.extend(buffer.init(Step(0, reward=0.0)), steps), KEY, 1)
    returns = jax.jit(jax.vmap(functools.partial(discounted_returns, gamma=0.5)))
    assert tape.return_to_go.tolist() == [[3, 4, 4, 3, 4]]
    assert returns(tape.data).tolist() == [[3, 4, 4, 2, 2]]
    assert returns(tape.data, jnp.full((1, 5), 8.0)).tolist() == [[4, 6, 8, 4, 6]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
def test_narrow_rewards_are_summed_in_float32(strict, dtype):
    total = discounted_returns(Step(None, reward=jnp.full(3, 1, dtype)), gamma=0.999)
    assert total.dtype == jnp.float32
    np.testing.assert_allclose(total, [2.997001, 1.999, 1], rtol=1e-6)


def test_a_long_sum_with_gamma_near_one_stays_accurate():
    returns = jax.jit(functools.partial(discounted_returns, gamma=0.9999))
    got = returns(Step(None, reward=np.ones(2**14, np.float32)))
    np.testing.assert_allclose(got, (1 - 0.9999 ** np.arange(2**14, 0, -1)) / 1e-4, rtol=1e-5)


def test_nothing_leaks_across_a_reset_in_values_or_gradients():
    t = np.arange(8)
    own = (t >= 2) & (t < 6)

    @jax.jit
    def results(floats, terminated, mask):
        def loss(floats, gamma):
            reward, continuation, value, next_value = floats
            steps = Step(None, None, reward, terminated, None, None, t == 6, continuation)
            return sum(x[2:6].sum() for x in both(steps, value, next_value, mask, gamma))

        total, (by_step, by_gamma) = jax.value_and_grad(loss, (0, 1))(floats, GAMMA)
        return total, by_step[:, 2:6], by_gamma

    clean = np.random.default_rng(0).random((4, 8), np.float32)
    for poison in (np.nan, np.inf):
        dirty = np.where(own, clean, poison)
        # Gamma belongs to the poisoned episodes too, so only padding leaves its gradient finite.
        for mask, compared in ((t >= 0, 2), (own, 3)):
            got, expected = (results(x, t == 1, mask)[:compared] for x in (dirty, clean))
            jax.tree.map(np.testing.assert_array_equal, got, expected)

    dirty = clean.copy()
    dirty[[1, 3], 5] = np.nan  # What follows a termination is never read.
    got, expected = (results(x, t % 4 == 1, t >= 0) for x in (dirty, clean))
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def test_gradients_are_those_of_the_recurrence():
    def total(reward, continuation, next_value, gamma):
        steps = Step(None, reward=reward, continuation=continuation)
        return discounted_returns(steps, next_value, gamma=gamma)[0]

    def written_out(r, c, v, gamma):
        return r[0] + gamma * c[0] * (r[1] + gamma * c[1] * (r[2] + gamma * c[2] * v[2]))

    got, expected = (jax.jit(jax.grad(f, (0, 1, 2, 3))) for f in (total, written_out))
    for continuation in ([1, 0.5, 1], [0.5, 0, 1]):  # A factor of 0 has a gradient too.
        args = (*np.float32([[1, 2, 4], continuation, [3, 5, 7]]), 0.5)
        jax.tree.map(np.testing.assert_allclose, got(*args), expected(*args))


@pytest.mark.parametrize("length", [1, 11])
def test_a_scan_keeps_the_order_of_a_product_that_does_not_commute(strict, length):
    def combine(earlier, later):
        return {"m": later["m"] @ earlier["m"], "any": earlier["any"] | later["any"]}

    rng = np.random.default_rng(0)
    elements = {
        "m": rng.integers(-2, 3, (20, length, 2, 2), np.int32),
        "any": rng.random((20, length)) < 0.2,
    }
    first = rng.random((20, length)) < 0.2
    got = jax.jit(jax.vmap(functools.partial(associative_scan, combine)))(elements, first)
    for row, t in np.ndindex(first.shape):
        x = {name: leaf[row, t] for name, leaf in elements.items()}
        y = x if t == 0 or first[row, t] else combine(y, x)  # noqa: F821 (set at t == 0)
        assert all(np.array_equal(np.asarray(got[name])[row, t], y[name]) for name in y)


def test_a_scan_is_parallel():
    program = jax.make_jaxpr(lambda x: associative_scan(jnp.add, x, x == 0))(jnp.ones(64))
    assert "scan[" not in str(program) and "while[" not in str(program)


VIEWS = (Tape(9), Windows(9, episodes="pad"), Windows(9, episodes="cross"))


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS)
def test_segments_match_a_loop(strict, view):
    buffer, t = Buffer(24, view=VIEWS, return_to_go=0.5), np.arange(20)
    steps = Step(t + 1, reward=np.float32(t), terminated=np.isin(t, [0, 3, 7, 14, 19]))
    state = buffer.extend(buffer.init(Step(0, reward=0.0)), steps)
    sample = jax.device_get(buffer.sample(state, KEY, 6, view=view))
    sample = sample._replace(weight=np.float32(np.arange(1, 7)))

    expected = []
    for row, column in np.argwhere(sample.mask):
        if column == 0 or sample.first[row, column] or len(expected[-1][1]) == 3:
            expected.append((row, []))
        expected[-1][1].append(column)

    got, needed = jax.device_get(segments(sample, 3))
    assert needed == len(expected)
    assert got.mask.shape == (54, 3)
    for i, (row, columns) in enumerate(expected):
        assert got.mask[i].tolist() == [k < len(columns) for k in range(3)]
        for new, old in zip(jax.tree.leaves(got), jax.tree.leaves(sample), strict=True):
            if new.ndim == 1:
                assert new[i] == old[row]
            else:
                assert new[i, : len(columns)].tolist() == old[row, columns].tolist()
    assert not got.mask[needed:].any() and not got.weight[needed:].any()
    assert (got.anchor.env[needed:] == -1).all() and (got.id.env[~got.mask] == -1).all()
    assert not got.data.obs[~got.mask].any() and not got.return_to_go[~got.mask].any()

    few, still_needed = jax.device_get(segments(sample, 3, count=2))
    assert still_needed == needed
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y[:2]), few, got)


def test_segments_of_an_empty_sample_of_plain_items():
    buffer = Buffer(4, view=Windows(3))
    sample = buffer.sample(buffer.init({"key": KEY}), KEY, 2)
    got, needed = segments(sample, 2, 4)
    assert needed == 0 and not got.mask.any()
    assert got.data["key"].shape == (4, 2)

    with pytest.raises(ValueError, match="time_major"):
        segments(sample.time_major(), 2)
    with pytest.raises(ValueError, match="length must be from 1"):
        segments(sample, 0)
    with pytest.raises(TypeError, match="must be a Sample"):
        segments(sample.data, 2)


def test_a_teams_reward_beside_each_agents_continuation():
    steps = Step(None, reward=[4.0, 4.0], continuation=np.array([[1.0, 0.0], [1.0, 0.0]]))
    assert discounted_returns(steps, gamma=0.5).tolist() == [[6, 4], [4, 4]]


def test_bad_input():
    ones, flags = np.ones(3), np.zeros(3, bool)
    steps = Step(None, reward=ones, terminated=flags)
    returns = functools.partial(discounted_returns, gamma=0.5)
    with pytest.raises(TypeError, match="must be a Step"):
        returns(ones)
    with pytest.raises(ValueError, match="steps.reward must have shape"):
        returns(Step(ones))
    with pytest.raises(ValueError, match="steps.terminated .* jax.vmap"):
        returns(jax.tree.map(lambda x: np.stack([x, x]), steps))
    with pytest.raises(ValueError, match="mask"):
        returns(steps, mask=flags[:2])
    with pytest.raises(ValueError, match=r"next_value must have the reward's shape \(3,\)"):
        returns(steps, ones[:, None])
    with pytest.raises(ValueError, match="steps.continuation"):
        returns(steps.replace(continuation=np.ones((2, 3))))
    with pytest.raises(ValueError, match="lambda_ must be from 0 to 1"):
        advantages(steps, ones, ones, gamma=0.5, lambda_=95)
    with pytest.raises(ValueError, match=r"elements\['h'\] has shape \(2,\)"):
        associative_scan(jnp.add, {"h": ones[:2]}, flags)
    with pytest.raises(ValueError, match="combine must return"):
        associative_scan(lambda a, b: jnp.stack([a, b]), ones, flags)


def test_lambda_may_differ_for_each_step():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 9, 2))
    ends, trace = np.arange(9) == 3, rng.random(9)
    trace[[3, 8]] = np.nan  # Nothing follows these steps.
    want = reward + GAMMA * next_value - value
    for t in reversed(range(8)):
        want[t] += 0 if ends[t] else trace[t] * GAMMA * want[t + 1]
    steps = Step(None, reward=reward, truncated=ends)
    got = advantages(steps, value, next_value, gamma=GAMMA, lambda_=trace)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    with pytest.raises(
        ValueError, match=r"lambda_ must be a scalar or of shape \(9,\), got \(8,\)"
    ):
        advantages(steps, value, next_value, gamma=GAMMA, lambda_=trace[1:])


def _episodes(lengths, view):
    """Episode `i` has the observations `100 * i + t`."""
    obs = np.concatenate([100 * i + np.arange(n) for i, n in enumerate(lengths)])
    steps = Step(obs, terminated=np.append(obs[1:] % 100 == 0, True), first=obs % 100 == 0)
    buffer = Buffer(256, view=view)
    padded = jax.tree.map(lambda x: np.resize(x, 256), steps)
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    return buffer, buffer.extend(state, padded, np.arange(256) < len(obs))


@pytest.mark.parametrize("seed", range(6))
def test_pack_is_first_fit_of_the_longest_first(seed):
    buffer, state = _episodes(np.random.default_rng(seed).integers(1, 10, 12), Episodes(9))
    batch = jax.device_get(buffer.read(state, buffer.epoch(state, KEY, 14)))
    batch = jax.tree.map(lambda x: x[0], batch)  # Its last two rows are masked.
    rows, left_over = [[] for _ in range(5)], []
    for i in sorted(range(14), key=lambda i: -batch.mask[i].sum()):
        steps = [(i, x) for x in batch.data.obs[i][batch.mask[i]].tolist()]
        if (row := next((x for x in rows if len(x) + len(steps) <= 8), None)) is None:
            left_over.append(i)
        else:
            row += steps
    want = np.array([row + [(-1, 0)] * (8 - len(row)) for row in rows])
    tape, source, no_room = jax.device_get(pack(batch, 8, 5))
    np.testing.assert_array_equal(np.stack([source, tape.data.obs], -1), want)
    assert np.flatnonzero(no_room).tolist() == sorted(left_over)
    assert (tape.mask == (source >= 0)).all() and (tape.weight == tape.mask[:, 0]).all()
    assert (tape.first == tape.data.first).all() and (tape.timestep == tape.data.obs % 100).all()
    assert not tape.data.truncated.any()


def test_pack_keeps_parts_of_episodes_apart():
    buffer, state = _episodes([9], Episodes(3, start="uniform"))
    tape, *_ = pack(buffer.sample(state, KEY, 8), 6, 4)
    assert (tape.first == (np.arange(6) % 3 == 0)).all() and (tape.first == tape.data.first).all()
    assert ((tape.data.terminated ^ tape.data.truncated) == (np.arange(6) % 3 == 2)).all()
    with pytest.raises(ValueError, match="pack needs rows"):
        pack(buffer.contents(state), 6, 4)


@pytest.mark.slow
@pytest.mark.parametrize("length", [8, 100])
def test_pack_leaves_little_padding(length):
    buffer, state = _episodes([1], Episodes(length))
    batch = buffer.sample(state, KEY, 48)
    masks = np.arange(length) < np.random.default_rng(0).integers(1, length + 1, (20, 48, 1))
    tapes, _, left_over = jax.vmap(lambda mask: pack(batch._replace(mask=mask), length, 16))(masks)
    assert left_over.any(1).all() and tapes.mask.mean() > 0.9
