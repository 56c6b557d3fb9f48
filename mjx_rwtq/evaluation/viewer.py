"""Runs a policy in real time in MuJoCo's interactive viewer, with commands from the keyboard."""

import contextlib
import copy
import itertools
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from mjx_rwtq.errors import InputError
from mjx_rwtq.evaluation.scene import EpisodePlayer, find_robot_body, set_up_camera
from mjx_rwtq.policy.policy import PolicyLike
from mjx_rwtq.runtime.console import format_number
from mjx_rwtq.runtime.mujoco_state import set_pose

_log = logging.getLogger(__name__)

# GLFW key codes. The viewer already binds every letter, and the left and right arrows.
ENTER, DOWN, UP, HOME, END = 257, 264, 265, 268, 269
_KEY_HELP = {"Up / Down": "raise / lower", "Enter": "select next", "End": "zero all", "Home": "automatic"}
_PRESSES_PER_RANGE = 10

_MAX_LAG_SECONDS = 0.1  # Playback catches up by at most this much after a stall.
_POLL_SECONDS, _OVERLAY_SECONDS, _JOIN_TIMEOUT_SECONDS = 1.0, 0.05, 10
_COMPATIBILITY_KEYS = "task", "task_options", "observation_size", "action_size", "action_levels"


class ViewerFrame(NamedTuple):
    episode: int
    step: int
    pose: np.ndarray
    total_reward: float


def run_viewer(policy: PolicyLike, player: EpisodePlayer, seed: int, seconds: float | None) -> ViewerFrame:
    """Show episodes until the window closes or `seconds` have been simulated. Return the last frame."""
    keyboard = KeyboardController(player.command_ranges)
    all_frames = (
        ViewerFrame(episode, step, pose, total_reward)
        for episode in itertools.count()
        for step, (pose, total_reward) in enumerate(player.run_episode(policy, seed + episode))
    )
    frames = itertools.islice(all_frames, player.count_poses(seconds))
    first_frame = next(frames)
    with open_window(player.model, first_frame.pose, keyboard.handle_key) as window:
        deadline = time.monotonic()
        for frame in itertools.chain([first_frame], frames):
            time.sleep(max(deadline - time.monotonic(), 0))
            deadline = max(deadline, time.monotonic() - _MAX_LAG_SECONDS) + player.dt
            overlay = {
                "Training step": f"{policy.metadata['steps']:,}",
                "Episode": f"{frame.episode + 1:,}",
                "Return": format_number(frame.total_reward, 1),
            }
            window.show_frame(frame.pose, overlay | keyboard.get_overlay())
            if not window.is_open:
                break
            if (command := keyboard.command) is not None:
                player.set_command(command)  # At every step, because the task may resample it at any time.
    return frame


class ReloadingPolicy:
    """The newest policy at `path`. Policies are stateless, so one can replace another mid-episode."""

    def __init__(self, policy: PolicyLike, path: Path, load_policy: Callable[[], PolicyLike]) -> None:
        self._policy, self._path, self._load_policy = policy, path, load_policy
        self._mtimes: dict[Path, int] = {}  # Empty, because a file may have changed while the task loaded.
        self._next_poll_time = 0.0

    @property
    def metadata(self) -> dict[str, Any]:
        return self._policy.metadata

    def __call__(self, observation: ArrayLike) -> np.ndarray:
        if time.monotonic() >= self._next_poll_time:
            self._next_poll_time = time.monotonic() + _POLL_SECONDS
            # Keep the current policy if the file is missing or partially written.
            with contextlib.suppress(InputError, OSError):
                self._reload_if_modified()
        return self._policy(observation)

    def _reload_if_modified(self) -> None:
        paths = self._path.glob("*.npz") if self._path.is_dir() else [self._path]
        previous_mtimes, self._mtimes = self._mtimes, {path: path.stat().st_mtime_ns for path in paths}
        if self._mtimes == previous_mtimes:
            return
        policy = self._load_policy()
        if any(policy.metadata.get(key) != self.metadata.get(key) for key in _COMPATIBILITY_KEYS):
            _log.warning("warning: %s now contains a policy for another task, which is ignored.", self._path)
        else:
            self._policy = policy


