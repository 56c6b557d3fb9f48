"""User-defined algorithms: declared settings, validation, fingerprints, and training, resume and export."""

import json
import re
import shlex
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.agents import Sac, make_agent
from mjx_rwtq.agents.user_algorithm import compute_algorithm_fingerprint
from mjx_rwtq.config import toml_file
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.user_code.fingerprint import has_code_changed
from support import (
    QUICK_TO_LEARN,
    SMALL,
    assert_same_state,
    format_flags,
    make_spaces,
    read_checkpoint_arrays,
    resolve_settings,
)

PAGE = Path(__file__).parents[2] / "docs" / "own-algorithm.md"
KEY = jax.random.PRNGKey(0)
HEADER = """\
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from mjx_rwtq.agents import Dqn, Mlp, Ppo, Sac, Td3


class Mine(Sac):
"""
FIELDS = """\
    gamma = 0.5
    count: int = 2
    scale: float = 1
    is_on: bool = True
    kind: Literal["A", "b"] = "A"
    sizes: tuple[int, ...] = (1, 2)
    limit: float | None = 3.0
"""
STATEFUL = """\
    def make_actor(self, outputs):
        return nn.Sequential([nn.Dense(16), nn.BatchNorm(), nn.gelu, nn.Dropout(0.1), nn.Dense(outputs)])

    def make_critic(self, outputs):
        layers = nn.BatchNorm(use_running_average=False), nn.Dropout(0.1, deterministic=False)
        return nn.Sequential([nn.Dense(16), *layers, nn.relu, nn.Dense(outputs)])
"""


def write_algorithm(directory, body, base="Sac"):
    directory.mkdir(exist_ok=True)
    (directory / "mine.py").write_text(HEADER.replace("Mine(Sac)", f"Mine({base})") + body)
    return f"{directory}/mine.py:Mine"


def compute_fingerprint(algo, **overrides):
    return compute_algorithm_fingerprint(resolve_settings(SMALL | {"algo": algo} | overrides), make_spaces())


def test_declared_settings_become_flags_and_config_keys(cli, tmp_path):
    algo = write_algorithm(tmp_path, FIELDS)
    arguments = "--count", "1k", "--no-is-on", "--kind", "b", "--sizes", "3,4", "--limit", "none"
    output = cli("train", *arguments, "Hopper-v5", "--algo", algo, "--print-config").out
    (tmp_path / "config.toml").write_text(output)
    expected = {"count": 1000, "scale": 1.0, "is_on": False, "kind": "b", "sizes": (3, 4), "limit": None}
    settings = resolve_settings({"algo": algo}, config=tmp_path / "config.toml")
    assert (settings.custom_values, settings.gamma, settings.critics) == (expected, 0.5, 3)

    agent = make_agent(
        resolve_settings({"algo": algo, "gamma": 0.7}, config=tmp_path / "config.toml"), make_spaces()
    )
    assert (agent.count, agent.gamma, agent.limit) == (1000, 0.7, None)
    other = resolve_settings({"algo": "sac"}, config=tmp_path / "config.toml")
    assert (other.custom_values, other.gamma, other.critics) == ({}, 0.993, 2)
    assert toml_file.format_config(settings).strip() == output.strip()

    assert "did you mean '--count'" in cli("train", "Hopper-v5", "--algo", algo, "--cout", "1").err
    assert "count must be an integer" in cli("train", "Hopper-v5", "--algo", algo, "--count", "x").err


