"""`evaluate` and `play`."""

import logging
from typing import Any

from mjx_rwtq.api.policies import load_policy, resolve_output_path, write_output
from mjx_rwtq.api.simulation import make_evaluation_envs
from mjx_rwtq.config.parsers import IntegerParser, make_positive_parser, parse_options
from mjx_rwtq.config.settings import EPISODES, PHYSICS, SEED, SIMULATORS, Settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.policy.policy import PolicyLike
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.runtime.files import PathLike, expand_user_path
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.user_code.source import TaskSource

_log = logging.getLogger(__name__)
_MAX_SIMULATOR_GAP = 0.1
_PIXEL_COUNT = IntegerParser(16, 4096)


@use_jax_defaults()
def evaluate(
    policy: PathLike | PolicyLike,
    episodes: int | None = None,
    sim: str = "mujoco",
    seed: int = 0,
    which: str = "best",
    physics: str = "auto",
    task: str | type | None = None,
) -> dict[str, Any]:
    """Evaluate a policy's deterministic actions on whole episodes.

    Args:
        policy: A run directory, a policy file or a loaded policy.
        episodes: The number of episodes. By default it grows with the variance of their returns.
        sim: "mujoco" (C MuJoCo), "mjx" or "both".
        seed: The seed of the first episode.
        which: A run's "best" or "last" policy.
        physics: The backend, if `sim` includes "mjx".
        task: A user's task, as `file.py:Name` or a class, if its file has moved.

    Returns:
        Statistics such as `mean_return`, `returns` and `diverged_episodes`, under each simulator's name and
        at the top level, where C MuJoCo's take precedence. A diverged episode gets a worst-case return.
    """
    batch_size = Settings.eval_episodes if episodes is None else EPISODES("episodes", episodes)
    sim, seed, physics = SIMULATORS("sim", sim), SEED("seed", seed), PHYSICS("physics", physics)
    loaded, source = _load_policy_and_task(policy, which, task)
    sim = "mjx" if source.is_external_env else sim  # It has no other simulator.
    if sim == "mujoco" and physics not in ("auto", "mujoco"):
        _log.warning("This evaluation uses C MuJoCo. To evaluate on --physics %s, add --sim mjx.", physics)

    from mjx_rwtq.evaluation.evaluator import AdaptiveEvaluator, VectorEvaluator, make_evaluator

    summaries: dict[str, dict[str, Any]] = {}
    for name in ("mujoco", "mjx") if sim == "both" else (sim,):
        with log_phase("Preparing the physics"):
            envs = make_evaluation_envs(source, batch_size, physics) if name == "mjx" else None
            evaluator = VectorEvaluator(envs, seed) if envs else make_evaluator(source, batch_size, seed)
        with log_phase(f"Evaluating {batch_size:,}{'' if episodes else ' or more'} episodes"):
            evaluation = (
                evaluator.evaluate(loaded)
                if episodes
                else AdaptiveEvaluator(evaluator, loaded).evaluate_to_precision()
            )
        summaries[name] = evaluation.to_dict() | ({"physics": envs.physics} if envs else {})
    result: dict[str, Any] = {"task": source.id, "options": dict(source.options), "sim": sim}
    result |= next(iter(summaries.values())) | summaries
    if sim == "both":
        reference, mjx = (summary["mean_return"] for summary in summaries.values())
        result["gap"] = gap = abs(mjx - reference) / (max(abs(reference), result["std_return"]) or 1)
        result["gap_flagged"] = gap > _MAX_SIMULATOR_GAP
        if gap > _MAX_SIMULATOR_GAP:
            _log.warning(
                "MJX and C MuJoCo differ by %.0f%%. Trust C MuJoCo, or try more episodes.", 100 * gap
            )
    return result