class KeyboardController:
    """Sets a task's command from key presses. `ranges` gives the (low, high) of each component."""

    def __init__(self, ranges: Mapping[str, tuple[float, float]]) -> None:
        self._names, self._selected = list(ranges), 0
        self._low, self._high = np.reshape(list(ranges.values()), (len(ranges), 2)).T
        # None while the task samples its commands. Never modified in place: another thread reads it.
        self.command: np.ndarray | None = None

    def handle_key(self, key: int) -> None:
        if not self._names:
            return
        neutral = np.clip(0.0, self._low, self._high)
        if key == ENTER:
            self._selected = (self._selected + 1) % len(self._names)
        elif key in (UP, DOWN):
            step = (self._high - self._low) / _PRESSES_PER_RANGE * (np.arange(len(neutral)) == self._selected)
            current = neutral if self.command is None else self.command
            # Rounding makes opposite presses cancel to exactly zero, which a task may interpret as "stand".
            self.command = (current + (step if key == UP else -step)).round(9).clip(self._low, self._high)
        elif key == END:
            self.command = neutral
        elif key == HOME:
            self.command = None

    def get_overlay(self) -> dict[str, str]:
        command, selected = self.command, self._selected
        rows = {
            f"{'>' if k == selected else ' '} {name}": "auto" if command is None else f"{command[k]:z.3g}"
            for k, name in enumerate(self._names)
        }
        return rows | _KEY_HELP if rows else {}


def require_display() -> None:
    """Raise `InputError` if the viewer would hang for lack of a display, or exit for lack of OpenGL."""
    if sys.platform == "darwin":
        from mujoco import viewer

        if getattr(viewer, "_MJPYTHON", True) is None:  # The mjpython launcher sets this private attribute.
            raise InputError(
                "on macOS the viewer needs MuJoCo's launcher; run `mjpython -m mjx_rwtq play ...`, "
                "or pass --output with an .mp4, .gif or .html file"
            )
        return  # GLFW may be called only from the main thread, and mjpython runs Python on another.
    with warnings.catch_warnings(record=True, action="always") as glfw_errors:
        try:
            if _can_open_window():
                return
            cause = str(glfw_errors[0].message) if glfw_errors else "GLFW could not create a window"
        except ImportError as error:
            cause = str(error)
    raise InputError(
        f"the viewer needs a display with OpenGL ({cause}); "
        "to record an episode instead, pass --output with an .mp4, .gif or .html file"
    )


def _can_open_window() -> bool:
    import glfw

    if not glfw.init():
        return False
    glfw.window_hint(glfw.VISIBLE, False)
    window = glfw.create_window(16, 16, "", None, None)
    glfw.default_window_hints()
    if window:
        glfw.destroy_window(window)
    return bool(window)


class ViewerWindow:
    def __init__(self, viewer: Any, data: mujoco.MjData) -> None:
        self._viewer, self._data = viewer, data
        self._overlay: Mapping[str, str] = {}
        self._is_closing = threading.Event()
        # `set_texts` blocks until the next rendered frame, which the simulation must not wait for.
        self._overlay_thread = threading.Thread(target=self._update_overlay, daemon=True)
        self._overlay_thread.start()

    @property
    def is_open(self) -> bool:
        return self._viewer.is_running()

    def show_frame(self, pose: np.ndarray, overlay: Mapping[str, str]) -> None:
        set_pose(self._data, pose)
        self._overlay = overlay
        self._viewer.sync(state_only=True)  # Otherwise it copies the whole model, including the terrain.

    def close(self) -> None:
        self._is_closing.set()
        self._overlay_thread.join(_JOIN_TIMEOUT_SECONDS)
        self._viewer.close()

    def _update_overlay(self) -> None:
        while not self._is_closing.wait(_OVERLAY_SECONDS) and self.is_open:
            overlay = self._overlay
            self._viewer.set_texts((None, None, "\n".join(overlay), "\n".join(overlay.values())))


@contextlib.contextmanager
def open_window(
    model: mujoco.MjModel, pose: np.ndarray, on_key: Callable[[int], None]
) -> Iterator[ViewerWindow]:
    """Show a copy of `model`, so the GUI cannot affect the physics. `on_key` runs on the viewer's thread."""
    from mujoco.viewer import launch_passive

    model, initial_camera = copy.copy(model), mujoco.MjvCamera()
    set_up_camera(model, pose, initial_camera)
    data, existing_threads = mujoco.MjData(model), set(threading.enumerate())
    set_pose(data, pose)
    viewer = launch_passive(model, data, key_callback=on_key, show_left_ui=False, show_right_ui=False)
    viewer_threads = set(threading.enumerate()) - existing_threads
    window = ViewerWindow(viewer, data)
    try:
        with viewer.lock():
            camera = viewer.cam
            camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, find_robot_body(model)
            camera.lookat, camera.distance = initial_camera.lookat, initial_camera.distance
            camera.azimuth, camera.elevation = initial_camera.azimuth, initial_camera.elevation
        yield window
    finally:
        window.close()
        for thread in viewer_threads:  # The process crashes if it exits while they are still rendering.
            thread.join(_JOIN_TIMEOUT_SECONDS)
