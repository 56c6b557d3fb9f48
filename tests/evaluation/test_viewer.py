"""`play` in the interactive viewer, mostly with a fake window and a fake clock."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.evaluation import viewer
from mjx_rwtq.evaluation.viewer import DOWN, END, ENTER, HOME, UP, KeyboardController
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_env
from support import COMMAND, Slider

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
POLICY = FORMAT_1 / "policy.npz"


class FakeWindow:
    """A window and a clock. `events` maps a frame number to a callback that runs when it is shown."""

    def __init__(self):
        self.now, self.is_open, self.events, self.times, self.overlays = 0.0, True, {}, [], []

    def sleep(self, seconds):
        self.now += seconds

    @contextlib.contextmanager
    def open(self, model, pose, on_key):
        self.press_key = on_key
        yield self

    def show_frame(self, pose, overlay):
        self.times.append(self.now)
        self.overlays.append(overlay)
        self.events.get(len(self.times), lambda: None)()


@pytest.fixture
def window(monkeypatch):
    window = FakeWindow()
    monkeypatch.setattr(viewer, "require_display", lambda: None)
    monkeypatch.setattr(viewer, "open_window", window.open)
    clock = types.SimpleNamespace(monotonic=lambda: window.now, sleep=window.sleep)
    monkeypatch.setattr(viewer, "time", clock)
    return window


def test_viewer_runs_episodes_until_window_closes(cli, window):
    first_length, second_length = map(int, mjx_rwtq.evaluate(POLICY, episodes=2, seed=3)["lengths"])
    window.events[first_length + 1 + second_length + 1] = lambda: setattr(window, "is_open", False)
    code, out, _ = cli("play", POLICY, "--seed", 3)
    assert code == 0 and out.startswith(f"Stopped in episode 2: {second_length:,} steps")
    assert [overlay["Episode"] for overlay in window.overlays] == ["1"] * (first_length + 1) + ["2"] * (
        second_length + 1
    )


def test_viewer_keeps_real_time_and_limits_catch_up_after_stall(window):
    window.events = {2: lambda: window.sleep(0.03), 4: lambda: window.sleep(5)}
    mjx_rwtq.play(POLICY, seconds=0.41)
    expected_intervals = [0.04, 0.04, 0.04, 5, 0, 0, 0.02, 0.04, 0.04, 0.04]
    np.testing.assert_allclose(np.diff(window.times), expected_intervals, atol=1e-9)


def test_viewer_reloads_newer_policy_unless_corrupt_or_incompatible(window, tmp_path, caplog):
    run = shutil.copytree(FORMAT_1 / "sac-rwtq", tmp_path / "run")
    policy = mjx_rwtq.load_policy(run)

    def encode_policy(**changes):
        return dataclasses.replace(policy, metadata=policy.metadata | changes).to_bytes()

    def write_best_policy(content):
        (run / "best.npz").write_bytes(content)
        os.utime(run / "best.npz", (window.now, window.now))
        window.sleep(1)

    window.events = {
        2: lambda: write_best_policy(b"half"),
        5: lambda: write_best_policy(encode_policy(steps=1, task="Hopper-v5")),
        8: lambda: write_best_policy(encode_policy(steps=77_000)),
    }
    mjx_rwtq.play(run, seconds=0.5)
    shown_steps = [overlay["Training step"] for overlay in window.overlays]
    assert shown_steps[:8] == [f"{policy.metadata['steps']:,}"] * 8 and shown_steps[-1] == "77,000"
    assert "for another task" in caplog.text


class CommandSlider(Slider):
    command_ranges = {"forward": (-1, 1), "turn": (-2, 2)}  # noqa: RUF012

    def reset(self, key):
        return super().reset(key)._replace(memory=jnp.full(2, 9.0))

    def with_command(self, memory, command):
        return command

    def next_memory(self, memory, data, action):
        return memory

    def observe(self, data, memory):
        return memory


def test_keyboard_command_persists_across_episodes(window):
    class RecordingPolicy:
        metadata = {"task": "test_viewer.py:CommandSlider", "steps": 0}  # noqa: RUF012

        def __call__(self, observations):
            observed.append(observations[0].tolist())
            return np.zeros((1, 1))

    observed = []
    window.events[1] = lambda: [window.press_key(key) for key in (UP, ENTER, DOWN)]
    window.events[8] = lambda: window.press_key(HOME)
    mjx_rwtq.play(RecordingPolicy(), task=CommandSlider, seconds=0.023)
    task_command, user_command = [9, 9], [0.2, -0.4]
    np.testing.assert_allclose(observed, [task_command, user_command, user_command] * 2 + [task_command] * 3)
    assert (
        window.overlays[1].items() >= {"  forward": "0.2", "> turn": "-0.4", "Enter": "select next"}.items()
    )


def test_task_without_command_ranges_rejects_commands():
    envs, keyboard = make_evaluation_env(Slider(), 1), KeyboardController({})
    keyboard.handle_key(UP)
    assert keyboard.command is None and keyboard.get_overlay() == {}
    envs.reset(seed=0)
    with pytest.raises(InputError, match="takes no command"):
        envs.set_command([[1]])


@pytest.mark.parametrize(
    ("keys", "command"),
    [
        ([UP] * 9, [1, 0.2]),
        ([UP] * 3 + [DOWN] * 3, [0, 0.2]),
        ([ENTER, UP, ENTER, DOWN, ord("W")], [-0.2, 0.3]),
        ([UP, ENTER, UP, END], [0, 0.2]),
    ],
)
def test_keyboard_adjusts_command_within_ranges(keys, command):
    keyboard = KeyboardController({"forward": (-1, 1), "height": (0.2, 1.2)})
    for key in keys:
        keyboard.handle_key(key)
    assert keyboard.command.tolist() == command


def play_in_subprocess(*launcher):
    headless_env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    command = [*launcher, *COMMAND, "play", POLICY, "--seconds", "0.2"]
    return subprocess.run(
        command, env=headless_env | {"XDG_SESSION_TYPE": "x11"}, capture_output=True, text=True, timeout=120
    )


def test_play_without_display_prints_one_line_error():
    process = play_in_subprocess()
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and "needs a display" in line and "--output" in line


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_real_viewer_opens_and_closes():
    process = play_in_subprocess("xvfb-run", "--auto-servernum")
    assert process.returncode == 0 and process.stdout.startswith("Stopped in episode"), process.stderr


def test_play_on_macos_names_mjpython(cli, monkeypatch):
    monkeypatch.setattr(viewer, "sys", types.SimpleNamespace(platform="darwin"))
    result = cli("play", POLICY)
    assert result.code == 2 and "mjpython -m mjx_rwtq play" in result.err
