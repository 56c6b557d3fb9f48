"""State that all environments share: curricula, failure-weighted sampling, resuming and errors."""

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.api.simulation import make_evaluation_envs
from mjx_rwtq.errors import InputError
from mjx_rwtq.sim.validation.dry_run import validate_task
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.training.collector import Collector
from mjx_rwtq.training.executor import make_executor
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.sharding import make_mesh
from mjx_rwtq.training.state import from_arrays, to_arrays
from mjx_rwtq.user_code.source import TaskSource
from rwtq_envs.task import SharedStateTask, Snapshot
from support import SMALL, Slider, make_settings, make_task_backend


class CountingSlider(SharedStateTask, Slider):
    """The shared state counts ended episodes, and an episode observes the count that it started from."""

    def init_shared_state(self):
        return {"count": 0}

    def get_evaluation_shared_state(self):
        return {"count": -1}

    def update_shared_state(self, shared_state, outcomes):
        return {"count": shared_state["count"] + outcomes.done.sum()}

    def apply_shared_state(self, shared_state, key, snapshot):
        return snapshot._replace(memory=shared_state["count"])

    def next_memory(self, memory, data, action):
        return memory


class RestartingSlider(CountingSlider):
    def restart(self, key, ended):
        return self.reset(key)


class ClipSlider(SharedStateTask, Slider):
    """Samples one of four clips in proportion to its failures. Only clip 2 fails."""

    def init_shared_state(self):
        return jnp.ones(4)

    def update_shared_state(self, failures, outcomes):
        return failures.at[outcomes.snapshot.memory].add(outcomes.terminated)

    def apply_shared_state(self, failures, key, snapshot):
        return snapshot._replace(memory=jax.random.categorical(key, jnp.log(failures)))

    def next_memory(self, memory, data, action):
        return memory

    def terminated(self, data, memory):
        return memory == 2


@functools.cache
def make_backend(task_class):
    return make_task_backend(task_class())


def make_test_executor(devices=1, **overrides):
    settings = make_settings(**SMALL | overrides, precision="float32")
    return make_executor(make_loop(settings, make_backend(CountingSlider)), make_mesh(settings, devices))


def get_seed_arrays(executor):
    return [core | buffer for core, buffer in map(to_arrays, executor.get_checkpoint_states())]


def assert_resumes_exactly(executor):
    """Return each seed's final arrays. The checkpoint's reset pool is partly used, and stale."""
    executor.initialize({})
    executor.advance(11)
    saved = get_seed_arrays(executor)
    assert all(x["shared.pooled_count"] > 0 for x in saved)
    assert any(x["shared.pooled_value.count"] != x["shared.value.count"] for x in saved)
    executor.advance(7)
    expected = get_seed_arrays(executor)
    executor.resume([from_arrays(executor.shapes, arrays) for arrays in saved])
    executor.advance(7)
    np.testing.assert_equal(get_seed_arrays(executor), expected)
    return expected


@pytest.mark.parametrize(
    ("physics", "mode"), [("fused", "SameStep"), ("jax", "NextStep"), ("mujoco", "Disabled")]
)
def test_curriculum_advances_in_make_vec(physics, mode):
    envs = mjx_rwtq.make_vec(CountingSlider, 2, physics=physics, autoreset_mode=mode)
    assert not envs.reset(seed=0)[0].any()
    for expected_count in 2, 4:
        for _ in range(3 + (mode == "NextStep")):
            observation = envs.step(np.zeros((2, 1)))[0]
        if mode == "Disabled":
            observation, _ = envs.reset(options={"reset_mask": [True, True]})
        assert (observation == expected_count).all()
    assert not envs.reset()[0].any()


def test_evaluation_uses_constant_shared_state():
    source = TaskSource.from_name(CountingSlider, {})
    for envs in make_evaluation_env(source.task, 2), make_evaluation_envs(source, 2, "fused"):
        observations = [envs.reset(seed=0)[0], *(envs.step(np.zeros((2, 1)))[0] for _ in range(5))]
        assert (np.array(observations) == -1).all()


def test_failing_clip_is_sampled_most_often():
    env = mjx_rwtq.make_env(ClipSlider, 64, physics="fused")
    state = env.reset(jax.random.key(0))
    assert 0.1 < (state.obs == 2).mean() < 0.4
    for _ in range(12):
        state = env.step(state, jnp.zeros((64, 1)))
    assert (state.obs == 2).mean() > 0.9


