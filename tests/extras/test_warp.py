"""MJX's Warp backend, on the CPU."""

import numpy as np
import pytest
from benchmarks import parity

import mjx_rwtq
from mjx_rwtq import RunError
from mjx_rwtq.evaluation.evaluator import make_gymnasium_env
from sim.test_inputs import Arm, assert_matches_plain_mujoco
from support import SMALL, write_cart

pytest.importorskip("warp")

# The cart pushes a crate with a cylinder. MJX's JAX backend does not support cylinder-box collisions.
CRATE_EDITS = [
    ('<geom size=".1" mass="1"/>', '<geom type="cylinder" size=".1 .1" mass="1"/>'),
    (
        "</worldbody>",
        '<geom type="plane" size="1 1 1" pos="0 0 -.15"/><body pos=".46 0 -.051">'
        '<freejoint/><geom type="box" size=".1 .1 .1" mass=".1"/></body></worldbody>',
    ),
    ('qpos="0.25"', 'qpos=".25 .46 0 -.051 1 0 0 0"'),
    ("episode_steps = 30", "episode_steps = 30\n    reset_noise = 1e-4"),
]


def test_warp_matches_gymnasium():
    envs = mjx_rwtq.make_vec("Ant-v5", 64, physics="warp")
    comparison = parity.compute_errors(envs, parity.record_reference_steps(make_gymnasium_env("Ant-v5"), 64))
    assert envs.physics == "warp" and comparison.is_good, comparison


def test_warp_applies_all_inputs_and_parameters():
    assert_matches_plain_mujoco(Arm(), "warp")


def test_warp_trains_randomized_task_unsupported_by_mjx_jax(cli, tmp_path):
    task = write_cart(tmp_path, *CRATE_EDITS)
    assert "MJX cannot collide" in cli("check", task, "--physics", "jax").err
    settings = SMALL | {"task": task, "steps": 480, "eval_every": 480, "precision": "float32"}  # For any CPU.
    result = mjx_rwtq.train(**settings, physics="warp", run=tmp_path / "run")
    evaluation = mjx_rwtq.evaluate(result.run, episodes=16, sim="both", physics="warp")
    assert result.physics == "warp" and result.updates > 0
    assert evaluation["gap"] < 0.01


def test_warp_matches_c_mujoco_when_pushing_crate(tmp_path):
    """A small force rarely tilts the crate, in which case the backends would choose different contacts."""
    task, qpos = write_cart(tmp_path, *CRATE_EDITS), {}
    for physics in "warp", "mujoco":
        envs = mjx_rwtq.make_vec(task, 16, physics)
        envs.reset(seed=0)
        for _ in range(29):
            envs.step(np.full((16, 1), 0.08))
        qpos[physics] = envs.get_state()[0]
    assert (qpos["mujoco"][:, 1] > 0.461).all()  # The crate has moved.
    assert np.percentile(abs(qpos["warp"] - qpos["mujoco"]).max(axis=1), 75) < 1e-4


@pytest.mark.parametrize("limit", ["max_contacts", "max_constraints"])
def test_warp_overflow_raises_and_saves_no_checkpoint(limit, tmp_path):
    task = write_cart(tmp_path, *CRATE_EDITS, ("frame_skip = 5", f"frame_skip = 5\n    {limit} = 2"))
    with pytest.raises(RunError, match=f"overflowed.*raise Cart.{limit}, which is 2"):
        mjx_rwtq.train(**SMALL | {"task": task}, physics="warp", run=tmp_path / "run")
    assert not list((tmp_path / "run").glob("checkpoints/*"))
