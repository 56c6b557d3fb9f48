"""Replay buffers that an agent supplies, and the examples in docs/examples."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.agents import Ppo, Sac, make_agent
from mjx_rwtq.agents.user_algorithm import compute_algorithm_fingerprint
from mjx_rwtq.replay import Indices, ReplayBuffer
from mjx_rwtq.runtime import hardware
from mjx_rwtq.training import sharding
from mjx_rwtq.training.executor import VmappedSeedExecutor
from mjx_rwtq.training.loops import make_loop
from mjx_rwtq.training.state import drop_buffer, from_arrays, to_arrays
from support import (
    QUICK_TO_LEARN,
    SMALL,
    assert_same_state,
    make_builtin_backend,
    make_spaces,
    read_checkpoint_arrays,
    resolve_settings,
)

DOCS = Path(__file__).parents[2] / "docs"
PRIORITIZED = f"{DOCS}/examples/prioritized_replay.py:PrioritizedSac"
HINDSIGHT = f"{DOCS}/examples/hindsight_replay.py:HindsightSac"
SPARSE_REACH = f"{DOCS}/examples/sparse_reach.py:SparseReach"


def compute_code_hash(base=Sac, **buffer_methods):
    buffer_class = type("Buffer", (ReplayBuffer,), buffer_methods)

    class Custom(base):
        def make_replay_buffer(self):
            return buffer_class(self.settings, self.spaces)

    return compute_algorithm_fingerprint(resolve_settings(SMALL | {"algo": Custom}), make_spaces())["code"]


def override_batch(**fields):
    return lambda *arguments: ReplayBuffer.sample(*arguments)._replace(**fields)


@pytest.mark.parametrize("name", ["prioritized_replay.py", "hindsight_replay.py"])
def test_example_is_short_and_quoted_in_docs(name):
    source = (DOCS / "examples" / name).read_text()
    assert len(source.splitlines()) < 50
    assert source in re.findall(r"```python\n(.*?)```", (DOCS / "replay.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"base": Ppo}, "PPO is on-policy"),
        ({"init_extra": lambda self: jax.random.key(0)}, "Buffer's state holds a typed key"),
        ({"add": lambda self, state, _: state._replace(extra=1.0)}, "Buffer.add must preserve"),
        ({"update_extra": lambda self, state, _, errors: errors}, "Buffer.update_extra must preserve"),
        ({"sample": override_batch(weights=np.ones(32))}, r"start with the shape \(2, 32\)"),
        ({"sample": override_batch(weights=np.ones((2, 32, 1)))}, r"must have the shape \(2, 32\)"),
        ({"sample": override_batch(indices=None), "update_extra": lambda *_: None}, "must set Batch.indices"),
        ({"sample_indices": lambda *_: Indices(*np.random.randint(2, size=(2, 2, 32)))}, "only once"),
    ],
)
def test_invalid_buffer_raises_before_compiling(arguments, message):
    with pytest.raises(InputError, match=message):
        compute_code_hash(**arguments)


@pytest.mark.slow
def test_fingerprint_covers_each_buffer_method():
    def add_negated(self, state, transition):
        return ReplayBuffer.add(self, state, transition._replace(reward=-transition.reward))

    methods = {"init_extra": lambda self: jnp.zeros(()), "update_extra": lambda self, _, __, x: x.max()}
    edits = [
        {},
        {"init_extra": lambda self: jnp.ones(())},
        {"update_extra": lambda self, _, __, x: x.min()},
        {"add": add_negated},
        {"sample": override_batch(discount=np.zeros((2, 32), np.float32))},
    ]
    assert len({compute_code_hash(**methods | edit) for edit in edits}) == len(edits)


def test_prioritized_buffer_samples_in_proportion_to_priority():
    settings = resolve_settings(
        SMALL | {"algo": PRIORITIZED, "priority_exponent": 1, "importance_exponent": 1}
    )
    buffer = make_agent(settings, make_spaces()).make_replay_buffer()

    @jax.jit
    def sample_batch():
        state = buffer.init()
        for _ in range(2):  # 32 steps of priority 1.
            state = buffer.add(state, jax.tree.map(lambda x: x[0], state.rows))
        extra = buffer.update_extra(state, Indices(jnp.array([1]), jnp.array([3])), jnp.array([-31.0]))
        return buffer.sample(state._replace(extra=extra), jax.random.key(0), (20_000,))

    batch = jax.device_get(sample_batch())
    is_prioritized = (batch.indices.row == 1) & (batch.indices.env == 3)
    assert is_prioritized.mean() == pytest.approx(0.5, abs=0.02) and batch.indices.row.max() == 1
    assert np.average(is_prioritized, weights=batch.weights) == pytest.approx(1 / 32, rel=0.1)


@pytest.mark.slow
def test_prioritized_replay_learns_and_resumes_exactly(tmp_path):
    settings = SMALL | QUICK_TO_LEARN | {"algo": PRIORITIZED, "steps": 51_200, "learning_rate": 0.005}
    result = mjx_rwtq.train(**settings, run=tmp_path / "uninterrupted")
    assert result.best_return > 100  # Zero actions return about 25.
    mjx_rwtq.train(**settings | {"steps": 25_600}, run=tmp_path / "resumed")
    mjx_rwtq.train(run=tmp_path / "resumed", steps=51_200)
    assert_same_state(tmp_path / "resumed", result.run)
    assert read_checkpoint_arrays(result.run)["state_0", "replay_extra.0"].std() > 0


@pytest.mark.slow
def test_extra_state_resumes_per_stacked_seed_and_resets_without_buffer(monkeypatch):
    settings, backend = (
        resolve_settings(SMALL | {"algo": PRIORITIZED, "seeds": 2}),
        make_builtin_backend(SMALL["task"]),
    )
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "get_platform", lambda: "cuda")
        loop = make_loop(settings, backend)
    program = VmappedSeedExecutor(loop, sharding.make_mesh(settings, 1))

    def save_arrays(transform=lambda state: state):
        return [
            core | buffer
            for core, buffer in (to_arrays(transform(x)) for x in program.get_checkpoint_states())
        ]

    program.initialize({})
    program.advance(15)
    checkpoint, without_buffer = save_arrays(), save_arrays(drop_buffer)
    program.advance(5)
    expected = save_arrays()
    assert (expected[0]["replay_extra.0"] != expected[1]["replay_extra.0"]).any()

    program.resume([from_arrays(program.shapes, arrays) for arrays in checkpoint])
    program.advance(5)
    np.testing.assert_equal(save_arrays(), expected)

    program.resume([from_arrays(program.shapes, arrays) for arrays in without_buffer])
    for arrays in save_arrays():
        assert not arrays["replay_extra.0"].any() and arrays["replay_extra.2"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "expected"), [(HINDSIGHT, 1), ("sac-rwtq", 0)], ids=["hindsight", "default"]
)
def test_sparse_reach_is_solved_only_with_hindsight(tmp_path, algo, expected):
    result = mjx_rwtq.train(SPARSE_REACH, algo=algo, run=tmp_path / "run", quiet=True)
    evaluation = mjx_rwtq.evaluate(result.run, episodes=50)
    assert np.mean(np.array(evaluation["returns"]) > 0) == pytest.approx(expected, abs=0.1)
