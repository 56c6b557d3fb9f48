"""Default hyperparameters: what a device, an algorithm and a task may change."""

import pytest

import rwtq_envs
from mjx_rwtq import InputError
from mjx_rwtq.config import defaults, toml_file
from mjx_rwtq.config.identifiers import ALGORITHMS
from support import GYMNASIUM_TASKS, make_settings, resolve_settings, write_cart

SIZES = {"num_envs", "batch_size", "actor_layers", "critic_layers", "update_ratio"}
parametrize_tasks = pytest.mark.parametrize("task", GYMNASIUM_TASKS)


def get_algorithms(task):
    """Return the model-free algorithms for `task`, which share their defaults."""
    algorithms = (algo for algo in ALGORITHMS.values() if not algo.is_model_based)
    return [algo for algo in algorithms if (algo.family == "dqn") == ("Discrete" in task)]


def test_device_changes_only_sizes_of_model_based_run():
    differences = find_differences(
        *(make_settings("Ant-v5", device, algo="mb-rwtq") for device in ("cpu", "gpu"))
    )
    assert differences <= SIZES | {"buffer_size", "warmup_steps", "model_layers", "model_batch_size"}


def find_differences(one, other):
    one, other = one.get_used_values(), other.get_used_values()
    return {name for name in one.keys() & other.keys() if one[name] != other[name]}


def write_cart_with_settings(directory, settings):
    return write_cart(directory, ("    frame_skip = 5", f"    settings = {settings}\n    frame_skip = 5"))


@parametrize_tasks
def test_device_changes_only_sizes(task):
    for algo in get_algorithms(task):
        assert (
            find_differences(*(make_settings(task, device, algo=algo) for device in ("cpu", "gpu"))) <= SIZES
        )


@parametrize_tasks
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_algorithm_changes_only_its_defining_settings(task, device):
    first, *others = (make_settings(task, device, algo=algo) for algo in get_algorithms(task))
    for other in others:
        assert find_differences(first, other) <= {"algo", *other.algo.defaults}


@parametrize_tasks
def test_builtin_task_sets_at_most_three_hyperparameters(task):
    assert len(rwtq_envs.load(task).settings.keys() - {"steps"}) <= 3


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({"dt": 0.01}, {"gamma": 0.995, "n_step": 8, "longest_hold": 32, "batch_size": None}),
        ({"dt": 0.02}, {"gamma": 0.99, "n_step": 4, "longest_hold": 16}),
        ({"dt": 1.0}, {"gamma": 0.99, "n_step": 1, "longest_hold": 1}),
        ({"dt": 0.01, "can_terminate": True}, {"gamma": 0.99, "n_step": 3, "batch_size": 128}),
        ({"episode_steps": 250}, {"gamma": 0.98}),
        ({"episode_steps": 1}, {"gamma": 0.95}),
        ({"action_size": 1}, {"actor_speed": 1, "target_entropy_per_dim": -0.5}),
        ({"action_size": 12}, {"actor_speed": 0.5, "target_entropy_per_dim": -0.25}),
        ({"action_size": 2000}, {"actor_speed": 0.01}),
    ],
    ids=str,
)
def test_default_hyperparameters_by_task(traits, expected):
    actual = defaults.derive_defaults(defaults.TaskTraits(**traits), "cpu")
    assert {name: actual.get(name) for name in expected} == expected


def test_default_gamma_follows_training_episode_length():
    assert make_settings("HalfCheetah-v5").gamma == 1 - 5 / 250


def test_step_budget_changes_no_hyperparameter():
    short, long = make_settings(steps="20k"), make_settings(steps="90M")
    assert find_differences(short, long) == {"steps", "decay_steps"} and long.decay_to == 1


