"""Task options, and the built-in tasks' keyword arguments and `info` compared with Gymnasium's."""

import dataclasses
import inspect

import gymnasium
import numpy as np
import pytest

import mjx_rwtq
import rwtq_envs
from mjx_rwtq import InputError
from mjx_rwtq.evaluation.evaluator import GymnasiumEvaluator, make_gymnasium_env
from mjx_rwtq.evaluation.workers import WorkerPoolEvaluator
from mjx_rwtq.user_code.source import TaskSource
from rwtq_envs.planar import Hopper
from support import Slider, write_cart

GYMNASIUM_TASKS = [
    task for task, entry in rwtq_envs.CATALOG.items() if entry.in_gymnasium and not entry.levels
]
QUICK_TASKS = ("Hopper-v4", "Ant-v5", "Reacher-v5")
MODIFIED_RANGES = {
    "contact_force_range": [-0.5, 2],
    "contact_cost_range": [0.01, 0.02],
    "impact_cost_range": [0.01, 0.02],
}


def get_gymnasium_defaults(task):
    parameters = inspect.signature(type(make_gymnasium_env(task).unwrapped)).parameters
    return {
        name: p.default for name, p in parameters.items() if name not in ("kwargs", "default_camera_config")
    }


def modify_default(name, default):
    if isinstance(default, tuple):  # A narrower range, so that some steps are unhealthy.
        return MODIFIED_RANGES.get(name, [default[0] + 0.15, default[1]])
    if isinstance(default, bool):
        return not default
    return default + 1 if name in ("frame_skip", "main_body") else 1.5 * default


@pytest.mark.parametrize("task", GYMNASIUM_TASKS)
def test_default_options_match_gymnasium(task):
    actual = rwtq_envs.get_task_class(task).default_options()
    actual |= {"main_body": 1} if "main_body" in actual else {}
    assert actual == get_gymnasium_defaults(task) | {
        "max_episode_steps": gymnasium.spec(task).max_episode_steps
    }


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[pytest.mark.slow] * (t not in QUICK_TASKS)) for t in GYMNASIUM_TASKS]
)
def test_options_and_info_match_gymnasium(task):
    defaults = get_gymnasium_defaults(task)
    options = {
        name: modify_default(name, defaults[name])
        for name in defaults.keys() - {"xml_file", "uph_cost_weight"}
    }
    if task.endswith("v4"):  # v4 tests the default value of this option, and v5 the other.
        del options["exclude_current_positions_from_observation"]
    if task.startswith("Walker2d"):
        del options["terminate_when_unhealthy"]
    envs, env = mjx_rwtq.make_vec(task, 1, "mujoco", **options), make_gymnasium_env(task, **options)
    assert {name for name in envs.reset(seed=0)[1] if name[0] != "_"} == env.reset(seed=0)[1].keys()
    reference = env.unwrapped
    qpos, qvel = np.float32(reference.data.qpos), np.float32(reference.data.qvel)
    qpos[0] += 2 * hasattr(rwtq_envs.get_task_class(task), "floor_axes")
    reference.set_state(qpos, qvel), envs.set_state(qpos[None], qvel[None])
    env.action_space.seed(0)
    for _ in range(30):
        action = env.action_space.sample()
        (*actual, actual_info), (*expected, info) = envs.step(action[None]), env.step(action)
        assert actual_info.keys() == {prefix + name for name in info for prefix in ("", "_")}
        pairs = zip([*actual, *map(actual_info.get, info)], [*expected, *info.values()], strict=True)
        for batch, value in pairs:
            np.testing.assert_allclose(batch[0], value, rtol=1e-4, atol=2e-4)
        if expected[2]:
            break


class ConstantReward(Slider):
    def __init__(self, weight=1, repeats: int = 1):
        self.weight = weight * repeats

    def reward(self, before, data, action):
        return self.weight


