"""Compares traced Flax actors, run in NumPy, ONNX and C, with Flax."""

import inspect
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from mjx_rwtq.errors import InputError
from mjx_rwtq.policy.c_source import generate_c_source, run_c_policy
from mjx_rwtq.policy.onnx_model import OnnxPolicy, to_onnx
from mjx_rwtq.policy.policy import Policy, add_pre_and_postprocessing
from mjx_rwtq.policy.tracing.jaxprs import call_in_float32
from mjx_rwtq.policy.tracing.translate import trace_actor

INPUT_SIZE = 12
OBSERVATIONS = np.random.default_rng(0).normal(size=(33, INPUT_SIZE)).astype(np.float32)


class Actor(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(self, x)


def make_actor(body):
    """Return the actor's apply function, and random variables that differ from their initial values."""
    actor, rng = Actor(body), np.random.default_rng(1)

    def sample_variable(path, x):
        if "var" in jax.tree_util.keystr(path):
            return rng.uniform(0.5, 2, x.shape).astype(x.dtype)
        return (rng.normal(size=x.shape) / np.sqrt(np.prod(x.shape[:-1]))).astype(x.dtype)

    shapes = jax.eval_shape(actor.init, jax.random.key(0), OBSERVATIONS)
    return actor.apply, jax.tree.map_with_path(sample_variable, shapes)


def make_policy(apply, variables, outputs):
    traced = trace_actor(apply, variables, INPUT_SIZE)
    metadata = {"task": "Test-v0", "algo": "mine.py:Mine", "seed": 0, "steps": 0, "output": "clip"}
    metadata |= {"observation_size": INPUT_SIZE, "observation_clip": None}
    metadata |= {"action_size": outputs.shape[1], "action_levels": []}
    high = np.full(outputs.shape[1], 1e4, np.float32)
    arrays = {
        "observation_mean": np.zeros(INPUT_SIZE, np.float32),
        "observation_scale": np.ones(INPUT_SIZE, np.float32),
    }
    arrays |= {"action_low": -high, "action_high": high}
    arrays |= {"probe_observations": OBSERVATIONS, "probe_actions": outputs}
    arrays |= traced.static_constants | jax.device_get(jax.jit(traced.compute_weight_constants)(variables))
    operations, constants = add_pre_and_postprocessing(traced.operations, arrays, metadata)
    constants["action_radius"] = np.ones_like(high)  # The action then equals the network's output.
    return Policy.from_bytes(Policy(metadata, constants, operations).to_bytes(), Path("policy.npz"))


def assert_exports_match(expected, apply, variables):
    policy = make_policy(apply, variables, expected)
    model = to_onnx(policy)
    onnx.checker.check_model(model, full_check=True)
    parsed = onnx.load_model_from_string(model)
    assert (parsed.ir_version, [opset.version for opset in parsed.opset_import]) == (7, [13])
    assert expected.std(axis=0).max() > 0.01
    for candidate in policy, OnnxPolicy(model, Path("policy.onnx")):
        for rows in slice(None), slice(2), 5:
            np.testing.assert_allclose(
                candidate(OBSERVATIONS[rows]), expected[rows], rtol=2e-5, atol=2e-5, strict=True
            )
    c_actions = run_c_policy(generate_c_source(policy, "policy"), "policy", OBSERVATIONS, "cc")
    np.testing.assert_allclose(c_actions, expected, rtol=2e-5, atol=2e-5, strict=True)


def flatten_concat(*arrays):
    return jnp.concatenate([x.reshape(len(x), -1) for x in arrays], axis=1)


def to_sequence(x):
    return x.reshape(len(x), 4, 3)


def activations(_, x):
    x = jnp.concatenate([4 * x, 100 * x[:, :2], 0 * x[:, :2]], axis=1)
    functions = [nn.relu, nn.relu6, nn.gelu, nn.silu, nn.elu, nn.selu, nn.celu, nn.softplus, nn.leaky_relu]
    functions += [nn.sigmoid, nn.log_sigmoid, nn.tanh, nn.soft_sign, nn.glu, nn.softmax, nn.log_softmax]
    functions += [nn.hard_tanh, nn.hard_sigmoid, nn.hard_silu, nn.standardize]
    functions += [jax.nn.mish, jax.nn.squareplus, jax.nn.sparse_plus, jax.nn.sparse_sigmoid, nn.PReLU()]
    return flatten_concat(*(f(x) for f in functions), nn.gelu(x, approximate=False), nn.logsumexp(x, axis=1))


def arithmetic(_, x):
    functions = jnp.sin, jnp.cos, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.exp2, jnp.sign, jnp.floor, jnp.ceil
    halves = jnp.floor(4 * x) / 2
    return flatten_concat(
        *(f(x) for f in functions),
        *(jnp.round(halves), jax.lax.round(halves), (3 * x).astype(int), halves.astype(bool)),
        *(jnp.tan(x / 4), jnp.arctanh(x / 5), x**3, (2 + x * x) ** -2, abs(x) ** 1.5, 2**x),
        *(jnp.clip(x, -0.5, 1), jax.lax.clamp(-0.5, x, 1.0), jnp.sign(x) * jnp.log1p(abs(x))),
        *(
            jnp.where((halves >= 0) & (halves != 1) | (halves <= -1), x, -2),
            (x > 0) ^ (x > 1),
            jnp.nan_to_num(x),
        ),
        *(x.min(1), x.var(1), x.std(1), (x > 1).any(1), (x > -1).all(1), x.argmin(1), (x > 0).sum(1)),
        *(jnp.cumsum(x, 1), jax.lax.cumsum(x, 1, reverse=True), jax.lax.stop_gradient(x)),
    )


def normalizations(_, x):
    x = nn.Dense(8)(x)
    return flatten_concat(
        *(nn.LayerNorm()(x), nn.RMSNorm()(x), nn.GroupNorm(2)(x), nn.BatchNorm(use_running_average=True)(x)),
        *(nn.LayerNorm()(x.reshape(-1, 2, 4)), nn.InstanceNorm()(x.reshape(-1, 4, 2))),
        nn.RMSNorm(use_scale=False)(x),
        x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    )


def weight_normalizations(_, x):
    x = nn.Dropout(0.5, deterministic=True)(nn.WeightNorm(nn.Dense(8))(x))
    return nn.SpectralNorm(nn.Dense(3))(nn.relu(x), update_stats=False)


def skip_connections(module, x):
    h = nn.Dense(8)(x)
    h = h + nn.remat(nn.Dense)(8)(nn.relu(nn.LayerNorm()(h)))
    h = jnp.concatenate([x, nn.elu(h), jnp.ones((len(x), 1))], axis=-1)
    value, gate = jnp.split(nn.Dense(6)(h), 2, axis=-1)
    log_std = jnp.tanh(jnp.broadcast_to(module.param("log_std", nn.initializers.zeros, (2,)), (len(x), 2)))
    return flatten_concat(value * nn.sigmoid(gate), log_std)


def data_movements(_, x):
    h = to_sequence(x)
    mirrored = jnp.split(nn.Dense(2)(jnp.concatenate([x, -x[:, ::-1]])), 2)
    return flatten_concat(
        *(x[:, 1:9:3], x[:, np.array([5, 0, 5])], jnp.take(x, jnp.arange(3) * 2, axis=1), x[:, :0] * 2),
        *(h.swapaxes(1, 2), h[:, -1], jnp.roll(x, 2, 1), jnp.pad(x, ((0, 0), (1, 2))), jnp.tile(x, (1, 2))),
        *(jnp.repeat(x, 2, 1), jnp.stack(jnp.unstack(h, axis=1), -1), x.at[:, 2].set(7), jnp.diff(h, axis=1)),
        *(nn.Dense(2)(x.reshape(-1, 3)).reshape(len(x), -1), mirrored[0] - mirrored[1], x.T[:2].T),
    )


def matmuls(module, x):
    weight = module.param("weight", nn.initializers.zeros, (5, INPUT_SIZE))
    return flatten_concat(
        nn.DenseGeneral((2, 3), axis=(1, 2))(to_sequence(x)),
        nn.Einsum((4, 3, 2), "bti,tio->bto")(to_sequence(x)),
        (weight @ x.T).T,
        jnp.einsum("oi,bti->bot", weight[:, :3], to_sequence(x)),
        jnp.einsum("bi,bj->bij", x[:, :2], x),
        x @ weight[0],
    )


def fourier_features(module, x):
    fixed = jax.random.normal(jax.random.key(3), (INPUT_SIZE, 4))
    angles = 2 * jnp.pi * flatten_concat(x @ fixed / 4, x[..., None] * 2.0 ** jnp.arange(-2, 0))
    return nn.Dense(3)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1))


