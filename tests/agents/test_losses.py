"""TD targets and losses on linear networks, against analytically computed values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mjx_rwtq.agents import Agent, Draws, Learner, make_agent, targets
from mjx_rwtq.agents.optimizer import Trainable
from mjx_rwtq.agents.ppo import Minibatch
from mjx_rwtq.replay import Batch
from support import make_settings, make_spaces

approx = pytest.approx
LOG_PI = -0.5 * math.log(2 * math.pi)  # The log-density of a standard normal at zero.
KEY = jax.random.key(0)
NO_NOISE = Draws(jnp.zeros((1, 1)), KEY)
# The observation is 1 and the next is 2, so evaluating a network at the wrong one changes the result.
BATCH = Batch(jnp.array([[1.0]]), jnp.array([[0.5]]), jnp.array([1.0]), jnp.array([0.9]), jnp.array([[2.0]]))


def make_tiny_agent(algo, action_count=0, **overrides) -> Agent:
    task = "InvertedPendulumDiscrete-v0" if action_count else "InvertedPendulum-v5"
    sizes = {"actor_layers": [2], "critic_layers": [2], "activation": "relu", "batch_size": 1}
    return make_agent(
        make_settings(task, algo=algo, preset="paper", **sizes | overrides),
        make_spaces(1, discrete_action_count=action_count),
    )


def make_linear(weights, bias=0.0):
    """Return MLP parameters that compute `x @ weights + bias`, for inputs above -10."""
    weights = jnp.array(weights, jnp.float32)
    padded = jnp.zeros((2, weights.shape[1])).at[: len(weights)].set(weights)
    return {
        "dense_0": {"kernel": jnp.eye(len(weights), 2), "bias": jnp.full(2, 10.0)},
        "dense_1": {"kernel": padded, "bias": jnp.array(bias) - 10 * padded.sum(0)},
    }


def stack_trees(*networks):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *networks)


def make_critics(*slopes):
    """Return critics with `Q_i(s, a) = slope_i * (s + a)`."""
    return stack_trees(*(make_linear([[slope], [slope]]) for slope in slopes))


def fix_rho(agent, rho):
    agent.critic_weights = lambda key, q: targets.compute_min_mean_weights(q, rho)
    return agent


def make_learner(actor=None, critic=None, target=None):
    return Learner(Trainable(actor, ()), Trainable(critic, ()), target)


def make_standard_actor(agent):
    """Return an actor with mean 0, standard deviation 1 and alpha 0.2."""
    std_output = 0.0 if agent.settings.value_network else math.atanh(2 / 3) - 0.5
    return {"network": make_linear([[0, 0]], [0, std_output]), "log_alpha": jnp.log(0.2)}


@pytest.mark.parametrize(("rho", "expected"), [(1, 1), (0.5, 2), (0, 3)])
def test_reduce_ensemble_interpolates_min_and_mean(rho, expected):
    q = jnp.array([[2.0], [1.0], [6.0]])
    assert make_tiny_agent("sac-rwtq", rho=rho).reduce_ensemble(KEY, q) == approx(expected)
    assert (targets.compute_min_mean_weights(q, rho) * q).sum() == approx(expected)


def test_critic_weights_follow_reducer_settings():
    def sample_rho(algo="sac-rwtq", **overrides):
        agent, q = make_tiny_agent(algo, **overrides), jnp.tile(jnp.array([[0.0], [2.0]]), 4000)
        return np.array([1 - agent.reduce_ensemble(key, q) for key in jax.random.split(KEY)])

    assert np.quantile(sample_rho(), [0.1, 0.5, 0.9]) == approx([0.1, 0.5, 0.9], abs=0.02)
    assert len(np.unique(sample_rho(rho_per="batch"))) == 2
    assert (
        (sample_rho("sac") == 1).all()
        and (sample_rho(reducer="mean") == 0).all()
        and (sample_rho(rho=0.25) == 0.25).all()
    )


def test_squashed_gaussian_is_finite_when_saturated():
    def compute_log_prob(mean):
        return targets.sample_squashed_gaussian(mean, jnp.zeros(1), jnp.zeros(1))[1]

    value, gradient = jax.value_and_grad(compute_log_prob)(jnp.array([10.0]))
    assert (value, gradient[0]) == approx((17.6948, 2), abs=1e-4)


@pytest.mark.parametrize(
    ("algo", "slopes", "q_w"),
    [
        ("sac-rwtq", (2, 1, 6), 2),
        ("sac", (2, 1), 1),
        ("sac-rw2q", (3, 1), 1.5),
        ("sac-rw4q", (2, 1, 6, 7), 2.5),
    ],
)
def test_sac_v_losses_match_algorithm_1(algo, slopes, q_w):
    agent = make_tiny_agent(algo) if algo == "sac" else fix_rho(make_tiny_agent(algo), 0.5)
    assert agent.settings.critics == len(slopes)
    critic = {"q": make_critics(*slopes), "v": make_linear([[4]])}
    _, losses = agent.compute_losses(make_standard_actor(agent), critic, make_linear([[5]]), BATCH, NO_NOISE)
    q_target = 1 + 0.9 * 5 * 2
    assert losses["critic_loss"] == approx(sum((1.5 * slope - q_target) ** 2 for slope in slopes), rel=1e-5)
    assert losses["value_loss"] == approx((4 - (q_w - 0.2 * LOG_PI)) ** 2, rel=1e-5)
    assert losses["actor_loss"] == approx(0.2 * LOG_PI - slopes[0], rel=1e-5)


def test_sac_v_value_target_uses_centered_entropy():
    agent = make_tiny_agent("sac-rwtq", rho=0.5, centre_entropy=True, target_entropy_per_dim=-3)
    critic = {"q": make_critics(2, 1, 6), "v": make_linear([[4]])}
    _, losses = agent.compute_losses(make_standard_actor(agent), critic, make_linear([[5]]), BATCH, NO_NOISE)
    assert losses["value_loss"] == approx((4 - (2 - 0.2 * (LOG_PI - 3))) ** 2, rel=1e-5)


def test_sac_v_losses_update_only_their_own_network():
    agent = make_tiny_agent("sac-rwtq", rho=0.5)
    critic = {"q": make_critics(2, 1, 6), "v": make_linear([[4]])}
    (actor, critic), _ = jax.jit(jax.grad(agent.compute_losses, (0, 1), has_aux=True))(
        make_standard_actor(agent), critic, make_linear([[5]]), BATCH, NO_NOISE
    )
    assert actor["network"]["dense_1"]["bias"].tolist() == approx([-2, -0.2], rel=1e-5)
    assert actor["log_alpha"] == 0
    assert critic["q"]["dense_1"]["bias"][:, 0].tolist() == approx([-14, -17, -2], rel=1e-5)
    assert critic["v"]["dense_1"]["bias"][0] == approx(2 * (4 - 2 + 0.2 * LOG_PI), rel=1e-5)


def test_sac_losses_match_equation_10():
    agent = make_tiny_agent("sac-rwtq", value_network=False, learn_alpha=True, rho=0.5)
    actor, q = make_standard_actor(agent), make_critics(2, 1, 6)
    learner, target = make_learner(actor, q, q), 1 + 0.9 * (4 - 0.2 * LOG_PI)
    assert agent.td_target(learner, BATCH, NO_NOISE)[0] == approx(target, rel=1e-5)
    errors = np.array([3, 1.5, 9]) - target
    assert agent.critic_loss(q, learner, BATCH, NO_NOISE)[0] == approx(sum(errors**2), rel=1e-5)
    gradient, metrics = jax.jit(jax.grad(agent.actor_loss, has_aux=True))(actor, learner, BATCH, NO_NOISE)
    assert metrics["actor_loss"] == approx(0.2 * LOG_PI - 2, rel=1e-5)
    # The entropy is above its target, so alpha decreases.
    assert gradient["log_alpha"] == approx(-LOG_PI + 1, rel=1e-5)


def test_categorical_target_is_weighted_mixture():
    agent = make_tiny_agent("sac-rwtq", value_network=False, bins=11, normalize_rewards=True, rho=0.25)
    outputs = 50 * jax.nn.one_hot(jnp.array([[6], [5], [9]]), 11)  # Point masses at 1, 0 and 4.
    target = agent.bootstrap(outputs, reward=jnp.array([0.25]), discount=jnp.array([0.5]), key=KEY)
    # Masses 1/4, 1/2 and 1/4 move to 0.75, 0.25 and 2.25.
    assert target[0, 5:9].tolist() == approx([7 / 16, 5 / 16, 3 / 16, 1 / 16], abs=1e-6)
    assert agent.head.values(jnp.log(target))[0] == approx(0.25 + 0.5 * (0.75 * 5 / 3), abs=1e-5)
    assert agent.head.loss(jnp.zeros((3, 1, 11)), target) == approx(3 * math.log(11))
    assert agent.head.compute_target_mean(target)[0] == approx(0.875, abs=1e-5)


@pytest.mark.parametrize(
    ("algo", "slopes", "expected"), [("td3", (3, 2), 1 + 0.9 * 2 * 3), ("ddpg", (3,), 1 + 0.9 * 3 * 2.6)]
)
def test_td3_and_ddpg_targets_and_actor_losses(algo, slopes, expected):
    agent, actor = make_tiny_agent(algo), {"network": make_linear([[0]], math.atanh(0.6))}
    target = {"actor": actor, "critic": make_critics(*slopes)}
    # TD3's noise of 0.2 * 9 is clipped to 0.5, and the action 0.6 + 0.5 to 1.
    actual = agent.td_target(make_learner(target=target), BATCH, Draws(jnp.full((1, 1), 9), KEY))
    assert actual[0] == approx(expected, rel=1e-5)
    loss, _ = agent.actor_loss(actor, make_learner(critic=make_critics(*slopes)), BATCH, NO_NOISE)
    assert loss == approx(-3 * 1.6, rel=1e-5)


def test_td3_clips_target_noise():
    target = {"actor": {"network": make_linear([[0]])}, "critic": make_critics(1, 1)}
    actual = make_tiny_agent("td3").td_target(
        make_learner(target=target), BATCH, Draws(jnp.full((1, 1), -9), KEY)
    )
    assert actual[0] == approx(1 + 0.9 * 1.5, rel=1e-5)


@pytest.mark.parametrize(("algo", "value"), [("dqn", 2 * 5), ("double-dqn", 2 * 3)])
def test_dqn_and_double_dqn_targets_and_losses(algo, value):
    agent, online, target = (
        make_tiny_agent(algo, action_count=3),
        stack_trees(make_linear([[0, 1, 9]])),
        stack_trees(make_linear([[1, 5, 3]])),
    )
    learner = make_learner(critic=online, target={"critic": target})
    assert agent.td_target(learner, BATCH, KEY)[0] == approx(1 + 0.9 * value)
    second_action_batch = BATCH._replace(action=jnp.array([[1.0]]), discount=jnp.zeros(1))
    for reward, loss in (1.5, 0.5 * 0.5**2), (4.0, 3 - 0.5):
        batch = second_action_batch._replace(reward=jnp.array([reward]))
        assert agent.critic_loss(online, learner, batch, KEY)[0] == approx(loss)


def test_dqn_target_weights_critics():
    target = stack_trees(make_linear([[1, 0]]), make_linear([[2, 0]]), make_linear([[6, 12]]))
    for rho, value in (0.75, 1.5), (0.0, 4):
        agent = make_tiny_agent("dqn", action_count=2, critics=3, rho=rho)
        actual = agent.td_target(make_learner(critic=target, target={"critic": target}), BATCH, KEY)
        assert actual[0] == approx(1 + 0.9 * 2 * value)


@pytest.mark.parametrize(
    ("ratio", "advantage", "objective"), [(1.5, 2, 2.4), (1.5, -2, -3), (0.5, 2, 1), (0.5, -2, -1.6)]
)
def test_ppo_clips_objective(ratio, advantage, objective):
    actor = {"network": make_linear([[0.5]]), "log_std": jnp.zeros(1)}
    fields = jnp.array([[LOG_PI - math.log(ratio)], [advantage], [7.0]])
    _, losses = make_tiny_agent("ppo").compute_losses(
        actor, make_linear([[4]]), Minibatch(BATCH.observation, BATCH.action, *fields), KEY
    )
    assert (losses["actor_loss"], losses["critic_loss"]) == approx((-objective, 9), rel=1e-5)


def test_gae_stops_at_episode_end():
    actual = targets.compute_gae(jnp.array([1.0, 2, 4, 8]), jnp.array([False, True, False, False]), 0.5)
    assert actual.tolist() == [2, 2, 8, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "overrides", "get_online"),
    [
        ("sac-rwtq", {}, lambda learner: learner.critic.params["v"]),
        ("sac-rwtq", {"value_network": False}, lambda learner: learner.critic.params),
        ("ddpg", {}, lambda learner: {"actor": learner.actor.params, "critic": learner.critic.params}),
    ],
)
def test_update_moves_target_by_tau(algo, overrides, get_online):
    agent = make_tiny_agent(algo, tau=0.25, **overrides)

    @jax.jit
    def update_with_unit_target(key):
        learner = agent.init(key)
        learner = learner._replace(target=jax.tree.map(jnp.ones_like, learner.target))
        return agent.update(learner, stack_trees(BATCH), agent.make_draws(key))

    after, _ = jax.device_get(update_with_unit_target(KEY))
    for target, weights in zip(
        jax.tree.leaves(after.target), jax.tree.leaves(get_online(after)), strict=True
    ):
        np.testing.assert_allclose(target, 0.75 + 0.25 * weights, atol=1e-6)


def test_dqn_copies_target_periodically():
    agent = make_tiny_agent("dqn", action_count=2, target_every=2)
    params = stack_trees(make_linear([[1, 1]]))
    learner = Learner(
        Trainable({}, ()), agent.critic_optimizer.init(params), {"critic": params, "updates": jnp.int32(0)}
    )
    batches, is_synchronized = stack_trees(BATCH._replace(action=jnp.zeros((1, 1)))), []
    update = jax.jit(lambda learner: agent.update(learner, batches, agent.make_draws(KEY)))
    for _ in range(4):
        learner, _ = update(learner)
        is_synchronized.append(
            jax.tree.all(jax.tree.map(np.array_equal, learner.target["critic"], learner.critic.params))
        )
    assert is_synchronized == [False, True, False, True]


def test_expectation_gradient_matches_autodiff():
    logits, atoms = jax.random.normal(jax.random.key(0), (3, 5)), jnp.linspace(-2, 2, 5)
    actual, expected = (
        jax.jit(jax.jacrev(function))(logits, atoms)
        for function in (targets.compute_expectation, targets.compute_expectation.fun)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_default_optimizer_decays_only_layers():
    settings = make_settings(preset="paper", learning_rate=0.1, beta2=0.5, weight_decay=0.3)
    params = {"network": make_linear([[1, 2]], [3, 4]), "log_alpha": jnp.float32(-5)}
    adam = make_agent(settings, make_spaces(1)).build_optimizer("actor")
    adamw = optax.adamw(0.1, b2=0.5, weight_decay=0.3, mask={"network": True, "log_alpha": False})
    trainable, state = adam.init(params), adamw.init(params)
    for size in 1.0, -3.0, 0.2:
        gradient = optax.tree.full_like(params, size)
        trainable = adam.step(trainable, gradient)
        updates, state = adamw.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    for actual, expected in zip(jax.tree.leaves(trainable.params), jax.tree.leaves(params), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_critic_scales_action_by_gain():
    q = make_tiny_agent("sac", action_gain=3).q(make_critics(1, 2), BATCH.observation, BATCH.action)
    assert q.ravel() == approx([2.5, 5])


@pytest.mark.parametrize(("algo", "overrides"), [("sac", {}), ("sac", {"value_network": False}), ("td3", {})])
def test_actor_loss_adds_behavior_cloning_loss(algo, overrides):
    agent = make_tiny_agent(algo, guidance=2, **overrides)

    @jax.jit
    def compute_actor_losses(key):
        learner, unguided = agent.init(key), agent.make_dummy_batches()
        draws = jax.tree.map(jnp.zeros_like, agent.make_draws(jax.random.PRNGKey(0)))
        action = jnp.tanh(agent.policy_outputs(agent.get_policy(learner), jnp.zeros((1, 1))))[0, 0]
        guided = unguided._replace(guide=unguided.action + action + 0.5)
        return [agent.update(learner, batch, draws)[1]["actor_loss"] for batch in (unguided, guided)]

    before, after = compute_actor_losses(KEY)
    assert after - before == approx(2 * 0.5**2, abs=1e-5)


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        ("sac", {}),
        ("sac", {"value_network": False, "bins": 5, "normalize_rewards": True}),
        ("td3", {"policy_delay": 1}),
        ("dqn", {"action_count": 2}),
    ],
)
def test_update_ignores_samples_with_zero_weight(algo, overrides):
    agent = make_tiny_agent(algo, batch_size=2, guidance=1, **overrides)
    first = BATCH._replace(action=jnp.ones((1, 1)), guide=jnp.zeros((1, 1)))

    @jax.jit
    def compute_losses(offset, weights):
        batch = jax.tree.map(lambda x: jnp.concatenate([x, x - offset])[None], first)
        draws = jax.tree.map(jnp.zeros_like, agent.make_draws(jax.random.PRNGKey(0)))
        _, metrics = agent.update(agent.init(KEY), batch._replace(weights=weights[None]), draws)
        return jnp.stack([value for name, value in metrics.items() if name.endswith("loss")])

    expected = compute_losses(0.0, jnp.ones(2))
    np.testing.assert_allclose(compute_losses(1.0, jnp.array([3.0, 0.0])), expected, rtol=1e-5)
    assert (compute_losses(1.0, jnp.ones(2)) != expected).all()


def test_td_errors_are_target_minus_mean_value():
    q, actor = make_critics(3, 2), {"network": make_linear([[0]], math.atanh(0.6))}
    ddpg = make_tiny_agent("ddpg", critics=2, reducer="min")
    learner = make_learner(critic=q, target={"actor": actor, "critic": q})
    assert ddpg.compute_td_errors(learner, BATCH, KEY)[0] == approx(1 + 0.9 * 2 * 2.6 - 3.75, rel=1e-5)

    learner = make_learner(critic={"q": q}, target=make_linear([[5]]))
    assert make_tiny_agent("sac").compute_td_errors(learner, BATCH, KEY)[0] == approx(10 - 3.75, rel=1e-5)

    q = stack_trees(make_linear([[1, 5]]))
    learner, batch = make_learner(critic=q, target={"critic": q}), BATCH._replace(action=jnp.ones((1, 1)))
    assert make_tiny_agent("dqn", action_count=2).compute_td_errors(learner, batch, KEY)[0] == approx(10 - 5)
