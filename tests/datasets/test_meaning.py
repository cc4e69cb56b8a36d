"""What names, rows and ends mean, and what is ambiguous. Each answer offered is followed."""

import jax
import numpy as np
import pytest

from jaxreplay import StepId, Transitions, datasets
from tests.datasets.toy import assert_same, held

pytestmark = pytest.mark.filterwarnings("error")

# A time limit after three steps, and a termination after two more.
BARE = {"obs": [0.0, 1, 2, 10, 11], "action": [1] * 5, "reward": [1.0] * 5}
STEPS = BARE | {"next_obs": [1.0, 2, 3, 11, 12]}
TERMINATED, TRUNCATED, DONE = np.array([[0, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 1, 0, 1]])


def steps_of(data, **options):
    return held(*datasets.load(data, **options))


def ends(data, **options):
    """A letter for each step: it goes on (-), terminates (T) or is truncated (L)."""
    steps = steps_of(data, **options)
    return "".join("-TL"[i] for i in steps.terminated + 2 * steps.truncated)


def discounts(data, **options):
    buffer, state = datasets.load(data, view=Transitions(gamma=1.0), **options)
    count = int(buffer.size(state))
    return buffer.read(state, StepId([0] * count, np.arange(count))).data.discount.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"masks": 1 - TERMINATED, "dones_float": DONE},
        {"masks": 1 - TERMINATED, "dones": DONE},
        {"masks": 1 - TERMINATED, "terminals": DONE},
        {"not_done": 1 - TERMINATED},
        {"is_terminal": TERMINATED},
        {"terminateds": TERMINATED, "truncateds": TRUNCATED},
    ],
    ids=" ".join,
)
def test_only_the_termination_stops_the_bootstrap(flags):
    assert ends(STEPS | flags) == "--L-T"
    assert discounts(STEPS | flags, fields={"extras": None}) == [1, 1, 1, 1, 0]
    assert steps_of(STEPS | flags).extras.keys() == flags.keys() - {"dones", "terminals"}


def test_a_mask_of_0_inside_an_episode_is_a_continuation():
    data = STEPS | {"masks": [1, 0, 1, 0, 0], "terminals": DONE}
    assert ends(data) == "--L-T"
    assert discounts(data) == [1, 0, 1, 0, 0]
    halved = data | {"own": [0.5] * 5}
    assert discounts(halved, fields={"continuation": "own"}) == [0.5, 0, 0.5, 0, 0]


def test_a_mask_of_0_ends_the_episode_if_nothing_else_could():
    assert ends(BARE | {"masks": [0, 1, 1, 1, 1]}, time_limit=3, jumps="keep") == "T--LL"


def test_masks_of_ones_beside_terminals_may_be_padding():
    data = STEPS | {"masks": np.ones(5), "terminals": DONE}
    with pytest.raises(ValueError, match="fields={'alive': 'masks'}.*fields={'alive': None}"):
        datasets.load(data)
    assert ends(data, fields={"alive": "masks"}) == "--L-L"
    assert ends(data, fields={"alive": None}) == "--T-T"


def test_flags_that_say_everything_outrank_masks():
    data = STEPS | {"terminals": TERMINATED, "timeouts": TRUNCATED}
    for masks in (1 - TERMINATED, 1 - DONE, np.eye(5), np.full(5, 0.5)):
        assert ends(data | {"masks": masks}) == "--L-T"
    with pytest.raises(ValueError, match="'masks' is 0 at 2 steps, but .* 1 terminate"):
        datasets.load(data | {"masks": [0, 1, 0, 1, 1]})
    assert ends(STEPS | {"dones": DONE, "masks": 1 - DONE}, time_limit=3) == "--L-T"
    assert ends(STEPS | {"terminals": TERMINATED, "masks": 1 - DONE}) == "--L-T"
    with pytest.raises(ValueError, match="fields={'truncated': 'dones'}"):
        datasets.load(STEPS | {"dones": DONE, "masks": np.ones(5)})


OGBENCH = {"observations": [0.0, 1, 2, 10, 11, 12], "actions": [1, 2, 3, 4, 5, 6]}