def mixture_of_experts(_, x):
    experts = nn.vmap(
        nn.Dense, in_axes=None, axis_size=3, variable_axes={"params": 0}, split_rngs={"params": True}
    )
    actions, gate = experts(2)(x), nn.Dense(3)(x)
    weights = nn.softmax(gate), nn.one_hot(gate.argmax(-1), 3)
    return flatten_concat(*(jnp.einsum("be,eba->ba", weight, actions) for weight in weights))


def attention(module, x):
    first = jnp.tile(module.param("first", nn.initializers.zeros, (1, 1, 4)), (len(x), 1, 1))
    h = jnp.concatenate([first, nn.Dense(4)(to_sequence(x))], axis=1) + nn.Embed(5, 4)(jnp.arange(5))
    h = h + nn.MultiHeadDotProductAttention(2)(h, mask=nn.make_causal_mask(h[..., 0]))
    return flatten_concat(h.mean(1), nn.softmax(jnp.where(np.arange(4) < 3, h, -jnp.inf)))


def convolutions(_, x):
    h = nn.Conv(4, (3,))(to_sequence(x))
    return flatten_concat(
        nn.Conv(2, (2,), padding="CAUSAL", kernel_dilation=2)(h),
        nn.Conv(6, (2,), strides=2, padding="VALID", feature_group_count=2)(h),
        nn.ConvTranspose(1, (2,), strides=(2,))(h),
        nn.Conv(2, (2, 2), padding="CIRCULAR")(h[..., None]),
        nn.avg_pool(h, (2,), (2,)),
        nn.max_pool(h, (3,), padding="SAME"),
    )


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(INPUT_SIZE)(nn.tanh(x)), None