@pytest.mark.parametrize(("task_class", "max_lag"), [(CountingSlider, 15), (RestartingSlider, 0)])
def test_staleness_is_bounded_and_staggered_episodes_are_excluded(task_class, max_lag):
    collector = Collector(make_settings(num_envs=16, stagger_episodes=True), make_backend(task_class))
    state, step = jax.jit(collector.init)(jax.random.PRNGKey(0)), jax.jit(collector.step)
    partial_count, lags = (state.episodes.steps_left < 3).sum(), []
    for index in range(12):
        state, transition = step(state, jnp.zeros((16, 1)), jax.random.PRNGKey(index))
        lags += (state.shared.value["count"] - state.episodes.world.memory[transition.done]).tolist()
    assert min(lags) == 0 and min(max_lag, 1) <= max(lags) <= max_lag
    assert 0 < partial_count == state.stats.episodes.sum() - state.shared.value["count"]


@pytest.mark.slow
def test_resume_is_exact():
    assert_resumes_exactly(make_test_executor(stagger_episodes=True))


def compare_sharded_seeds_with_single_device():
    overrides = {"seeds": 2, "stagger_episodes": True}
    one, four = (assert_resumes_exactly(make_test_executor(count, **overrides)) for count in (1, 4))
    for expected, actual in zip(one, four, strict=True):
        for name in "shared.value.count", "shared.pooled_value.count", "envs.memory":
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


@pytest.mark.slow
def test_sharded_seeds_match_single_device():
    """JAX's device count is fixed at initialization, so this needs a subprocess."""
    search_path = [str(Path(__file__).parent), *sys.path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(search_path)}
    code = "import test_shared_state as tests; tests.compare_sharded_seeds_with_single_device()"
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("reuse_physics")
def test_docs_example_trains_and_resumes(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text()
    (example,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "SharedStateTask" in x]
    (tmp_path / "reach.py").write_text(example)
    overrides = {"task": f"{tmp_path}/reach.py:Reach", "learning_rate": 0.01, "gamma": 0.9, "tau": 0.1}
    run = mjx_rwtq.train(**SMALL | overrides, run=tmp_path / "run").run
    mjx_rwtq.train(run=run, steps=6400)
    last_row = read_rows(run / "metrics.jsonl")[-1]
    assert last_row["measure_distance"] > 0.2 and last_row["eval_measure_distance"] == 1


def compute_code_hash(base, **members):
    return TaskSource.from_name(type("Custom", (base,), members), {}).fingerprint["code"]


def test_fingerprint_covers_each_method():
    def count_terminations(self, shared_state, outcomes):
        return {"count": shared_state["count"] + outcomes.terminated.sum()}

    edits = {
        "init_shared_state": lambda self: {"count": 1},
        "get_evaluation_shared_state": lambda self: {"count": 1},
        "update_shared_state": count_terminations,
        "apply_shared_state": lambda self, shared_state, key, snapshot: snapshot,
    }
    hashes = {compute_code_hash(CountingSlider, **{name: method}) for name, method in edits.items()}
    assert len(hashes | {compute_code_hash(CountingSlider)}) == 5
    assert compute_code_hash(Slider, **edits) == compute_code_hash(Slider)


def test_method_without_base_class_is_ignored_with_warning(caplog):
    validate_task(type("Custom", (Slider,), {"apply_shared_state": lambda self: 1 / 0})())
    assert "subclass SharedStateTask" in caplog.text


def return_float_count(self, *arguments):
    return {"count": 0.5}


def return_count_per_env(self, shared_state, outcomes):
    return {"count": shared_state["count"] + outcomes.done}


def return_float_memory(self, shared_state, key, snapshot):
    return Snapshot(snapshot.qpos, snapshot.qvel, 0.5)


def return_memory(self, shared_state, key, snapshot):
    return snapshot.memory


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("update_shared_state", return_float_count, r"int32\[\].*float32\[\].*init_shared_state returns"),
        ("update_shared_state", return_count_per_env, r"int32\[\].*int32\[2\].*init_shared_state returns"),
        ("get_evaluation_shared_state", return_float_count, "float32.*init_shared_state returns"),
        ("apply_shared_state", return_float_memory, "float32.*the memory that reset returns"),
        ("apply_shared_state", return_memory, "must return a Snapshot"),
    ],
)
def test_invalid_result_error_has_source_line(method, function, message):
    with pytest.raises(InputError, match=f"^Faulty.{method} .*{message}") as error:
        mjx_rwtq.make_vec(type("Faulty", (CountingSlider,), {method: function}), 3)
    assert f"test_shared_state.py line {inspect.getsourcelines(function)[1] + 1}" in str(error.value)
    assert "\n" not in str(error.value)


def test_dry_run_rejects_division_by_ended_count():
    class Faulty(ClipSlider):
        def update_shared_state(self, failures, outcomes):
            return failures + outcomes.terminated.sum() / outcomes.done.sum()

    with pytest.raises(InputError, match=r"update_shared_state .* nan, when no episode ends"):
        validate_task(Faulty())