@pytest.mark.parametrize(
    "terminals", [[0, 0, 1, 0, 0, 1], [0, 1, 1, 0, 1, 1]], ids=["file", "compact"]
)
def test_a_last_row_may_hold_only_the_final_observation(terminals):
    data = OGBENCH | {"terminals": terminals}
    with pytest.raises(ValueError, match="rows='final'.*time_limit="):
        datasets.load(data)
    steps = steps_of(data, rows="final")
    assert_same((steps.obs, steps.action), (np.array([0, 1, 10, 11]), np.array([1, 2, 4, 5])))
    assert steps.next_obs.tolist() == [1, 2, 11, 12]
    assert ends(data, rows="final") == "-L-L"
    assert ends(data, rows="final", fields={"terminated": "terminals"}) == "-T-T"


def test_terminals_that_end_every_trajectory_are_refused():
    data = OGBENCH | {"next_observations": [1.0, 2, 3, 11, 12, 13], "terminals": [0, 0, 1] * 2}
    with pytest.raises(ValueError, match="after 3 steps.*fields={'truncated': 'terminals'}"):
        datasets.load(data)
    assert ends(data, fields={"truncated": "terminals"}) == "--L--L"
    assert ends(data, fields={"terminated": "terminals"}) == "--T--T"


EXORL = {"observation": [0.0, 1, 2, 3], "action": [0, 1, 2, 3], "reward": [0.0, 0, 0, 9]}


@pytest.mark.parametrize("wrap", [dict, lambda x: [x]], ids=["flat", "episodes"])
@pytest.mark.parametrize("sign", [{"discount": np.ones((4, 1))}, {"is_first": [1, 0, 0, 0]}])
def test_a_first_row_may_be_the_reset(sign, wrap):
    with pytest.raises(ValueError, match="rows='arrival'"):
        datasets.load(wrap(EXORL | sign))
    steps = steps_of(wrap(EXORL | sign), rows="arrival", fields={"extras": None})
    assert [x.tolist() for x in steps[:3]] == [[0, 1, 2], [1, 2, 3], [0, 0, 9]]
    assert steps.next_obs.tolist() == [1, 2, 3]


def test_a_time_limit_does_not_say_what_a_row_is():
    data = EXORL | {"discount": np.ones(4)}
    with pytest.raises(ValueError, match="rows='arrival'.*rows='departure'"):
        datasets.load(data, time_limit=4)
    assert ends(data, time_limit=4, rows="departure") == "---L"


def test_a_discount_of_0_is_not_lost_silently():
    data = [EXORL | {"discount": [1, 1, 1, 0]}]
    with pytest.raises(ValueError, match="fields={'alive': 'discount'}"):
        datasets.load(data, rows="arrival")
    assert ends(data, rows="arrival", fields={"alive": "discount"}) == "--T"
    assert discounts(data, rows="arrival", fields={"continuation": "discount"}) == [1, 1, 0]


def test_a_time_limit_counts_steps_and_not_rows():
    data = OGBENCH | {"terminals": [0, 0, 0, 0, 0, 1]}
    steps = steps_of(data, rows="arrival", time_limit=2)
    assert (steps.obs.tolist(), steps.action.tolist()) == ([0, 1, 10, 11], [2, 3, 5, 6])
    with pytest.raises(ValueError, match="neither timeouts"):
        datasets.load(OGBENCH | {"terminals": [0, 0, 1, 0, 0, 0]}, rows="arrival")


ROLLOUT = {"obs": np.arange(36.0).reshape(6, 3, 2), "reward": np.ones((6, 3))}


def test_a_rollout_is_told_from_a_team_by_axes():
    data = ROLLOUT | {"timeouts": np.zeros((6, 3))}
    with pytest.raises(ValueError, match=r"\[6, 3\].*axes='TE'.*axes='T'"):
        datasets.load(data)
    assert steps_of(data, axes="T").obs.shape == (6, 3, 2)
    for unsettled in (ROLLOUT, ROLLOUT | {"terminals": np.eye(6, 3), "timeouts": np.eye(6, 3)}):
        with pytest.raises(ValueError, match="axes='TE'"):
            datasets.load(unsettled)
    buffer, state = datasets.load(ROLLOUT, axes="TE")
    assert (buffer.num_envs, buffer.stats(state).truncations) == (3, 3)
    assert_same(np.asarray(buffer.contents(state).data.obs), ROLLOUT["obs"])


def test_the_dones_of_a_rollout_need_their_kind():
    data = ROLLOUT | {"dones": np.eye(6, 3), "action": np.ones((6, 3)), "seed": np.arange(6)}
    with pytest.raises(ValueError, match="fields={'truncated': 'dones'}"):
        datasets.load(data, axes="TE")
    with pytest.warns(UserWarning, match="without the axis of 3 envs"):
        buffer, state = datasets.load(data, axes="TE", fields={"terminated": "dones"})
    assert buffer.stats(state).terminations == 3


