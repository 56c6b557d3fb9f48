"""Compares the C MuJoCo backend with a plain loop of `mj_step`."""

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.errors import RunError
from mjx_rwtq.sim.backends.selection import make_dynamics, select_backend
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from rwtq_envs.task import Snapshot, Task
from support import SMALL, assert_same_state, write_cart

ARM = """
<mujoco>
  <option timestep="0.01" solver="PGS" noslip_iterations="3"/>
  <worldbody>
    <geom type="plane" size="1 1 1" pos="0 0 -.15"/>
    <body name="handle" mocap="true"/>
    <body name="upper">
      <joint name="shoulder" axis="0 1 0" damping=".1"/><geom type="box" size=".1 .02 .02" pos=".1 0 0"/>
      <body pos=".2 0 0"><joint name="elbow" axis="0 1 0"/><geom type="cylinder" size=".03 .1"/></body>
    </body>
    <body name="load" pos="0 1 0"><freejoint/><geom size=".05"/></body>
  </worldbody>
  <equality><weld body1="handle" body2="load"/><joint joint1="elbow" active="false"/></equality>
  <actuator><motor joint="shoulder" gear="4" ctrlrange="-1 1" delay="0.03" nsample="5"/></actuator>
  <sensor><jointpos joint="elbow" delay="0.02" nsample="4"/></sensor>
  <keyframe><key name="moved" mpos="0 .1 .2" mquat="0 1 0 0"/></keyframe>
</mujoco>
"""
FIELDS = "qpos", "qvel", "sensordata", "cfrc_ext", "subtree_linvel"


class Arm(Task):
    keyframe, frame_skip, episode_steps = "moved", 2, 150

    def __init__(self, xml=ARM):
        self._xml = xml

    def spec(self):
        return mujoco.MjSpec.from_string(self._xml)

    def reset(self, key):
        masses = jnp.round(1 + super().reset(key).qvel[0] / self.reset_noise / 2, 1) * jnp.ones(5)
        return Snapshot(self.home.qpos, self.home.qvel, masses, {"body_mass": masses})

    def observe(self, data, memory):
        return jnp.concatenate([memory, *(getattr(data, name).ravel() for name in FIELDS)])

    def reward(self, before, data, action):
        return 0.0


def make_envs(task, count):
    return MjxVectorEnv(select_backend(make_dynamics(task, "mujoco"), "mujoco", count), count)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_episodes_match_mj_step_loop_bitwise(platform, monkeypatch):
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *args, **branches: branches[platform](*args))
    task, rng = Arm(), np.random.default_rng(0)
    envs = make_envs(task, 3)
    observations, _ = envs.reset(seed=0)
    assert len(set(observations[:, 0])) > 1
    for _ in range(2):
        model = task.spec().compile()
        model.body_mass, data = observations[1, :5], mujoco.MjData(model)
        mujoco.mj_setConst(model, data)
        mujoco.mj_resetDataKeyframe(model, data, 0)
        for actions in rng.uniform(-1, 1, (task.episode_steps, 3, 1)).astype(np.float32):
            data.ctrl = actions[1]
            mujoco.mj_step(model, data, task.frame_skip)
            mujoco.mj_rnePostConstraint(model, data)
            mujoco.mj_subtreeVel(model, data)
            expected = np.concatenate([getattr(data, name).ravel() for name in FIELDS])
            actual = envs.step(actions)[0][1, 5:]
            # XLA flushes denormals to zero.
            np.testing.assert_allclose(actual, np.float32(expected), rtol=0, atol=1e-37)
        observations = envs.step(actions)[0]


def test_divergence_is_reported_without_mujoco_log(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    envs = mjx_rwtq.make_vec("InvertedPendulum-v5", 2, physics="mujoco")
    envs.reset(seed=0)
    envs.set_state(np.zeros((2, 2)), [[0, 0], [0, 1e11]])
    assert envs.step(np.zeros((2, 1)))[4]["diverged"].tolist() == [False, True]
    assert not list(tmp_path.iterdir()) and "unstable" not in "".join(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize("reads_forces", [False, True])
def test_divergence_ends_only_one_episode(reads_forces):
    class ArmWithoutForces(Arm):
        def observe(self, data, memory):
            return data.qpos

    envs = make_envs(Arm() if reads_forces else ArmWithoutForces(), 2)
    envs.reset(seed=0)
    qpos, qvel = envs.get_state()
    envs.set_state(qpos, qvel + np.array([[1e9], [0]]))
    infos = [envs.step(np.zeros((2, 1)))[4] for _ in range(4)]
    assert infos[0]["diverged"].tolist() == [True, False]
    assert not any("diverged" in info for info in infos[1:])


def test_full_arena_raises_instead_of_dropping_contacts():
    task = Arm(ARM.replace("<option", '<size memory="9K"/><option'))
    envs = make_envs(task, 2)
    with pytest.raises(RunError, match="<size memory"):
        envs.reset(seed=0)
        for _ in range(50):
            envs.step(np.ones((2, 1)))


@pytest.mark.slow
def test_resume_is_bitwise_with_seeds_randomization_and_delay(tmp_path):
    task = write_cart(tmp_path, ('gear="10"', 'gear="10" delay="0.07" nsample="9"'))
    settings = SMALL | {"task": task, "seeds": 2, "steps": 1600, "quiet": True}
    result = mjx_rwtq.train(**settings, run=tmp_path / "uninterrupted")
    mjx_rwtq.train(**settings | {"steps": 560}, run=tmp_path / "resumed")
    mjx_rwtq.train(**settings, run=tmp_path / "resumed")
    assert result.physics == "mujoco" and "the delay of actuator 'push'" in result.physics_note
    assert_same_state(tmp_path / "uninterrupted", tmp_path / "resumed")
