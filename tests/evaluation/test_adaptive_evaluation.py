"""Adaptive evaluation, on synthetic tasks with known expected returns."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.evaluation.evaluator import AdaptiveEvaluator, EvaluationResult, Evaluator
from mjx_rwtq.runtime.console import format_number
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.storage.run_directory import SeedDirectory
from mjx_rwtq.training.recorder import Recorder
from support import read_untimed_rows

POLICY_PATH = Path(__file__).parents[1] / "fixtures/format-1/policy.npz"
POLICY = mjx_rwtq.load_policy(POLICY_PATH)


class BernoulliEvaluator(Evaluator):
    """Each episode succeeds with the `success_rate` in the policy's metadata."""

    episodes = 10

    def __init__(self, failure_return=0.0, success_return=1000.0, noise=0.0, length=50):
        self.outcomes, self.noise, self.length = (failure_return, success_return), noise, length
        self.episode_seeds = []

    def evaluate(self, policy, seed_offset=0):
        self.episode_seeds += range(seed_offset, seed_offset + self.episodes)
        rng = np.random.default_rng(seed_offset)
        is_success = rng.random(self.episodes) < policy.metadata["success_rate"]
        returns = np.take(self.outcomes, is_success) + rng.normal(0, self.noise, self.episodes)
        return EvaluationResult(returns.tolist(), [self.length] * self.episodes)


def make_policy(success_rate, seed=0, steps=0):
    return dataclasses.replace(
        POLICY, metadata=POLICY.metadata | {"success_rate": success_rate, "seed": seed, "steps": steps}
    )


def record_run(directory, evaluator, success_rates, seed=0, target=None):
    recorder = Recorder(evaluator, SeedDirectory(directory), 0, target)
    for steps, success_rate in enumerate(success_rates, start=1):
        recorder.record({"steps": steps}, make_policy(success_rate, seed, steps))
    return recorder


def test_high_variance_gets_more_episodes_and_calibrated_stderr(tmp_path):
    rows = record_run(tmp_path, evaluator := BernoulliEvaluator(), [0.434] * 100).log.rows
    errors, stderrs = np.array([(row["eval_return"] - 434, row["eval_return_stderr"]) for row in rows]).T
    assert stderrs.max() < 157 / 2 and np.sqrt(np.mean(errors**2)) < 157 / 2  # Ten episodes give 157.
    assert np.mean(abs(errors) < 2 * stderrs) > 0.88
    assert (
        len(set(evaluator.episode_seeds))
        == len(evaluator.episode_seeds)
        == sum(row["eval_episodes"] for row in rows)
    )
    result = AdaptiveEvaluator(BernoulliEvaluator(), make_policy(0.434)).evaluate_to_precision()
    assert result.stderr_return < 25 and result.mean_return == pytest.approx(434, abs=50)


@pytest.mark.parametrize("success_rate", [0.2, 0.8])
def test_identical_first_returns_do_not_stop_evaluation(success_rate):
    results = [
        AdaptiveEvaluator(BernoulliEvaluator(), make_policy(success_rate), 1000 * k).evaluate_to_precision()
        for k in range(40)
    ]
    assert all(0 < result.mean_return < 1000 and result.stderr_return > 0 for result in results)


def test_episode_count_is_one_batch_at_low_variance_and_bounded_otherwise(tmp_path):
    record_run(tmp_path, evaluator := BernoulliEvaluator(noise=30), [1] * 20)
    assert len(evaluator.episode_seeds) == 200
    for length, episodes in (1000, 100), (1, 500):
        assert (
            len(
                AdaptiveEvaluator(BernoulliEvaluator(-1, 1, length=length), make_policy(0.5))
                .evaluate_to_precision()
                .returns
            )
            == episodes
        )


def test_recorder_selects_best_policy_despite_noise(tmp_path):
    success_rates = [0.7] * 5 + [0.9] + [0.7] * 10
    best_policies = [
        record_run(tmp_path, BernoulliEvaluator(), success_rates, seed).directory.load_policy("best")
        for seed in range(20)
    ]
    # With ten episodes each, about 7.
    assert sum(policy.metadata["success_rate"] == 0.9 for policy in best_policies) >= 18


def test_recorder_confirms_target_on_new_episodes(tmp_path):
    def record_walker_run(success_rate, seed):
        return record_run(
            tmp_path, BernoulliEvaluator(1500, 5900, 50, 1000), [success_rate] * 3, seed, target=5633
        )

    recorders = [record_walker_run(0.745, seed) for seed in range(100)]  # The expected return is 4,775.
    assert sum(row.get("eval_confirmed") == 0 for recorder in recorders for row in recorder.log.rows) >= 3
    assert not any(recorder.has_met_target for recorder in recorders)
    assert record_walker_run(1, 0).has_met_target


def test_standard_errors_are_stored_and_printed(cli, small_run, monkeypatch):
    row, best = read_untimed_rows(small_run)[-1], mjx_rwtq.load_policy(small_run).metadata
    assert row["eval_return_stderr"] == pytest.approx(
        row["eval_return_std"] / (row["eval_episodes"] - 1) ** 0.5
    )
    assert best["eval_return_stderr"] >= 0
    # The returns of this policy have a low variance.
    monkeypatch.setattr("mjx_rwtq.evaluation.evaluator._FINE_RELATIVE_ERROR", 0.02)
    result = cli("eval", POLICY_PATH, "--json").json
    assert result["episodes"] > 10 and result["stderr_return"] <= 0.02 * result["mean_return"]
    exact = mjx_rwtq.evaluate(POLICY_PATH, episodes=result["episodes"])
    assert result["returns"] == exact["returns"]
    assert f"+- {format_number(result['stderr_return'], 1)}" in cli("eval", POLICY_PATH).out


@pytest.mark.slow
def test_train_restores_corrupt_policy_files(cli, run_copy, small_run):
    for name in "best.npz", "last.npz":
        (run_copy / name).write_bytes(b"")
    assert "train --run" in cli("eval", run_copy).err
    result = cli("train", "--run", run_copy, "--json").json
    best, last = mjx_rwtq.load_policy(run_copy), mjx_rwtq.load_policy(run_copy, "last")
    assert best.metadata["eval_return"] == result["best_return"]
    assert last.to_bytes() == mjx_rwtq.load_policy(small_run, "last").to_bytes()
    assert read_rows(run_copy / "metrics.jsonl") == read_rows(small_run / "metrics.jsonl")


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.067, "0.0670"), (-4.567, "-4.57"), (99.96, "100"), (12490.4, "12,490"), (0, "0"), (3e-9, "3.00e-09")],
)
def test_returns_are_formatted_with_three_significant_figures(value, expected):
    assert format_number(value) == expected
    assert f"return {expected}  eval {expected}  best {expected} " in str(
        mjx_rwtq.Progress(1, 1, 1, 1, 1, *[value] * 3)
    )


def test_benchmark_ignores_unconfirmed_returns(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from benchmarks import race

    points = (10, 5896, 4775), (20, 5000, 5700), (30, 5800, 5700)
    run = {"curve": [dict(zip(("seconds", "return", "again"), point, strict=True)) for point in points]}
    assert (
        race.get_time_to_return(5633, run),
        race.get_time_before_return(5633, run),
        race.get_best_return(run),
    ) == (30, 20, 5700)


def test_coarse_evaluation_of_long_episodes_stops_early():
    result = AdaptiveEvaluator(BernoulliEvaluator(length=1000), make_policy(0.3)).evaluate_for_best(
        best_return=None, min_std=0.0
    )
    assert len(result.returns) == 30 and result.stderr_return > 0.1 * result.mean_return
