"""The adapter for external environments. Tests that need MuJoCo Playground are in `extras`."""

import importlib.metadata

import jax
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.training import state, task_defaults
from mjx_rwtq.training.collector import Collector
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.user_code.source import TaskSource
from mjx_rwtq.user_code.task_trace import UserEnvAdapter
from support import QUICK_TO_LEARN, SMALL, assert_same_state, make_settings

COUNTER = """
import jax
import jax.numpy as jnp
from brax.envs import Env, State, training


class Counter(Env):
    observation_size, action_size, backend = 2, 1, "none"

    def reset(self, rng):
        info = {"count": 0.0, "start": jax.random.uniform(rng)}
        return State(None, self._observe(info), jnp.zeros(()), jnp.zeros(()), info=info)

    def step(self, state, action):
        state.info["count"] += 1
        return state.replace(obs=self._observe(state.info), reward=action[0], done=1.0 * (action[0] < 0))

    def _observe(self, info):
        observation = jnp.array([info["count"], info["start"]])
        return {"state": observation, "privileged_state": jnp.ones(3)}


def wrapped():
    return training.wrap(Counter(), episode_length=3)
"""


@pytest.mark.slow
def test_adapter_replaces_autoreset_of_wrapped_env(tmp_path):
    """Brax's wrappers would reuse one initial state, keep `info`, and drop the final observation."""
    (tmp_path / "counter.py").write_text(COUNTER)
    envs = mjx_rwtq.make_vec(f"{tmp_path}/counter.py:wrapped", 2)
    envs.reset(seed=0)
    observations, _, terminated, truncated, _ = map(
        np.array, zip(*(envs.step([[1], [-1]]) for _ in range(8)), strict=True)
    )
    assert observations[:, 0, 0].tolist() == [1, 2, 3, 0] * 2 and observations[:, 1, 0].tolist() == [1, 0] * 4
    assert truncated[:, 0].tolist() == [0, 0, 1, 0] * 2 and terminated[:, 1].tolist() == [1, 0] * 4
    assert not terminated[:, 0].any() and not truncated[:, 1].any()
    assert len(np.unique(observations[..., 1])) == 3 + 5


@pytest.mark.slow
@pytest.mark.usefixtures("reuse_physics")
def test_brax_env_learns_resumes_and_plays(tmp_path):
    settings = SMALL | QUICK_TO_LEARN | {"task": "brax:inverted_pendulum"}
    result = mjx_rwtq.train(**settings, run=tmp_path / "uninterrupted")
    assert result.physics == "fused" and result.best_return > 200  # Zero actions give about 25.
    mjx_rwtq.train(**settings | {"steps": 5120, "eval_every": result.steps}, run=tmp_path / "resumed")
    mjx_rwtq.train(run=tmp_path / "resumed", steps=result.steps)
    assert_same_state(result.run, tmp_path / "resumed")
    assert mjx_rwtq.play(result.run, tmp_path / "pole.html", seconds=1)["length"] == 25


def test_unknown_brax_env_suggests_closest_name():
    with pytest.raises(InputError, match="did you mean 'halfcheetah'"):
        mjx_rwtq.make_vec("brax:half_cheetah")


def write_counter(directory, *edits):
    text = COUNTER
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (directory / "counter.py").write_text(text)
    return f"{directory}/counter.py:wrapped"


@pytest.mark.slow
def test_adapter_keeps_action_repeat_randomization_and_metrics(tmp_path):
    randomized = (
        "episode_length=6, action_repeat=2, "
        "randomization_fn=lambda sys: ({'gain': jnp.array([1.0, 10.0])}, {'gain': 0})"
    )
    name = write_counter(
        tmp_path,
        ("episode_length=3", randomized),
        ("    def reset(", "    sys = {'gain': jnp.ones(())}\n\n    def reset("),
        ("info=info)", "{'reward_push': 0.0, 'speed': 0.0}, info)"),
        ("reward=action[0]", "reward=self.sys['gain'], metrics={'reward_push': 7, 'speed': jnp.nan}"),
    )
    envs = mjx_rwtq.make_vec(name, 16)
    envs.reset(seed=0)
    *_, (observation, reward, _, truncated, info) = [envs.step(np.ones((16, 1))) for _ in range(3)]
    assert truncated.all() and set(observation[:, 0]) == {6} and set(reward) == {2, 20}
    assert (set(info["reward_push"]), set(info["reward_speed"])) == ({7}, {0})