def test_task_defaults_skip_declared_setting_of_same_name(tmp_path):
    body = "    alpha: float = 2.5\n    target_entropy_per_dim: float = 0.1"
    algo = write_algorithm(tmp_path, body, "Td3")
    assert resolve_settings({"task": "HalfCheetah-v5", "algo": algo}).custom_values == {
        "alpha": 2.5,
        "target_entropy_per_dim": 0.1,
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    run: int = 1", "cannot be named run"),
        ("    count: int", "count has no default"),
        ("    algorithm: str = 'v2'", "cannot be named algorithm"),
        ("    q: int = 1", "cannot be named q"),
        ("    def init(self, key): return jax.random.key(0)", "holds a typed key"),
        (
            "    def make_optimizer(self, *_): return optax.sgd(1 / self.settings.steps)",
            "use settings.decay_steps",
        ),
        (
            "    def actor_loss(self, actor, *_): return actor['log_alpha'], {'steps': 1.0}",
            "metric name steps is reserved",
        ),
        ("    def log_std(self, output): return output", "log_std was renamed; override compute_log_std"),
        ("    gamma = 2", "Mine: gamma must be"),
        ("    seed = 2", "an algorithm cannot set seed"),
        ("    def critic_weights(self, key, q): return q[0]", r"shape of q.*not \(32,\)"),
        ("    def critic_weights(self, key, q): return q * np.random.rand()", "only once"),
        (
            "    def critic_weights(self, key, q): return q if q.sum() else -q",
            "mine.py line 13; use jnp.where",
        ),
        ("    def make_critic(self, outputs): return nn.Dense(7)", r"critic must return .*\[batch, 32\]"),
        ("    def make_actor(self, outputs): return nn.Dense", "instance of a Flax linen module"),
        (
            "    def actor_loss(self, actor, *_): return actor['log_alpha'], {'m': jnp.ones(2)}",
            "m of Mine must be a scalar",
        ),
    ],
)
def test_invalid_algorithm_raises_before_compiling(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        compute_fingerprint(write_algorithm(tmp_path, body))


def test_sac_v_accepts_critic_weights_and_rejects_unused_losses(tmp_path):
    def get_code(body):
        return compute_fingerprint(write_algorithm(tmp_path, body), preset="paper")["code"]

    softmin = "    def critic_weights(self, key, q): return jax.nn.softmax(-q, axis=0)"
    assert get_code(softmin) != get_code("    pass")
    with pytest.raises(InputError, match=r"td_target, which is never called; add --no-value-network"):
        get_code("    def td_target(self, *_): return 0")


@pytest.mark.slow
def test_fingerprint_tracks_computation_not_text(tmp_path):
    body = "    def compute_log_std(self, output): return 0.5 * output"
    first = compute_fingerprint(write_algorithm(tmp_path, body))
    renamed = write_algorithm(tmp_path, f"{body.replace('output', 'x')}  # A comment.")
    assert not has_code_changed(first, compute_fingerprint(renamed, steps=10**6, decay_steps=500_000))
    edited = write_algorithm(tmp_path, body.replace("0.5", "0.6"))
    assert has_code_changed(first, compute_fingerprint(edited))


def test_fingerprint_covers_advantages_and_policy_outputs(tmp_path):
    bodies = [
        "    pass",
        "    def prepare_rollout(self, *xs): return jax.tree.map(jnp.negative, super().prepare_rollout(*xs))",
        "    def policy_outputs(self, *arguments): return -super().policy_outputs(*arguments)",
    ]
    assert len({compute_fingerprint(write_algorithm(tmp_path, body, "Ppo"))["code"] for body in bodies}) == 3
    with pytest.raises(InputError, match="td_target, which is never called"):
        compute_fingerprint(write_algorithm(tmp_path, "    def td_target(self, *_): return 0", "Ppo"))


def test_declared_setting_may_reuse_name_from_other_family(tmp_path):
    body = "    alpha: float = 2.5\n    epsilon = 1e-8\n    limit: float | None = 3"
    algo = write_algorithm(tmp_path, body, "Td3")
    agent = make_agent(
        resolve_settings({"task": "hopper", "algo": algo, "epsilon": 7, "limit": None}), make_spaces()
    )
    assert (agent.alpha, agent.epsilon, agent.settings.epsilon, agent.limit) == (2.5, 7, 7, None)


def test_init_from_keeps_architecture_settings(tmp_path):
    tanh = write_algorithm(tmp_path / "a", "    activation = 'tanh'")
    default = write_algorithm(tmp_path / "b", "    pass")
    RunDirectory(tmp_path).save(resolve_settings(SMALL | {"algo": tanh}), {"id": "a"})
    assert resolve_settings({"algo": "sac-rwtq"}, init_from=tmp_path).activation == "tanh"
    RunDirectory(tmp_path).save(resolve_settings(SMALL | {"critics": 4}), {"id": "a"})
    assert resolve_settings({"algo": default}, init_from=tmp_path).critics == 4
    with pytest.raises(InputError, match="activation is 'relu', not 'tanh'"):
        resolve_settings({"algo": tanh}, init_from=tmp_path)


def test_stored_config_cannot_name_code_path(tmp_path):
    algo = write_algorithm(tmp_path, "    pass")
    RunDirectory(tmp_path).save(resolve_settings(SMALL | {"algo": algo}), {"id": "a"})
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace('algo = "mine.py:Mine"', f'algo = "{algo}"'))
    with pytest.raises(InputError, match="not at its last known path"):
        resolve_settings({}, config=config)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_custom_optimizer_sees_single_networks_without_alpha(preset):
    class Mine(Sac):
        def make_optimizer(self, name, learning_rate):
            return optax.stateless_with_tree_map(lambda _, value: value.ndim + 1 - value)

    agent = make_agent(
        resolve_settings(SMALL | {"algo": Mine, "preset": preset, "learn_alpha": False}), make_spaces()
    )
    learner, _ = jax.jit(
        lambda: agent.update(agent.init(KEY), agent.make_dummy_batches(), agent.make_draws(KEY))
    )()
    assert np.exp(learner.actor.params.pop("log_alpha")) == pytest.approx(agent.settings.alpha)
    for path, leaf in jax.tree.leaves_with_path((learner.actor.params, learner.critic.params)):
        np.testing.assert_allclose(leaf, {"kernel": 3, "bias": 2}[path[-1].key], rtol=1e-6)