def test_the_observation_after_a_rollout_is_no_final_one_at_a_time_limit():
    data = ROLLOUT | {"obs": np.arange(42.0).reshape(7, 3, 2)}
    buffer, state = datasets.load(data, axes="TE")
    assert_same(np.asarray(buffer.contents(state).data.next_obs), data["obs"][1:])
    for name in ("episode_starts", "timeouts"):
        with pytest.raises(ValueError, match="reset.*fields={'next_obs': None}"):
            datasets.load(data | {name: np.eye(6, 3)}, axes="TE")
    data["timeouts"] = np.eye(6, 3)
    buffer, state = datasets.load(data, axes="TE", fields={"next_obs": None})
    assert buffer.stats(state).truncations == 6


def test_an_episode_that_starts_before_the_limit_follows_a_termination():
    data = {"obs": np.arange(8.0), "episode_starts": [1, 0, 0, 1, 0, 1, 0, 0]}
    with pytest.raises(ValueError, match="time_limit=steps .the longest has 3"):
        datasets.load(data)
    assert ends(data, time_limit=3) == "--L-T--L"
    assert ends(data, fields={"terminated": None}) == "--L-L--L"


ANTMAZE = {"obs": [0.0, 1, 2, 3, 4, 10, 11, 12], "terminals": [0, 0, 1, 1, 1, 0, 0, 0]}
ANTMAZE |= {"rewards": [0.0, 0, 1, 1, 1, 0, 0, 0], "timeouts": np.arange(8) == 7}


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"next_obs": [1.0, 2, 3, 4, 5, 11, 12, 13]}])
def test_terminals_that_stay_set_stop_the_bootstrap_and_the_last_ends_the_episode(more):
    data = ANTMAZE | more
    with pytest.raises(ValueError, match="consecutive rows.*fields={'terminated': None}"):
        datasets.load(data)
    assert ends(data, fields={"terminated": None}) == "----T--L"
    assert discounts(data, fields={"terminated": None})[:7] == [1, 1, 0, 0, 0, 1, 1]
    assert ends(data, fields={"terminated": "terminals"}) == "--TTT--L"
    assert steps_of(data, skip="terminals").continuation is None


def test_an_episode_goes_on_after_its_goal_if_next_obs_shows_it():
    data = ANTMAZE | {"obs": np.arange(8.0), "next_obs": np.arange(1.0, 9)}
    assert ends(data, fields={"terminated": None}) == "-------L"
    assert discounts(data, fields={"terminated": None}) == [1, 1, 0, 0, 0, 1, 1, 1]


def test_flags_may_mark_every_end():
    data = {"obs": [0.0, 1, 2, 3, 20, 21, 22, 23], "terminals": [0, 0, 0, 1] * 2}
    assert ends(data, fields={"truncated": None}) == "---T---T"
    assert ends(data, time_limit=3) == "--LT--LT"


@pytest.mark.parametrize("data", [BARE | {"timeouts": DONE}, BARE | {"dones": DONE}, STEPS])
def test_a_time_limit_below_the_marked_ends_gets_a_warning(data):
    with pytest.warns(UserWarning, match="time_limit=2 truncated episodes at 1 steps"):
        assert ends(data, time_limit=2)[1] == "L"


@pytest.mark.slow
@pytest.mark.parametrize("early", [[0, 1, 1, 1, 0, 0], [0, 1, 0, 0, 0, 0]], ids=["stays", "once"])
def test_a_team_ends_when_all_its_agents_have(early):
    terminals = np.array([early, [0, 0, 0, 1, 0, 0]]).T
    obs = np.arange(12.0).reshape(6, 2)
    data = {"obs": obs, "reward": np.ones((6, 2)), "next_obs": obs + 2, "terminals": terminals}
    assert ends(data, axes="T") == "---T-L"
    assert discounts(data, axes="T") == [[1, 1], [0, 1], [0, 1], [0, 0], [1, 1], [1, 1]]
    assert steps_of(data | {"reward": np.ones(6)}, axes="T").continuation is None