PENALIZED = """
from types import SimpleNamespace

class Penalized(Counter):
    dt, rates = 0.5, {"gain": 6.0} | dict.fromkeys("abcdefgh", -2.0)
    _config = SimpleNamespace(reward_config=SimpleNamespace(scales=rates))

    def reset(self, rng):
        metrics = {f"reward/{name}": rate for name, rate in self.rates.items()}
        return super().reset(rng).replace(metrics=metrics | {"height": -100.0})

    def step(self, state, action):
        return state.replace(reward=max(sum(self.rates.values()) * self.dt, 0))

class Multiplied(Penalized):
    def step(self, state, action):
        return state.replace(reward=7.0)
"""


@pytest.mark.parametrize(
    ("class_name", "expected"), [("Penalized", [3, 2.5, 1, 0, 0]), ("Multiplied", [7] * 5)]
)
def test_penalty_ramp_applies_only_to_summed_playground_terms(tmp_path, class_name, expected):
    (tmp_path / "env.py").write_text(COUNTER + PENALIZED)
    plain, task = (TaskSource.from_name(f"{tmp_path}/env.py:{name}").task for name in ("Counter", class_name))
    assert task_defaults.compute_task_defaults(task, "cpu")["penalty_ramp"]
    assert "penalty_ramp" not in task_defaults.compute_task_defaults(plain, "cpu")
    collector = Collector(
        make_settings(num_envs=1, penalty_ramp=4), batching.make_jax_backend(Dynamics(task))
    )
    key, step, rewards = jax.random.key(0), jax.jit(collector.step), []
    collection = jax.jit(collector.init)(key)
    for _ in range(5):
        collection, transition = step(collection, np.zeros((1, 1)), key)
        rewards.append(transition.reward[0])
    assert rewards == expected


def test_user_env_is_purity_checked_and_fingerprinted(tmp_path):
    stored = TaskSource.from_name(write_counter(tmp_path)).fingerprint
    assert stored["brax"] == importlib.metadata.version("brax")
    assert (
        TaskSource.from_name(write_counter(tmp_path, ("] += 1", "] += 2"))).describe_changes(stored) == "code"
    )
    impure = ("import jax\n", "import jax, random\n"), ("reward=action[0]", "reward=random.random()")
    with pytest.raises(
        InputError, match=r"Counter.step at counter.py line 14 samples from the random generator"
    ):
        mjx_rwtq.make_vec(write_counter(tmp_path, *impure))


def test_checkpoint_without_metric_terms_resumes(tmp_path):
    name = write_counter(tmp_path, ("info=info)", "{'speed': 0.0}, info)"))
    loop = make_loop(
        make_settings(**SMALL), batching.make_jax_backend(Dynamics(TaskSource.from_name(name).task))
    )
    shapes = jax.eval_shape(loop.init, 0)
    arrays = state.to_arrays(jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes))[0]
    arrays |= {f"episodes.{part}": np.ones((16, 2), np.float32) for part in ("running", "latest")}
    assert state.from_arrays(shapes, arrays).collection.stats.latest[0].tolist() == [1, 1, 0]
    assert arrays["envs.memory.info.count"].shape == (16,)


def test_adapter_rejects_wrapper_with_inaccessible_models():
    class DomainRandomizationVmapWrapper:
        env = None

    with pytest.raises(
        mjx_rwtq.InputError, match=r"does not expose its randomized models.*without its wrappers"
    ):
        UserEnvAdapter(DomainRandomizationVmapWrapper())


def test_playground_for_pytorch_is_rejected(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "1.0.0")
    with pytest.raises(InputError, match=r"playground 1\.0\.0 is for PyTorch.*playground>=0\.2,<1"):
        _ = TaskSource.from_name("playground:CheetahRun").task