@use_jax_defaults()
def play(
    policy: PathLike | PolicyLike,
    output: PathLike | None = None,
    seed: int = 0,
    seconds: float | None = None,
    which: str = "best",
    width: int = 640,
    height: int = 480,
    task: str | type | None = None,
) -> dict[str, Any]:
    """Record one episode in C MuJoCo, or show a policy in MuJoCo's viewer.

    Args:
        policy: A run directory, a policy file or a loaded policy. The viewer reloads a path that changes.
        output: An `.mp4`, `.gif` or `.html` file. If None, the viewer runs until it is closed.
        seed: The seed of the first episode.
        seconds: A limit on the simulated time.
        which: A run's "best" or "last" policy.
        width: The video's width in pixels.
        height: The video's height in pixels.
        task: A user's task, as `file.py:Name` or a class, if its file has moved.

    Returns:
        `output`, and the `return` and `length` of the last episode.
    """
    seed, width, height = SEED("seed", seed), _PIXEL_COUNT("width", width), _PIXEL_COUNT("height", height)
    seconds = None if seconds is None else make_positive_parser(1e6)("seconds", seconds)
    if output is None:
        return _play_in_viewer(policy, which, task, seed, seconds)
    path = resolve_output_path(output, (".mp4", ".gif", ".html"))
    suffix = path.suffix.lower()
    if suffix == ".mp4" and (width % 2 or height % 2):
        raise InputError(f"an .mp4 needs an even width and height, not {width} by {height}")
    loaded, source = _load_policy_and_task(policy, which, task)

    from mjx_rwtq.evaluation import scene, video, web_page

    with log_phase("Playing an episode"):
        episode = scene.record_episode(loaded, source, seed, seconds)
    with log_phase(f"Rendering {len(episode.poses) - 1:,} steps"):
        content = (
            web_page.render_html(episode)
            if suffix == ".html"
            else video.render_video(episode, suffix, width, height)
        )
    write_output(path, content)
    return {"output": str(path), "return": episode.total_reward, "length": len(episode.poses) - 1}


def _play_in_viewer(
    policy: PathLike | PolicyLike, which: str, task: Any, seed: int, seconds: float | None
) -> dict[str, Any]:
    loaded, source = _load_policy_and_task(policy, which, task)

    from mjx_rwtq.evaluation.scene import EpisodePlayer
    from mjx_rwtq.evaluation.viewer import ReloadingPolicy, require_display, run_viewer

    require_display()
    if not callable(policy):
        loaded = ReloadingPolicy(loaded, expand_user_path(policy), lambda: load_policy(policy, which))
    with log_phase("Preparing the physics"):
        player = EpisodePlayer(source)
    last = run_viewer(loaded, player, seed, seconds)
    return {"output": None, "return": last.total_reward, "length": last.step, "episodes": last.episode + 1}


def _load_policy_and_task(
    policy: PathLike | PolicyLike, which: str, name: Any
) -> tuple[PolicyLike, TaskSource]:
    loaded = policy if callable(policy) else load_policy(policy, which)
    fingerprint = loaded.metadata.get("task_origin")
    options = parse_options("the policy's task_options", loaded.metadata.get("task_options") or {})
    source = TaskSource.from_stored(loaded.metadata["task"], fingerprint, name, options)
    with log_phase(f"Loading {source.id}"):
        if options:  # Loading validates these untrusted options. Gymnasium would open any file they name.
            _ = source.task
        changed = source.describe_changes(fingerprint)
    if source.is_gymnasium_task:
        _check_action_shape(loaded.metadata, source.id)
    if changed:
        _log.warning("warning: the %s of %s has changed since this policy was trained.", changed, source.id)
    return loaded, source


def _check_action_shape(metadata: dict[str, Any], task: str) -> None:
    """Raise a clear error where Gymnasium would raise an obscure one."""
    from mjx_rwtq.evaluation.evaluator import make_gymnasium_env

    shape = () if metadata["output"] == "argmax" else (metadata["action_size"],)
    if shape != (expected := make_gymnasium_env(task).action_space.shape):
        raise InputError(
            f"the policy's actions have shape {shape}, but {task} takes {expected}; export it again"
        )