@pytest.mark.parametrize("bins", [1, 11])
def test_critic_weights_apply_to_scalar_and_categorical_critics(bins):
    class LastCritic(Sac):
        def critic_weights(self, key, q):
            return jnp.zeros_like(q).at[-1].set(1)

    agent = make_agent(resolve_settings(SMALL | {"algo": LastCritic, "bins": bins}), make_spaces())
    outputs = jax.random.normal(KEY, (3, 5, bins))
    target = jax.jit(agent.bootstrap)(outputs, jnp.zeros(5), jnp.ones(5), KEY)
    mean = target if bins == 1 else agent.head.values(jnp.log(target))
    np.testing.assert_allclose(mean, agent.head.values(outputs)[-1], atol=1e-5)


@pytest.mark.slow
def test_running_statistics_update_only_in_own_loss():
    class CountingCritic(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            steps = self.variable("batch_stats", "steps", lambda: 0)
            if train and not self.is_initializing():
                steps.value += 1
            return nn.Dense(1)(nn.BatchNorm(not train, momentum=0.9)(x))

    class Mine(Sac):
        def make_critic(self, outputs):
            return CountingCritic()

        def critic_loss(self, critic, learner, batch, draws):
            def compute_loss(action):
                return self.critic(critic, batch.observation, action, train=True).sum()

            vmapped_loss = jax.vmap(compute_loss)(jnp.stack([batch.action] * 25)).sum()
            return vmapped_loss + compute_loss(batch.action), {}

    agent = make_agent(
        resolve_settings(SMALL | {"algo": Mine, "weight_decay": 0.5, "bins": 1}), make_spaces()
    )
    batches = jax.tree.map(lambda x: x + 2, agent.make_dummy_batches())
    learner, _ = jax.jit(lambda: agent.update(agent.init(KEY), batches, agent.make_draws(KEY)))()
    statistics = learner.critic.params["_statistics"]["batch_stats"]
    expected_mean = np.full((3, 5), 2 * (1 - 0.9**2))
    np.testing.assert_allclose(statistics["BatchNorm_0"]["mean"], expected_mean, rtol=1e-6)
    assert statistics["steps"].tolist() == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("base", "action_count"), [("Td3", 0), ("Ppo", 0), ("Dqn", 3)])
def test_td3_ppo_and_dqn_accept_stateful_networks(tmp_path, base, action_count):
    task = "InvertedPendulumDiscrete-v0" if action_count else "InvertedPendulum-v5"
    body = STATEFUL.split("\n\n")[1] if action_count else STATEFUL  # DQN has only critics.
    settings = resolve_settings({"task": task, "algo": write_algorithm(tmp_path, body, base)})
    assert settings.family == base.lower()
    assert compute_algorithm_fingerprint(settings, make_spaces(discrete_action_count=action_count))["code"]


@pytest.mark.slow
def test_unchanged_subclass_trains_bit_identically(small_run, tmp_path):
    class Unchanged(Sac):
        def critic_weights(self, key, q):
            return super().critic_weights(key, q)

    run = mjx_rwtq.train(**SMALL, algo=Unchanged, run=tmp_path / "run").run
    assert_same_state(run, small_run)
    assert RunDirectory(run).load_history()["starts"][0]["networks"] == {
        "actor": "kernels",
        "critic": "kernels",
    }
    with pytest.raises(InputError, match="not at its last known path; pass --algo"):
        mjx_rwtq.bias(run)


