"""The startup check finds errors in states that the task's rollouts do not reach."""

import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import rwtq_envs
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.backends.batching import make_mujoco_backend
from mjx_rwtq.sim.backends.mjx_features import get_shape_name
from mjx_rwtq.sim.backends.selection import make_dynamics
from mjx_rwtq.sim.solver.collision import COLLIDERS
from mjx_rwtq.sim.validation.backend_check import find_mismatch
from mjx_rwtq.sim.validation.reference_samples import (
    SAMPLE_SIZE,
    ContactPoseSolver,
    ReferenceSampler,
    group_geom_pairs,
)
from rwtq_envs.task import Snapshot
from support import Slider, make_task_backend


class Drone(Slider):
    """Hovers so far above the ground that no rollout has a contact."""

    def __init__(self, ground, shape):
        self.ground, self.shape = ground, shape

    def spec(self):
        return mujoco.MjSpec.from_string(f"""
            <mujoco>
              <asset><hfield name="field" nrow="2" ncol="2" size="2 2 .1 .3" elevation="0 1 1 1"/></asset>
              <worldbody>
                <geom {self.ground}/>
                <body pos="0 0 3" euler="10 20 30" gravcomp="1">
                  <freejoint name="root"/><geom {self.shape}/>
                </body>
              </worldbody>
              <actuator><motor joint="root" ctrlrange="-1 1"/></actuator>
            </mujoco>""")

    def reset(self, key):
        return Snapshot(
            self.home.qpos, jax.random.normal(key, (6,)) * np.repeat([0, 3], 3), memory=jnp.int32(0)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ground", "shape", "types"),
    [
        ('type="box" size="1 1 .1"', 'size=".1"', ("SPHERE", "BOX")),
        ('type="hfield" hfield="field"', 'size=".1"', ("HFIELD", "SPHERE")),
    ],
    ids=["box", "height field"],
)
def test_check_finds_wrong_collider_for_pair_that_never_touches(ground, shape, types, monkeypatch):
    assert not find_mismatch(make_task_backend(Drone(ground, shape)))
    key = tuple(mjx.GeomType[name] for name in types)
    original_collider = COLLIDERS[key]

    def collide_too_deep(*arguments):
        distance, position, frame = original_collider(*arguments)
        return 2 * distance, position, frame

    collide_too_deep.ncon = original_collider.ncon
    monkeypatch.setitem(COLLIDERS, key, collide_too_deep)
    assert f"contacts of {' and '.join(types).lower()}" in find_mismatch(
        make_task_backend(Drone(ground, shape))
    )


class RarelyHeavy(Slider):
    def reset(self, key):
        is_heavy = jax.random.uniform(key) < 0.01
        masses = jnp.array([0, jnp.where(is_heavy, 9.0, 1.0)])
        return super().reset(key)._replace(parameters={"body_mass": masses})


def replace_velocities(backend, compute_velocities):
    def step(states, controls):
        outputs = backend.step(states, controls)
        motion = outputs.world.motion._replace(qvel=compute_velocities(outputs.world))
        return outputs._replace(world=outputs.world._replace(motion=motion))

    return dataclasses.replace(backend, step=step)


@pytest.fixture(scope="module")
def kernel():
    return make_task_backend(RarelyHeavy())


def test_check_covers_extremes_of_randomization(kernel):
    assert not find_mismatch(kernel)
    faulty = replace_velocities(
        kernel, lambda state: state.motion.qvel + (state.parameters["body_mass"][:, 1:] > 5)
    )
    assert "in the physics state" in find_mismatch(faulty)


@pytest.mark.parametrize("row", [0, SAMPLE_SIZE], ids=["within the sample", "beyond the sample"])
def test_check_fails_on_one_divergence(kernel, row):
    def diverge_rarely(state):
        is_diverged = (state.memory == 5) & (jnp.arange(len(state.memory)) == row)
        return jnp.where(is_diverged[:, None], jnp.nan, state.motion.qvel)

    mismatch = find_mismatch(replace_velocities(kernel, diverge_rarely), batch_size=row + SAMPLE_SIZE)
    assert "in stability, by diverging 1 times" in mismatch


def test_check_skips_parameter_search_without_randomization(monkeypatch):
    sampler = ReferenceSampler(make_mujoco_backend(make_dynamics(Slider(), "mujoco")))
    monkeypatch.setattr(sampler, "_find_parameter_extremes", None)
    assert not list(sampler.sample_extremes(sampler.sample_rollouts()))


def test_find_pose_brings_every_pair_type_into_shallow_contact():
    task = rwtq_envs.load("Humanoid-v5")
    model, groups, data = task.model, group_geom_pairs(task.model), mujoco.MjData(task.model)
    assert len(groups) == 5
    for shapes, pairs in groups.items():
        data.qpos = ContactPoseSolver(model, task.home).find_pose(pairs, task.home.qpos, {})
        mujoco.mj_forward(model, data)
        touching = [" and ".join(get_shape_name(model, geom) for geom in pair) for pair in data.contact.geom]
        assert shapes in touching and data.contact.dist.min() > -0.012