def test_task_settings_override_defaults_and_yield_to_flags(tmp_path):
    task = write_cart_with_settings(
        tmp_path, '{"steps": "2M", "gamma": 0.9, "critic-layers": [32, 16], "save_buffer": False}'
    )
    actual = resolve_settings({"task": task})
    assert (actual.steps, actual.eval_every, actual.gamma, actual.n_step) == (2_000_000, 100_000, 0.9, 1)
    assert (actual.critic_layers, actual.save_buffer) == ((32, 16), False)
    assert resolve_settings({"task": task, "gamma": 0.8}).gamma == 0.8
    assert resolve_settings({"task": task, "max_seconds": 5}).steps is None
    assert resolve_settings({"task": task, "preset": "paper"}).gamma == 0.99

    (tmp_path / "copy.toml").write_text(toml_file.format_config(resolve_settings({"task": task, "tau": 0.5})))
    copied = resolve_settings({"task": "Walker2d-v5"}, config=tmp_path / "copy.toml")
    assert copied == make_settings("Walker2d-v5", tau=0.5)


def test_task_max_seconds_removes_step_limit(tmp_path):
    timed = write_cart_with_settings(tmp_path / "a", '{"max_seconds": 60}')
    assert resolve_settings({"task": timed}).steps is None
    assert resolve_settings({"task": timed, "steps": "1M"}).steps == 1_000_000
    assert resolve_settings({"task": timed, "max_seconds": "none"}).steps == 10_000_000
    both = write_cart_with_settings(tmp_path / "b", '{"max_seconds": 60, "steps": "2M"}')
    assert resolve_settings({"task": both}).steps == 2_000_000


@pytest.mark.parametrize(
    "settings", ['{"normalize_rewards": False}', '{"wandb_project": "My Carts"}', '{"update_ratio": 1 / 3}']
)
def test_run_config_drops_task_settings_for_another_task(tmp_path, settings):
    (tmp_path / "copy.toml").write_text(
        toml_file.format_config(resolve_settings({"task": write_cart_with_settings(tmp_path, settings)}))
    )
    assert resolve_settings({"task": "Walker2d-v5"}, config=tmp_path / "copy.toml") == make_settings(
        "Walker2d-v5"
    )


@pytest.mark.parametrize("name", ["max_seconds", "target_return", "episode_steps"])
def test_run_config_preserves_cleared_task_setting(tmp_path, name):
    task = write_cart_with_settings(tmp_path, {name: 20})
    cleared = resolve_settings({"task": task, name: "none"})
    (tmp_path / "copy.toml").write_text(toml_file.format_config(cleared))
    assert resolve_settings({"task": task}, config=tmp_path / "copy.toml") == cleared


def test_value_network_does_not_affect_td3():
    assert make_settings(algo="td3", value_network=True) == make_settings(algo="td3")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"gama": 0.9}', "Cart.settings: .*gama.*gamma"),
        ('{"gamma": 2}', "Cart.settings: gamma"),
        ('{"preset": "paper"}', "preset cannot be set by a task"),
        ('{"algo": "redq.py:Redq"}', "algo must be a built-in algorithm"),
        ('{"critics": 5}', "critics cannot be set by a task"),
        ("{1: 0.9}", "Cart.settings: .*setting '1'"),
        ("property(lambda self: {}['gamma'])", r"Cart.settings failed at cart.py line 11 \(KeyError"),
        ('["gamma"]', "Cart.settings must be a dictionary"),
    ],
)
def test_task_settings_errors_name_the_setting(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        resolve_settings({"task": write_cart_with_settings(tmp_path, settings)})


@pytest.mark.parametrize(("overrides", "n_step"), [({}, 2), ({"guidance": 0.007}, 3)])
def test_only_full_guidance_raises_learning_rate(overrides, n_step):
    actual = defaults.derive_defaults(
        defaults.TaskTraits(can_terminate=True, has_guide=True, **overrides), "cpu"
    )
    assert (actual["n_step"], actual["longest_hold"], "learning_rate" in actual) == (n_step, 1, not overrides)
