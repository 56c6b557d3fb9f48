"""SBX's SAC in Gymnasium, with the RL Zoo's hyperparameters for MuJoCo."""

import sbx

from benchmarks.baselines.evaluators import ReturnEvaluator
from mjx_rwtq.evaluation.evaluator import make_gymnasium_env


def main() -> None:
    evaluator = ReturnEvaluator()
    model = sbx.SAC(
        "MlpPolicy", make_gymnasium_env(evaluator.task), learning_starts=10_000, seed=evaluator.seed
    )

    def after_step(*_: object) -> bool:
        if model.num_timesteps > model.learning_starts + 1:
            evaluator.after_update(model.num_timesteps, lambda obs: model.predict(obs, deterministic=True)[0])
        return True

    model.learn(10**9, after_step)


if __name__ == "__main__":
    main()
