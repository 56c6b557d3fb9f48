"""Computes the fields of `MjData` that depend only on `qpos` and `qvel`, without dynamics or collisions."""

from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np

from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.backends.engine import SUBTREE_FIELDS
from mjx_rwtq.sim.backends.mjx_engine import MjxEngine, wrap_data
from mjx_rwtq.sim.state import PhysicsState
from rwtq_envs.task import Named, Parameters

_POSE_FIELDS = {
    *("xpos", "xquat", "xmat", "ximat", "xanchor", "xaxis"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "mocap_pos", "mocap_quat"),
}
_INERTIAL_FIELDS = {"xipos", "subtree_com", "cinert", "cdof", "cvel", "cdof_dot", *SUBTREE_FIELDS}
KINEMATIC_FIELDS = _POSE_FIELDS | _INERTIAL_FIELDS
_KINEMATIC_SENSORS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{name}"))
    for name in (
        *("JOINTPOS", "JOINTVEL", "BALLQUAT", "BALLANGVEL", "GYRO", "VELOCIMETER", "MAGNETOMETER", "CLOCK"),
        *("FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS", "FRAMELINVEL", "FRAMEANGVEL"),
        *("SUBTREECOM", "SUBTREELINVEL", "SUBTREEANGMOM"),
    )
]


def find_kinematic_readings(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask of the elements of `sensordata` that `KinematicsEngine` computes."""
    return np.repeat(np.isin(model.sensor_type, _KINEMATIC_SENSORS), model.sensor_dim)


def list_kinematic_parameters(fields: Collection[str]) -> set[str]:
    """Return the randomizable fields of the model on which the kinematic `fields` depend."""
    inertial = () if _POSE_FIELDS.issuperset(fields) else ("body_mass", "body_ipos", "body_inertia")
    return {"qpos0", "body_pos", "geom_pos", *inertial}


class KinematicsEngine(MjxEngine):
    """It also accepts models whose collisions or constraints MJX cannot simulate."""

    def compute_fields(
        self, names: Collection[str], physics: PhysicsState, parameters: Parameters, inputs: Named
    ) -> Named:
        """Return the fields `names`, which are among `KINEMATIC_FIELDS` or are "sensordata"."""
        stages = [mjx.kinematics]
        if not _POSE_FIELDS.issuperset(names):
            stages += [mjx.com_pos, mjx.com_vel]
        stages += [mjx.subtree_vel] * bool(SUBTREE_FIELDS & set(names))
        stages += [mjx.sensor_pos, mjx.sensor_vel] * ("sensordata" in names)

        def run_stages(model: mjx.Model, data: mjx.Data) -> mjx.Data:
            for stage in stages:
                data = stage(model, data)
            return data

        mocap_poses = {name: value for name, value in inputs.items() if name in _POSE_FIELDS}
        data = self._call_mjx(run_stages, self._randomize_model(parameters, {}), physics, mocap_poses)
        return {name: getattr(wrap_data(data), name) for name in names}

    def _require_supported(self, model: mujoco.MjModel) -> None:
        pass

    def _put_model(self, model: mujoco.MjModel, device: Any) -> tuple[mjx.Model, mjx.Data]:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        model.geom_contype[:] = model.geom_conaffinity[:] = 0
        model.opt.integrator, model.opt.cone = (
            mujoco.mjtIntegrator.mjINT_EULER,
            mujoco.mjtCone.mjCONE_PYRAMIDAL,
        )
        return super()._put_model(model, device)
