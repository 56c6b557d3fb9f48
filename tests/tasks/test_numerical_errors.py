"""An invalid value from a task raises `RunError`, and frequent divergence logs a warning."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import RunError
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from mjx_rwtq.storage.run_directory import list_checkpoint_steps
from mjx_rwtq.training import health
from mjx_rwtq.training.executor import ThreadedSeedExecutor
from mjx_rwtq.training.loops import make_loop
from support import (
    SMALL,
    Slider,
    make_builtin_backend,
    make_settings,
    make_task_backend,
    read_checkpoint_arrays,
    write_cart,
)


@pytest.mark.slow
def test_late_nan_term_stops_training_with_checkpoint_and_fails_evaluation(tmp_path):
    edits = ("episode_steps = 30", "episode_steps = 90"), ("action[0] ** 2", "jnp.sqrt(4 - data.time)")
    task, run_directory = write_cart(tmp_path, *edits), tmp_path / "run"
    with pytest.raises(RunError, match=r"by step .* term 'effort' was NaN.*--init-from"):
        mjx_rwtq.train(**SMALL | {"task": task, "eval_every": 3200}, run=run_directory)
    assert list_checkpoint_steps(run_directory / "checkpoints")
    assert all(np.isfinite(array).all() for array in read_checkpoint_arrays(run_directory).values())
    with pytest.raises(RunError, match="term 'effort' was NaN"):
        mjx_rwtq.evaluate(run_directory, episodes=1)
    with pytest.raises(RunError, match="term 'effort' was NaN"):
        mjx_rwtq.play(run_directory, tmp_path / "cart.html")
    fixed_settings = SMALL | {"task": write_cart(tmp_path, ("-abs(", "-1e-3 * abs("))}
    assert mjx_rwtq.train(**fixed_settings, run=tmp_path / "fixed", init_from=run_directory).steps == 3200
    scale_key = "state_0", "scales.returns.lowest"
    assert (
        read_checkpoint_arrays(run_directory)[scale_key] / 5
        < read_checkpoint_arrays(tmp_path / "fixed")[scale_key]
        < 0
    )


def inject_value(step, memory, value=jnp.nan):
    return jnp.array([0, jnp.where(memory == step, value, 0)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reward": lambda self, before, *_: inject_value(1, before.memory, jnp.inf)[1]}, "the reward was"),
        ({"reward": lambda self, before, *_: inject_value(1, before.memory, 1e20)[1]}, "the reward was"),
        ({"observe": lambda self, data, memory: inject_value(2, memory)}, "the observation at index 1"),
        ({"observe": lambda self, data, memory: inject_value(0, memory)}, "the observation at index 1"),
        (
            {"observe_for_critic": lambda self, data, memory: inject_value(2, memory)},
            "the critics at index 1",
        ),
    ],
    ids=["infinite", "huge", "step observation", "initial observation", "privileged observation"],
)
def test_invalid_value_error_names_its_source(methods, message):
    backend = make_task_backend(type("Faulty", (Slider,), methods)())
    envs = MjxVectorEnv(backend, 2)
    envs.reset(seed=0)
    with pytest.raises(RunError, match=message):
        [envs.step(np.zeros((2, 1))) for _ in range(2)]
    if "observe" in methods:
        program = ThreadedSeedExecutor(make_loop(make_settings(**SMALL), backend))
        program.initialize({})
        program.advance(20)
        with pytest.raises(RunError, match=message):
            health.make_metrics_row(program.get_health_stats()[0], 320, [])


@pytest.mark.slow
def test_divergence_warning_is_rate_limited(caplog):
    caplog.set_level("WARNING", "mjx_rwtq")  # An earlier command may have enabled INFO logs.
    backend = make_builtin_backend("InvertedPendulum-v5")

    def step(state, action):
        qvel = state.motion.qvel.at[3].set(jnp.nan)
        return backend.step(state._replace(motion=state.motion._replace(qvel=qvel)), action)

    unstable_backend = dataclasses.replace(backend, step=step)
    program = ThreadedSeedExecutor(make_loop(make_settings(**SMALL), unstable_backend))
    program.initialize({})
    for _ in range(5):
        program.advance(10)
        program.get_health_stats()
    envs = MjxVectorEnv(unstable_backend, 8)
    envs.reset(seed=0)
    for _ in range(5):
        envs.step(np.zeros((8, 1)))
    training_warning, evaluation_warning = caplog.messages
    assert "diverged in 10 of the last" in training_warning
    assert "diverged in 1 of the last 8" in evaluation_warning
