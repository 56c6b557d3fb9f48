"""The `Task` interface and the built-in tasks. Listing the tasks imports neither JAX nor MuJoCo."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rwtq_envs.task import Task


class MissingModelError(Exception):
    """A robot model is unavailable. The message explains how to obtain it."""


class TaskEntry(NamedTuple):
    entry_point: str  # "module:Class", relative to this package.
    summary: str
    # A discrete task is the Gymnasium task `based_on`, in which action `k` selects the control `levels[k]`.
    based_on: str | None = None
    levels: tuple[float, ...] = ()
    in_gymnasium: bool = True  # If true, evaluation uses Gymnasium's environment.
    reads_data: bool = False  # If true, the task reads a user's files, and its `data_hash` identifies them.


CATALOG = {
    "HalfCheetah-v5": TaskEntry("planar:HalfCheetah", "a planar cat-like runner; 17 observations, 6 actions"),
    "Hopper-v5": TaskEntry("planar:Hopper", "a planar one-legged hopper; 11 observations, 3 actions"),
    "Walker2d-v5": TaskEntry("planar:Walker2d", "a planar biped; 17 observations, 6 actions"),
    "Humanoid-v5": TaskEntry("humanoid:Humanoid", "a 3D humanoid; 348 observations, 17 actions"),
    "HumanoidStandup-v5": TaskEntry("humanoid:HumanoidStandup", "the humanoid, standing up from the floor"),
    "Ant-v5": TaskEntry("ant:Ant", "a 3D quadruped; 105 observations, 8 actions"),
    "Swimmer-v5": TaskEntry("planar:Swimmer", "three links in a fluid; 8 observations, 2 actions"),
    "Reacher-v5": TaskEntry("arms:Reacher", "a two-joint arm and a target; 10 observations, 2 actions"),
    "Pusher-v5": TaskEntry("arms:Pusher", "an arm that pushes a puck to a goal; 23 observations, 7 actions"),
    "InvertedDoublePendulum-v5": TaskEntry(
        "pendulum:InvertedDoublePendulum", "two poles on a cart; 9 observations, 1 action"
    ),
    "InvertedPendulum-v5": TaskEntry("pendulum:InvertedPendulum", "a cart-pole; 4 observations, 1 action"),
    "InvertedPendulumDiscrete-v0": TaskEntry(
        "pendulum:InvertedPendulum",
        "the cart-pole with 5 discrete force levels, for DQN",
        based_on="InvertedPendulum-v5",
        levels=(-1.0, -0.25, 0.0, 0.25, 1.0),
    ),
    "HalfCheetah-v4": TaskEntry("planar:HalfCheetahV4", "the version closest to the paper's; the same as v5"),
    "Hopper-v4": TaskEntry("planar:HopperV4", "as v5, but the terminal step still earns the healthy reward"),
    "Walker2d-v4": TaskEntry("planar:Walker2dV4", "rewards as in Hopper-v4; its feet differ in friction"),
    "Humanoid-v4": TaskEntry("humanoid:HumanoidV4", "as in Hopper-v4, and no contact cost; 376 observations"),
    "Go1Joystick-v0": TaskEntry(
        "robots.go1:Go1Joystick", "Unitree's quadruped, tracking a velocity command", in_gymnasium=False
    ),
    "Go1JoystickRough-v0": TaskEntry(
        "robots.go1:Go1JoystickRough", "the quadruped on slopes and steps of up to 10 cm", in_gymnasium=False
    ),
    "G1Joystick-v0": TaskEntry(
        "robots.g1:G1Joystick", "Unitree's humanoid, tracking a velocity command", in_gymnasium=False
    ),
    "G1Velocity-v0": TaskEntry(
        "robots.g1_velocity:G1Velocity", "Holosoma's velocity task: all 29 joints of G1", in_gymnasium=False
    ),
    "G1VelocityRough-v0": TaskEntry(
        "robots.g1_velocity:G1VelocityRough", "the same on Holosoma's rough terrain", in_gymnasium=False
    ),
    "G1Tracking-v0": TaskEntry(
        "robots.g1_tracking:G1Tracking",
        "G1, tracking the motion clips of --option clips=PATH",
        in_gymnasium=False,
        reads_data=True,
    ),
    "PandaLift-v0": TaskEntry(
        "robots.panda:PandaLift", "Franka Emika's arm, carrying a cube to a goal", in_gymnasium=False
    ),
}

# The keyword arguments of Gymnasium's environments that affect only rendering.
CAMERA_KEYWORDS = (
    *("width", "height", "camera_id", "camera_name"),
    *("default_camera_config", "max_geom", "visual_options"),
)


def get_task_class(task_id: str) -> "type[Task]":
    module, _, name = CATALOG[task_id].entry_point.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def load(task_id: str, **options: Any) -> "Task":
    """Instantiate a built-in task. The `options` of a Gymnasium task are Gymnasium's keyword arguments."""
    task = get_task_class(task_id)(**options)
    task.levels = CATALOG[task_id].levels
    return task


def is_gymnasium_task(task: "Task") -> bool:
    """Return whether `task` is a built-in port of a Gymnasium environment. A user's subclass is not."""
    ports = ("gymnasium_task:InfoWrapper", *(x.entry_point for x in CATALOG.values() if x.in_gymnasium))
    return f"{type(task).__module__}:{type(task).__name__}" in (f"{__name__}.{port}" for port in ports)
