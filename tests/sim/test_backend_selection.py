"""Backend selection and fallbacks, and the models that are rejected."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import rwtq_envs
from mjx_rwtq import InputError
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim import episodes, mjx_internals
from mjx_rwtq.sim.backends import batching, mjx_features, selection
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.validation import backend_check
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler
from rwtq_envs.task import Snapshot
from support import GYMNASIUM_TASKS, Slider, make_task_backend


class UnfusableSlider(Slider):
    def reward(self, before, data, action):
        return jax.pure_callback(np.tanh, jnp.zeros(()), action[0], vmap_method="expand_dims")


def select_for_task(task, physics="auto"):
    return selection.select_backend(selection.make_dynamics(task, physics), physics, 8)


@pytest.mark.slow
def test_auto_selects_correct_kernel_and_caches_check(monkeypatch):
    assert select_for_task(Slider()).name == "fused"
    monkeypatch.setattr(backend_check, "BackendComparison", None)
    assert select_for_task(Slider()).name == "fused"


@pytest.mark.parametrize("name", sorted(name for name in GYMNASIUM_TASKS if not name.endswith("v4")))
def test_selection_rules_accept_built_in_task(name):
    model = rwtq_envs.load(name).model
    mjx_features.require_supported(model)
    assert not selection.find_cpu_fallback_reason(model)


def test_auto_falls_back_with_reason_for_unfusable_step(caplog):
    backend = select_for_task(UnfusableSlider())
    assert backend.name == "mujoco" and "callback" in backend.note and backend.note in caplog.text
    with pytest.raises(InputError, match=r"callback.*--physics auto"):
        select_for_task(UnfusableSlider(), "fused")


def test_selection_avoids_untested_mjx_version(monkeypatch):
    monkeypatch.setattr(mjx_internals, "_get_version", lambda: "4.20.0")
    monkeypatch.setattr(mjx_internals.mjx, "_src", None)
    backend = select_for_task(Slider())
    assert (backend.name, backend.note) == ("mujoco", "MJX 4.20.0 has not been tested")
    for physics in "fused", "jax":
        with pytest.raises(InputError, match=r"not been tested; use --physics auto.*mujoco-mjx==4\.2\.\*"):
            select_for_task(Slider(), physics)


def corrupt_output(output, quantity, factor):
    if quantity == "memory":
        return output._replace(world=output.world._replace(memory=output.world.memory + 1))
    if quantity == "terminated":
        return output._replace(terminated=~output.terminated)
    return output._replace(reward=factor * output.reward)


class TinyRewardSlider(Slider):
    actuator = '<motor joint="rail" gear="1000" ctrlrange="-1 1"/>'

    def reward(self, before, data, action):
        return 1e-6 * data.qpos[0]


@pytest.fixture(scope="module")
def kernel():
    return make_task_backend(TinyRewardSlider())


@pytest.mark.parametrize(
    ("quantity", "factor"),
    [("state", 0.9), ("state", jnp.nan), ("reward", 0.9), ("terminated", 0), ("memory", 0), ("reset", 0)],
)
def test_auto_rejects_kernel_with_any_wrong_output(kernel, monkeypatch, quantity, factor):
    def start(snapshots):
        states = kernel.start(snapshots)
        return states._replace(observation=states.observation + (quantity == "reset"))

    def step(states, controls):
        outputs = kernel.step(states, controls * (factor if quantity == "state" else 1))
        return outputs if quantity in ("state", "reset") else corrupt_output(outputs, quantity, factor)

    faulty = dataclasses.replace(kernel, start=start, step=step)
    monkeypatch.setattr(batching, "make_fused_backend", lambda *_: faulty)
    backend = selection.select_backend(kernel.dynamics, "auto", 8)
    assert backend.name == "mujoco"
    assert re.search(f"the kernel differs from C MuJoCo in .*{quantity}", backend.note)


def test_auto_skips_tracing_for_large_model(monkeypatch):
    task = Slider()
    task.reset = lambda key: Snapshot(task.home.qpos, task.home.qvel, memory=0)
    task.geoms += (
        '<replicate count="20" offset="0 1 0"><body><joint type="ball"/><geom size=".1"/></body></replicate>'
    )
    monkeypatch.setattr(selection, "make_kernel_engine", None)
    backend = select_for_task(task)
    assert backend.name == "mujoco" and "61 degrees of freedom" in backend.note


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), [(UnfusableSlider(), "jax"), (Slider(), "mujoco")])
def test_gpu_fallback_prefers_device_and_warns_on_cpu(task, name, monkeypatch, caplog):
    task.actuator = task.actuator.replace("/>", ' delay=".01" nsample="6"/>' if name == "mujoco" else "/>")
    monkeypatch.setattr(hardware, "get_platform", lambda: "gpu")  # A GPU vendor without kernel support.
    assert select_for_task(task).name == name
    assert ("on the CPU, not the GPU" in caplog.text) == (name == "mujoco")


class CartPole(Slider):
    geoms = '<geom size=".1"/><body><joint axis="0 1 0"/><geom size=".05" pos="0 0 .5"/></body>'

    def reset(self, key):
        return Snapshot(jax.random.uniform(key, (2,)), jnp.zeros(2), memory=jnp.int32(0))

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos, data.qvel])


@pytest.mark.slow
def test_jax_backend_slices_cpu_batch_to_avoid_lapack_deadlock(monkeypatch):
    monkeypatch.setattr(batching, "_MAX_INLINE_LAPACK_WORK", 3 * 2**3)
    fused = make_task_backend(CartPole())
    state = jax.jit(lambda key: episodes.init_envs(fused, key, 7).world)(jax.random.key(0))
    action = np.linspace(-1, 1, 7, dtype=np.float32)[:, None]
    step = jax.jit(batching.make_jax_backend(fused.dynamics).step)
    factorizations = [
        line for line in step.lower(state, action).as_text().splitlines() if "@lapack_spotrf" in line
    ]
    assert factorizations and all("tensor<3x2x2xf32>" in line for line in factorizations)
    actual, expected = (step_fn(state, action).world.observation for step_fn in (step, jax.jit(fused.step)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_sample_rollouts_includes_contacts():
    dynamics = selection.make_dynamics(rwtq_envs.load("Walker2d-v5"), "mujoco")
    data, has_contact = mujoco.MjData(dynamics.task.model), []
    sample = ReferenceSampler(batching.make_mujoco_backend(dynamics)).sample_rollouts()
    for data.qpos in sample.states.motion.qpos:
        mujoco.mj_forward(dynamics.task.model, data)
        has_contact.append(data.ncon > 0)
    assert sum(has_contact) > 16


def test_step_uses_highest_matmul_precision():
    dynamics = Dynamics(Slider())
    with jax.default_matmul_precision("bfloat16"):
        text = dynamics.step.lower(*dynamics.input_shapes[1:]).as_text()
    matmuls = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert matmuls and all("precision = [HIGHEST, HIGHEST]" in line for line in matmuls)


def test_reset_uses_highest_matmul_precision():
    task = Slider()
    task.reset = lambda key: Snapshot(jax.random.normal(key, (1, 3)) @ jnp.ones(3), jnp.zeros(1), memory=0)
    assert (
        "[HIGHEST, HIGHEST]" in jax.jit(Dynamics(task).checked_task.reset).lower(jax.random.key(0)).as_text()
    )


def test_missing_control_range_error_names_actuator():
    task = Slider()
    task.actuator = '<motor name="push" joint="rail"/>'
    with pytest.raises(InputError, match=r"'push' has no control range.*ctrlrange"):
        Dynamics(task)


def test_unsupported_collision_error_names_every_pair():
    task = Slider()
    task.reset = lambda key: Snapshot(task.home.qpos, task.home.qvel, memory=0)
    task.geoms = (
        '<geom name="wheel" type="cylinder" size=".1 .1"/></body>'
        '<body name="lid"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
        '<body name="crate"><freejoint/><geom type="box" size=".1 .1 .1"/>'
    )
    pairs = "the cylinder 'wheel' of body 1 with the box of body 'lid', the box of body 'crate'"
    with pytest.raises(InputError, match=f"{pairs}; use --physics auto"):
        select_for_task(task, "fused")
