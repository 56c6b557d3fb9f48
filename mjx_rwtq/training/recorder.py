"""Evaluates the policies of one seed, logs its metrics and saves its best policy."""

import logging

import numpy as np

from mjx_rwtq.errors import InputError
from mjx_rwtq.evaluation.evaluator import AdaptiveEvaluator, EvaluationResult, Evaluator
from mjx_rwtq.policy.policy import Policy
from mjx_rwtq.runtime.mujoco_state import rank_evaluation
from mjx_rwtq.storage.metrics import MetricsLog, Row
from mjx_rwtq.storage.run_directory import SeedDirectory
from mjx_rwtq.storage.wandb_log import WandbLog

_log = logging.getLogger(__name__)
# Far from the seeds of the `eval` command, so that selecting the best policy does not bias that result.
FIRST_EPISODE_SEED = 1_000_000_000


class Recorder:
    """A logged row depends only on earlier rows, not on `best.npz`, which may be newer after a kill."""

    def __init__(
        self,
        evaluator: Evaluator,
        directory: SeedDirectory,
        resume_steps: int,
        target_return: float | None = None,
        wandb: WandbLog | None = None,
    ) -> None:
        self.directory, self.log, self._wandb = directory, MetricsLog(directory, resume_steps), wandb
        if wandb:
            for row in self.log.rows:
                wandb.append(row)
        self._evaluator, self._target_return = evaluator, target_return
        self.best_return: float | None = None
        self.best_stderr: float | None = None
        self._best_rank: tuple[bool, float, bool] | None = None

    def restore(self, policy: Policy) -> None:
        """Load the saved policies. `policy`, from the checkpoint, replaces one that is damaged or missing."""
        if policy.metadata["steps"] and self._try_load_policy("last") is None:
            self.directory.save_policy("last", policy)
        if best := self._try_load_policy("best"):
            self._set_best(best)
        elif self._evaluations:
            self._save_best(policy, self._make_adaptive_evaluator(policy).evaluate_to_precision())

    def record(self, row: Row, policy: Policy | None) -> None:
        """Log `row`, with the evaluation metrics of `policy` unless that is None."""
        if policy is not None:
            row = row | self._evaluate_policy(policy)
        self.log.append(row)
        if self._wandb:
            self._wandb.append(row)

    @property
    def has_met_target(self) -> bool:
        return any(
            row.get("eval_confirmed") and self._meets_target(row["eval_return"]) for row in self._evaluations
        )

    def get_latest_metric(self, name: str) -> float | None:
        """Return the metric `name` of the latest evaluation."""
        return self._evaluations[-1].get(name) if self._evaluations else None

    @property
    def _evaluations(self) -> list[Row]:
        return [row for row in self.log.rows if "eval_return" in row]

    def _evaluate_policy(self, policy: Policy) -> Row:
        evaluator = self._make_adaptive_evaluator(policy)
        max_return = max((row["eval_return"] for row in self._evaluations), default=None)
        result = evaluator.evaluate_for_best(max_return, self.get_latest_metric("eval_return_std") or 0.0)
        confirmation = {}
        if self._target_return is not None and self._is_success(result):
            # New episodes, to avoid selection bias.
            result = evaluator.evaluate_against_target(self._target_return)
            confirmation = {"eval_confirmed": int(self._is_success(result))}
        metrics = _to_metrics(result)
        # A tie, as at a task's maximum return, goes to the later policy, which is more robust.
        if self._best_rank is None or rank_evaluation(metrics) >= self._best_rank:
            self._save_best(policy, result)
        return metrics | confirmation

    def _meets_target(self, mean_return: float) -> bool:
        return self._target_return is not None and mean_return >= self._target_return

    def _is_success(self, result: EvaluationResult) -> bool:
        return self._meets_target(result.mean_return) and not result.diverged_episodes

    def _make_adaptive_evaluator(self, policy: Policy) -> AdaptiveEvaluator:
        """Use new initial states for each evaluation, so that one sample of them cannot bias a whole run."""
        rng = np.random.default_rng([policy.metadata["seed"], policy.metadata["steps"]])
        return AdaptiveEvaluator(self._evaluator, policy, int(rng.integers(FIRST_EPISODE_SEED)))

    def _save_best(self, policy: Policy, result: EvaluationResult) -> None:
        policy.metadata.update(eval_return=result.mean_return, eval_return_stderr=result.stderr_return)
        policy.metadata.update(
            eval_episodes=len(result.returns), eval_diverged_episodes=result.diverged_episodes
        )
        self.directory.save_policy("best", policy)
        self._set_best(policy)

    def _set_best(self, policy: Policy) -> None:
        self.best_return = policy.metadata["eval_return"]
        self.best_stderr = policy.metadata.get("eval_return_stderr")
        self._best_rank = rank_evaluation(policy.metadata)

    def _try_load_policy(self, name: str) -> Policy | None:
        try:
            return self.directory.load_policy(name)
        except InputError:
            _log.warning("%s.npz in %s is damaged, and will be rewritten.", name, self.directory.path)
            return None


def _to_metrics(result: EvaluationResult) -> Row:
    metrics = {
        "eval_return": result.mean_return,
        "eval_return_stderr": result.stderr_return,
        "eval_return_std": result.std_return,
        "eval_length": float(np.mean(result.lengths)),
        "eval_episodes": len(result.returns),
        "eval_diverged_episodes": result.diverged_episodes,
        **{f"eval_measure_{name}": value for name, value in result.metrics.items()},
    }
    return {name: value for name, value in metrics.items() if value is not None}