@pytest.mark.slow
def test_stateful_networks_resume_exactly_and_run_opens_without_code(cli, tmp_path):
    algo, run = write_algorithm(tmp_path / "code", STATEFUL), tmp_path / "run"
    uninterrupted = mjx_rwtq.train(**SMALL, algo=algo, run=tmp_path / "uninterrupted", seeds=2).run
    first = cli("train", *format_flags(SMALL | {"steps": 1600, "seeds": 2}), "--algo", algo, "--run", run)
    assert "Using XLA for the actor and the critic" in first.err
    mjx_rwtq.train(run=run, steps=SMALL["steps"])
    assert_same_state(run, uninterrupted)
    assert all(
        array.any() for (_, name), array in read_checkpoint_arrays(run).items() if name.endswith(".mean")
    )
    assert len(mjx_rwtq.bias(run, states=4)["seeds"]) == 2

    write_algorithm(tmp_path / "code", STATEFUL.replace("0.1", "0.2"))
    with pytest.raises(InputError, match=r"the code of mine\.py:Mine has changed"):
        mjx_rwtq.train(run=run, steps=4000)
    edited = mjx_rwtq.train(**SMALL, algo=algo, run=tmp_path / "edited", seeds=2).run

    write_algorithm(tmp_path / "code", f"    open({str(tmp_path / 'was_executed')!r}, 'w').close()")
    results = mjx_rwtq.report([run, uninterrupted, edited], tmp_path / "report")["results"]
    assert sorted(row["seeds"] for row in results) == [2, 4] and "code=" in results[0]["experiment"]
    assert mjx_rwtq.export(run / "seed-1", tmp_path / "policy.onnx")["algo"] == "mine.py:Mine"
    assert mjx_rwtq.evaluate(run / "seed-0", episodes=1)["mean_return"] > 0
    assert not (tmp_path / "was_executed").exists()

    shutil.rmtree(tmp_path / "code")
    with pytest.raises(InputError, match="pass --algo DIRECTORY/mine"):
        mjx_rwtq.train(run=run, steps=4000)
    moved = write_algorithm(tmp_path / "moved", STATEFUL)
    assert mjx_rwtq.train(run=run, steps=4000, algo=moved).steps == 4000


@pytest.mark.slow
def test_gradient_penalty_falls_back_to_xla(cli, tmp_path):
    body = """\
    def critic_loss(self, critic, learner, batch, draws):
        gradient = jax.grad(lambda action: self.q(critic, batch.observation, action).sum())(batch.action)
        penalty = jnp.mean(gradient**2)
        return super().critic_loss(critic, learner, batch, draws)[0] + penalty, {"penalty": penalty}
    """
    result = cli(
        "train", *format_flags(SMALL), "--algo", write_algorithm(tmp_path, body), "--run", tmp_path / "run"
    )
    assert result.code == 0 and "such as a second one" in result.err
    assert read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["penalty"] > 0


@pytest.mark.slow
def test_unexportable_actor_raises_before_training(tmp_path):
    body = (
        "    def make_actor(self, outputs): return nn.Sequential([lambda x: jnp.sort(x), nn.Dense(outputs)])"
    )
    with pytest.raises(InputError, match=r"sort.*mine\.py line 13"):
        mjx_rwtq.train(**SMALL, algo=write_algorithm(tmp_path, body), run=tmp_path / "run")
    assert not RunDirectory(tmp_path / "run").exists


@pytest.mark.slow
def test_documented_algorithms_run_and_learn(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            assert len(code.splitlines()) < 40
            Path(code.split()[1]).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            arguments = shlex.split(line)[1:]
            sizes = SMALL | QUICK_TO_LEARN | {"steps": 51_200, "learning_rate": 0.005}
            result = cli(
                *arguments, *(format_flags(sizes)[1:] if arguments[0] == "train" else ()), "--json"
            ).json
            assert arguments[0] != "train" or result["best_return"] > 100
    assert json.loads(Path("checkpoints/redq/run.json").read_text())["algo"]["code"]
    assert "subset = 3" in Path("checkpoints/redq/config.toml").read_text()
    assert mjx_rwtq.load_policy("crossq.onnx").metadata["algo"] == "crossq.py:CrossQ"