class HopperSubclass(Hopper):
    def __init__(self, load=0.0, **options):
        super().__init__(**options)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Hopper-v5", {"ctrl_cost": 1}, "did you mean 'ctrl_cost_weight'"),
        ("Hopper-v5", {"ctrl_cost_weight": "high"}, "ctrl_cost_weight must be a number"),
        ("Hopper-v5", {"ctrl_cost_weight": np.inf}, "must be finite"),
        ("Hopper-v5", {"terminate_when_unhealthy": 0}, "true or false"),
        ("Hopper-v5", {"healthy_z_range": [2, 1]}, "low <= high"),
        ("Hopper-v5", {"healthy_z_range": 1}, "a list such as"),
        ("Hopper-v5", {"frame_skip": 2.5}, "must be an integer"),
        ("Hopper-v5", {"frame_skip": 0}, "from 1 to"),
        ("Hopper-v5", {"xml_file": "./other.xml"}, "xml_file cannot be changed.*model_file"),
        ("Hopper-v5", {"width": 64}, "only rendering"),
        ("Hopper-v4", {"frame_skip": 2}, "unknown option of Hopper-v4"),
        ("Ant-v5", {"main_body": "tail"}, "one of world, torso"),
        ("brax:hopper", {"ctrl_cost": 1}, "did you mean 'ctrl_cost_weight'"),
        (Slider, {"weight": 1}, "Slider takes no options"),
        (ConstantReward, {"weights": 1}, "did you mean 'weight'"),
        (ConstantReward, {"repeats": 0.5}, "must be an integer"),
        (HopperSubclass, {"load": 1, "healthy_rewards": 1}, "did you mean 'healthy_reward'"),
    ],
)
def test_invalid_option_is_rejected_by_name(task, options, message):
    with pytest.raises(InputError, match=message):
        mjx_rwtq.check(task, options=options)


def test_user_task_receives_options():
    envs = mjx_rwtq.make_vec(ConstantReward, 1, "mujoco", weight=0.25, repeats=2)
    envs.reset(seed=0)
    assert envs.step([[0]])[1] == [0.5]
    assert TaskSource.from_name(HopperSubclass, {"load": 1, "healthy_reward": 3}).task.healthy_reward == 3


@pytest.mark.slow
def test_check_command_applies_options(cli, tmp_path):
    init = "    def __init__(self, steps=30):\n        self.episode_steps = steps\n\n    def reset"
    task = write_cart(tmp_path, ("    def reset", init))
    report = cli("check", task, "--option", "steps=7", "--physics", "mujoco", "--num-envs", 4, "--json").json
    assert (report["episode_steps"], report["options"]) == (7, {"steps": 7})


@pytest.mark.slow
def test_suite_fingerprint_covers_options():
    sources = [TaskSource.from_name("brax:hopper", {"healthy_reward": value}) for value in (2, 2.0, 3)]
    assert [source.describe_changes(sources[0].fingerprint) for source in sources] == ["", "", "code"]
    assert sources[2].task.env._healthy_reward == 3


def test_humanoid_simplify_keeps_floor_contacts_if_it_can_lie_down():
    for options in {"terminate_when_unhealthy": False}, {"healthy_z_range": (0.1, 2)}:
        task = rwtq_envs.load("Humanoid-v5", **options)
        assert task.simplify(task.spec()) == "the Euler integrator instead of RK4"


def test_evaluate_and_play_use_options_of_policy(small_run, tmp_path):
    policy, options = mjx_rwtq.load_policy(small_run), {"max_episode_steps": 2}
    policy = dataclasses.replace(policy, metadata=policy.metadata | {"task_options": options})
    task = policy.metadata["task"]
    assert mjx_rwtq.evaluate(policy, episodes=2)["lengths"] == [2, 2]
    assert mjx_rwtq.play(policy, tmp_path / "pole.html")["length"] == 2
    workers = WorkerPoolEvaluator(task, 2, first_seed=0, worker_count=1, options=options)
    try:
        assert workers.evaluate(policy) == GymnasiumEvaluator(task, 2, 0, options).evaluate(policy)
    finally:
        workers.close()
    policy.metadata["task_options"] = {"xml_file": "./anything.xml"}
    with pytest.raises(InputError, match="xml_file cannot be changed"):
        mjx_rwtq.evaluate(policy)