def test_agents_that_last_to_the_time_limit_go_on_bootstrapping():
    obs = np.arange(12.0).reshape(6, 2)
    dones = np.array([[0, 1, 1, 1, 0, 1], [0, 0, 0, 1, 0, 1]]).T
    data = {"obs": obs, "reward": np.ones((6, 2)), "next_obs": obs + 2, "dones": dones}
    want = [[1, 1], [0, 1], [0, 1], [0, 1], [1, 1], [0, 0]]
    assert discounts(data, axes="T", time_limit=4) == want


@pytest.mark.parametrize("data", [BARE, STEPS], ids=["bare", "with next_obs"])
def test_success_that_stays_set_does_not_split_an_episode(data):
    data = jax.tree.map(np.array, data, is_leaf=lambda x: isinstance(x, list))
    data["terminated"] = np.array([0, 1, 1, 0, 0])
    episodes = [{name: x[rows] for name, x in data.items()} for rows in (slice(3), slice(3, 5))]
    assert ends(episodes) == "--T-L"
    assert steps_of(episodes).continuation.tolist() == [1, 0, 0, 1, 1]


def test_parts_that_hold_several_episodes_need_their_time_limits():
    parts = [BARE | {"terminals": [0, 1, 0, 0, 0]}]
    with pytest.raises(ValueError, match="neither timeouts"):
        datasets.load(parts)
    assert ends([parts[0] | {"timeouts": TRUNCATED}]) == "-TL-L"


def test_terminals_count_only_at_the_episode_terminals():
    data = BARE | {"terminals": [0, 0, 0, 1, 1], "episode_terminals": DONE}
    assert ends(data) == "--L-T"
    assert ends(data, fields={"terminated": "terminals"}) == "--LTT"


def test_ids_end_episodes():
    data = BARE | {"run": [7, 7, 7, 2, 2]}
    assert ends(data, fields={"episode": "run"}) == "--L-L"
    with pytest.raises(ValueError, match="'run' should hold one id.*Sort"):
        datasets.load(data | {"run": [7, 2, 7, 2, 7]}, fields={"episode": "run"})


def test_a_list_of_names_gives_a_dict():
    data = {"obs_a": [0.0, 1, 2], "obs_b": {"c": [5, 6, 7]}, "act": [0, 1], "state": [3, 4, 5]}
    with pytest.raises(ValueError, match=r"fields={'obs': \['obs_a', 'obs_b'\]}"):
        datasets.load([data], skip="state")
    steps = jax.tree.map(np.ndarray.tolist, steps_of([data], fields={"obs": ["obs_a", "obs_b"]}))
    assert steps.next_obs == {"obs_a": [1, 2], "obs_b": {"c": [6, 7]}}
    assert steps.extras == {"state": [3, 4], "next_state": [4, 5]}
    flat = {"a": [0, 1], "next_a": [1, 2], "b": [5, 6], "next_b": [6, 7]}
    assert steps_of(flat, fields={"obs": ["a", "b"]}).next_obs["b"].tolist() == [6, 7]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (STEPS, {"rows": "last"}, "rows must be one of"),
        (STEPS, {"axes": "te"}, "axes must be one of"),
        (STEPS, {"axes": "TE"}, "needs a time and an env axis"),
        (STEPS, {"axes": "ET"}, "needs a time and an env axis"),
        ([ROLLOUT], {"axes": "TE"}, "comes in episodes"),
        (STEPS, {"rows": "final"}, "fields={'next_obs': None}"),
        ([{"obs": [0]}], {"rows": "arrival"}, "a step takes two rows"),
        (STEPS, {"fields": {"reward": ["reward"]}}, "reward is one array"),
        (STEPS, {"fields": {"obs": []}}, r"names \[\]"),
        ([], {}, "no steps"),
        ([BARE, BARE | {"reward": [1.0]}], {}, "'reward': 1} in episode 1"),
        ([BARE, {"obs": [0, 1]}], {}, "'action': 0.* in episode 1"),
        ([BARE, BARE | {"obs": np.eye(5)}], {}, "'obs' is missing or differently shaped"),
        (BARE | {"obs": [[0], [1, 2]]}, {}, "'obs' is not an array"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(data, **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["a.npz"], {}, "item 0 is a str"),
        (STEPS, {"progress": "yes"}, "progress must"),
        (STEPS, {"time_limit": 2.5}, "time_limit must"),
        (STEPS, {"device": "cpu"}, "device must"),
    ],
)
def test_a_wrong_type_is_named(data, options, message):
    with pytest.raises(TypeError, match=message):
        datasets.load(data, **options)
