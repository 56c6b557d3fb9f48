"""Step seeded random models in a compiled kernel and in C MuJoCo, and list those that differ."""

import argparse
import itertools
import multiprocessing
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.compiler import Kernel
from mjx_rwtq.runtime import hardware
from mjx_rwtq.sim.backends.mjx_engine import make_kernel_engine
from mjx_rwtq.sim.backends.mujoco_engine import suppress_mujoco_log
from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError
from mjx_rwtq.sim.state import PhysicsState, SimState
from mjx_rwtq.sim.validation.backend_check import MEDIAN_TOLERANCE, P90_TOLERANCE
from rwtq_envs.task import Data, Memory, Snapshot, Task

_EPISODE_COUNT, _EPISODE_STEPS = 8, 128
_MAX_SPEED = 100  # Above this speed C MuJoCo is diverging, and the episode ends.
# The geom types that MJX can collide with each ground type, and with each other.
_SHAPES = {
    "plane": (("sphere", "capsule"), ("sphere", "capsule", "box", "cylinder", "ellipsoid")),
    "box": (("sphere", "capsule"),),
    "cylinder": (("sphere", "capsule"),),
    "hfield": (("sphere",), ("sphere", "capsule")),
}


class ModelGenerator:
    """Generates MJCF with one or two kinematic trees of up to three bodies above a ground geom."""

    def __init__(self, seed: int) -> None:
        self._rng, self._scalar_joints, self._sites = np.random.default_rng(seed), [], []
        self._ground = self._choose("plane", "plane", "box", "cylinder", "hfield")
        self._shapes = self._choose(*_SHAPES[self._ground])

    def generate_xml(self) -> str:
        trees = [self._generate_tree(index) for index in range(self._choose(1, 1, 2))]
        flags = ("eulerdamp", "refsafe", "damper", "spring", "limit", "frictionloss", "clampctrl")
        option = _format_element(
            "option",
            _format_element("flag", **{flag: "disable" for flag in flags if self._bernoulli(0.08)}),
            timestep=self._choose(0.002, 0.004, 0.005),
            integrator=self._choose("Euler", "Euler", "implicitfast", "implicitfast", "RK4"),
            cone=self._choose("pyramidal", "pyramidal", "elliptic"),
            impratio=self._choose(1, self._log_uniform(0.1, 10), self._log_uniform(10, 1000)),
            tolerance=1e-12,
        )
        worldbody = _format_element("worldbody", self._generate_ground(), *trees)
        elevation = self._rng.uniform(size=64)
        field = _format_element(
            "hfield", name="field", nrow=8, ncol=8, size=(0.7, 0.7, 0.05, 0.2), elevation=elevation
        )
        asset = _format_element("asset", field * (self._ground == "hfield"))
        return _format_element(
            "mujoco", option, asset, worldbody, *self._generate_couplings(), self._generate_sensors()
        )

    def _generate_ground(self) -> str:
        shape: dict[str, Any] = {
            "plane": {"size": (2, 2, 1)},
            "box": {"size": (0.4, 0.3, 0.2), "pos": (0, 0, -0.2)},
            "cylinder": {"size": (0.4, 0.2), "pos": (0, 0, -0.2)},
            "hfield": {"hfield": "field", "pos": (0, 0, -0.05)},
        }[self._ground]
        surface = self._sample_surface()
        surface |= {"euler": self._rng.uniform(-8, 8, 3), "contype": 1, "conaffinity": 1}
        return _format_element("geom", name="ground", type=self._ground, **shape, **surface)

    def _generate_tree(self, index: int) -> str:
        children = [
            self._generate_body(self._rng.uniform(-0.15, 0.15, 3)) for _ in range(self._choose(0, 1, 1, 2))
        ]
        root_joints = self._choose(
            "<freejoint/>", "<freejoint/>", '<joint type="slide"/><joint axis="0 1 0"/>'
        )
        return self._generate_body(
            (0.05 * index, 0, 0.15 + 0.2 * index), *children, joints=root_joints, is_chain=True
        )

    def _generate_body(self, position: Any, *children: str, joints: str = "", is_chain: bool = False) -> str:
        if is_chain and len(children) == 2 and self._bernoulli(0.5):
            children = (children[0].removesuffix("</body>") + children[1] + "</body>",)
        shape = self._choose(*self._shapes)
        size = self._rng.uniform(0.04, 0.1, {"sphere": 1, "capsule": 2, "cylinder": 2}.get(shape, 3))
        geom = _format_element(
            "geom",
            type=shape,
            size=size,
            euler=self._rng.uniform(-90, 90, 3),
            density=self._log_uniform(100, 10_000),
            contype=1,
            conaffinity=int(shape in ("sphere", "capsule") and len(self._shapes) <= 2),
            **self._sample_surface(),
        )
        self._sites.append(name := f"site{len(self._sites)}")
        site = _format_element("site", name=name, size=0.12)
        return _format_element("body", joints or self._generate_joint(), geom, site, *children, pos=position)

    def _generate_joint(self) -> str:
        type_name = self._choose("hinge", "hinge", "hinge", "slide", "ball")
        optional = {
            "range": {"hinge": (-20, 30), "slide": (-0.05, 0.05), "ball": (0, 30)}[type_name],
            "damping": self._log_uniform(0.01, 3),
            "armature": self._log_uniform(0.001, 0.1),
            "stiffness": self._log_uniform(0.1, 20),
            "frictionloss": self._log_uniform(0.01, 1),
            "solimplimit": self._sample_solimp(),
        }
        attributes = {name: value for name, value in optional.items() if self._bernoulli(0.4)}
        if type_name != "ball":
            self._scalar_joints.append(name := f"joint{len(self._scalar_joints)}")
            attributes |= {"name": name, "axis": self._rng.normal(size=3)}
        return _format_element("joint", type=type_name, **attributes)

    def _sample_surface(self) -> dict[str, Any]:
        sliding = self._choose(0, self._log_uniform(1e-4, 0.1), *self._rng.uniform(0.1, 2, 3))
        optional = {
            "solref": self._choose((self._log_uniform(0.005, 0.05), self._rng.uniform(0.7, 2)), (-3000, -80)),
            "solimp": self._sample_solimp(),
            "margin": 0.005 * (self._ground != "hfield"),
            "priority": 1,
        }
        friction = sliding, self._log_uniform(1e-3, 0.03), self._log_uniform(1e-4, 0.01)
        surface = {"friction": friction, "condim": self._choose(1, 3, 3, 3, 4, 6)}
        return surface | {name: value for name, value in optional.items() if self._bernoulli(0.3)}

    def _sample_solimp(self) -> tuple[float, ...]:
        ends = self._choose((0.015, 1), (0.99, 0.999), self._rng.uniform(0.5, 0.99, 2))
        return *ends, self._log_uniform(0.001, 0.03), self._rng.uniform(0.2, 0.8), self._choose(1, 2, 3)

    def _generate_couplings(self) -> tuple[str, str, str]:
        """Return the tendon, equality and actuator elements."""
        tendons, equalities = [], []
        targets: list[dict[str, Any]] = [{"joint": name} for name in self._scalar_joints]
        targets.append({"site": "site0", "gear": (0, 1, 0, 0, 0, 0)})
        for first, second in itertools.islice(itertools.pairwise(self._scalar_joints), 1):
            if self._bernoulli(0.5):
                joints = (
                    _format_element("joint", joint=name, coef=self._rng.normal()) for name in (first, second)
                )
                tendons.append(
                    _format_element("fixed", *joints, name="tendon", damping=self._log_uniform(0.05, 2))
                )
                targets.append({"tendon": "tendon"})
            if self._bernoulli(0.2):
                equalities.append(_format_element("joint", joint1=first, joint2=second))
        actuators = []
        for target in targets:
            servo = {"kp": self._log_uniform(1, 30), "kv": self._log_uniform(0.02, 0.5)}
            type_name, gains = self._choose(
                ("motor", {}), ("position", servo), ("position", servo | {"timeconst": 0.05})
            )
            limits = {"ctrlrange": (-1, 1)} | ({"forcerange": (-2, 2)} if self._bernoulli(0.3) else {})
            actuators.append(_format_element(type_name, **target, **gains, **limits))
        groups = {"tendon": tendons, "equality": equalities, "actuator": actuators}
        return tuple(_format_element(name, *elements) for name, elements in groups.items())

    def _generate_sensors(self) -> str:
        fields = "found force torque dist pos normal tangent"
        sensors = (
            _format_element("touch", site=self._choose(*self._sites)),
            _format_element("contact", geom1="ground", data=fields, reduce="mindist"),
            _format_element("accelerometer", site=self._choose(*self._sites)),
        )
        return _format_element("sensor", *(sensor for sensor in sensors if self._bernoulli(0.2)))

    def _choose(self, *options: Any) -> Any:
        return options[self._rng.integers(len(options))]

    def _bernoulli(self, probability: float) -> bool:
        return self._rng.uniform() < probability

    def _log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self._rng.uniform(np.log(low), np.log(high))))