def scans(_, x):
    blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    return nn.RNN(nn.GRUCell(3))(to_sequence(blocks()(x, None)[0]))[:, -1]


def constants(module, x):
    module.sow("intermediates", "sorted", jnp.sort(x))  # The action does not depend on it.
    return flatten_concat(
        jnp.array(x) * np.linspace(1, 2, INPUT_SIZE), x @ np.eye(INPUT_SIZE, 2), jnp.zeros_like(x)
    )


QUICK_ACTORS = (
    arithmetic,
    normalizations,
    weight_normalizations,
    skip_connections,
    matmuls,
    mixture_of_experts,
    constants,
)
SLOW_ACTORS = activations, data_movements, fourier_features, attention, convolutions, scans


@pytest.mark.parametrize(
    "body", [*QUICK_ACTORS, *(pytest.param(body, marks=pytest.mark.slow) for body in SLOW_ACTORS)]
)
def test_numpy_onnx_and_c_match_flax(body):
    apply, variables = make_actor(body)
    assert_exports_match(np.asarray(jax.jit(apply)(variables, OBSERVATIONS)), apply, variables)


def test_trace_actor_folds_weight_only_computation():
    names = [
        operation.name for operation in trace_actor(*make_actor(weight_normalizations), INPUT_SIZE).operations
    ]
    assert names == ["matmul", "add", "max", "matmul", "add"]


def test_trace_actor_widens_bfloat16_to_float32():
    def make_network(dtype):
        def body(_, x):
            x = nn.LayerNorm(dtype=dtype)(nn.Dense(16, dtype=dtype, param_dtype=jnp.bfloat16)(x))
            return nn.Dense(3, dtype=dtype)(nn.silu(x) + nn.relu(x))

        return make_actor(body)

    (narrow, variables), (wide, _) = make_network(jnp.bfloat16), make_network(jnp.float32)
    expected = np.asarray(jax.jit(wide)(variables, OBSERVATIONS))
    assert abs(jax.jit(narrow)(variables, OBSERVATIONS) - expected).max() > 1e-3
    reference = jax.jit(call_in_float32, static_argnums=0)(narrow, variables, OBSERVATIONS)
    np.testing.assert_allclose(reference, expected, atol=1e-6, strict=True)
    assert_exports_match(expected, narrow, variables)


UNEXPORTABLE_ACTORS = [
    ("uses the operation 'sort'", lambda _, x: jnp.sort(x)),
    ("uses the operation 'top_k'", lambda _, x: nn.relu(jax.lax.top_k(x, 2)[0])),
    ("uses the operation 'gather'", lambda _, x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1)),
    ("uses the operation 'div'", lambda _, x: jax.lax.div(x.astype(int), 2) * 1.0),
    ("uses the operation 'cond'", lambda _, x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)),
    ("uses the operation 'select_n with NaN'", lambda _, x: jnp.where(x > 9, jnp.nan, x)),
    ("'reduce_sum'", lambda _, x: x - x.mean(axis=0)),
    ("'reduce_max'", lambda _, x: x / abs(x).max()),
    ("'dot_general'", lambda _, x: x @ x.T @ x),
    ("'reduce_sum'", lambda _, x: x + 1e-6 * x.sum()),
    ("'sub'", lambda _, x: x - x[:1]),
]


@pytest.mark.parametrize(
    ("cause", "body"), UNEXPORTABLE_ACTORS, ids=[cause for cause, _ in UNEXPORTABLE_ACTORS]
)
def test_trace_actor_error_names_primitive_and_line(cause, body):
    location = f"at test_tracing.py line {inspect.getsourcelines(body)[1]}"
    with pytest.raises(
        InputError, match=rf"^the actor cannot be exported, because .*{cause} {location}\b[^\n]*$"
    ):
        trace_actor(*make_actor(body), INPUT_SIZE)


def test_trace_actor_rejects_batch_statistics_behind_zero_initialized_gate():
    def body(module, x):
        normed = nn.BatchNorm(use_running_average=False)(x)
        return x + module.param("gate", nn.initializers.zeros, ()) * normed

    variables = Actor(body).init(jax.random.key(0), OBSERVATIONS)
    with pytest.raises(InputError, match=r"'reduce_sum' at test_tracing.py line \d+ mixes the rows"):
        trace_actor(lambda *arguments: Actor(body).apply(*arguments, mutable=True)[0], variables, INPUT_SIZE)


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: x / len(x),
        lambda _, x: x[::-1],
        lambda _, x: nn.Dropout(0.5, deterministic=False)(x, rng=jax.random.key(0)),
    ],
)
def test_trace_actor_rejects_dependence_on_batch_size_or_order(body):
    with pytest.raises(InputError, match="depends on the size or the order of the batch"):
        trace_actor(*make_actor(body), INPUT_SIZE)