def _format_element(tag: str, *children: str, **attributes: Any) -> str:
    attribute_text = "".join(
        f' {name}="{" ".join(map(str, np.ravel(value)))}"' for name, value in attributes.items()
    )
    return f"<{tag}{attribute_text}>{''.join(children)}</{tag}>"


class XmlTask(Task):
    def __init__(self, xml: str) -> None:
        self._xml = xml

    def spec(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_string(self._xml)

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        return jnp.concatenate([data.qvel, data.sensordata])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return jnp.zeros(())


class UnstableModelError(Exception):
    """C MuJoCo diverges in the first step of every episode."""


class ModelErrors(NamedTuple):
    """Percentiles, over states in contact, of the maximum velocity or sensor error after one step."""

    state_count: int
    divergence_count: int
    median: float
    p90: float
    p99: float

    @property
    def is_acceptable(self) -> bool:
        return not self.divergence_count and self.median < MEDIAN_TOLERANCE and self.p90 < P90_TOLERANCE


def record_steps(model: mujoco.MjModel) -> tuple[PhysicsState, np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 states, controls, step results and a contact mask from random actions in C MuJoCo."""
    rng, data, rows = np.random.default_rng(0), mujoco.MjData(model), []
    for _ in range(_EPISODE_COUNT):
        mujoco.mj_resetData(model, data)
        data.qvel = rng.normal(size=model.nv)
        for step in range(_EPISODE_STEPS):
            data.ctrl = rng.uniform(-1.2, 1.2, model.nu) if step % 16 == 0 else data.ctrl
            fields = data.qpos, data.qvel, data.act, data.time, data.qacc_warmstart, data.ctrl
            state = [np.float32(field) for field in fields]
            data.qpos, data.qvel = state[:2]
            mujoco.mj_step(model, data)
            if data.warning.number.any() or abs(data.qvel).max() > _MAX_SPEED:
                break
            rows.append((*state, np.concatenate([data.qvel, data.sensordata]), data.ncon > 0))
    if not rows:
        raise UnstableModelError
    *motion, controls, results, is_in_contact = map(np.array, zip(*rows, strict=True))
    return PhysicsState(*motion, np.zeros((len(rows), 0), np.uint32)), controls, results, is_in_contact


def compute_errors(xml: str) -> tuple[np.ndarray, np.ndarray]:
    """Return per-state errors, relative to a velocity change or sensor above 1, and a contact mask."""
    task = XmlTask(xml)
    engine, model = make_kernel_engine(task, task.model), task.model

    def step(motion: PhysicsState, control: jax.Array) -> jax.Array:
        sim_state = SimState(motion, (), jnp.zeros(0), {}, {})
        return engine.step(sim_state, control, lambda data: task.observe(data, ()))[1]

    with suppress_mujoco_log():
        *inputs, expected, is_in_contact = record_steps(model)
    kernel = Kernel(step, *jax.tree.map(lambda x: x[0], inputs), platform=hardware.get_platform())
    velocities, sensors = np.split(expected, [model.nv], axis=1)
    velocity_changes = np.zeros_like(velocities) + abs(velocities - inputs[0].qvel).max(axis=1, keepdims=True)
    scales = np.maximum(np.hstack([velocity_changes, abs(sensors) + abs(sensors).mean(axis=0)]), 1)
    errors = abs(np.asarray(jax.jit(kernel)(*inputs)) - expected) / scales
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(axis=1), is_in_contact


def compare_model(xml: str) -> ModelErrors:
    errors, is_in_contact = compute_errors(xml)
    selected_errors = errors[is_in_contact] if is_in_contact.sum() > 20 else errors
    percentiles = np.percentile(selected_errors, [50, 90, 99], method="higher").tolist()
    return ModelErrors(len(errors), int((errors > _MAX_SPEED).sum()), *percentiles)


def compare_seed(seed: int) -> ModelErrors | str:
    """Return the errors of the model generated from `seed`, or the reason why it is skipped."""
    try:
        return compare_model(ModelGenerator(seed).generate_xml())
    except UnsupportedFeatureError as error:
        return error.cause
    except UnstableModelError:
        return "C MuJoCo diverges in the first step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
    seeds, compared = range(options.first_seed, options.first_seed + options.models), []
    # A kernel's code is never unloaded, so the workers are replaced.
    with multiprocessing.get_context("spawn").Pool(options.processes, maxtasksperchild=50) as pool:
        for seed, result in zip(seeds, pool.imap(compare_seed, seeds), strict=True):
            is_compared = isinstance(result, ModelErrors)
            status = "skipped" if not is_compared else "ok" if result.is_acceptable else "DIFFERS"
            print(seed, status, result, flush=True)
            compared += [result] * is_compared
    print(
        f"{sum(result.is_acceptable for result in compared)} of {len(compared)} compared models agree, "
        f"with {sum(result.divergence_count for result in compared)} divergences "
        f"in {sum(result.state_count for result in compared):,} steps."
    )


if __name__ == "__main__":
    main()
