"""A side effect in a traced method is an error that names the cause and the method. Caching is allowed."""

import random
import time
from typing import NamedTuple

import jax
import pytest

from mjx_rwtq import InputError
from mjx_rwtq.sim.backends.mujoco_engine import MujocoEngine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.purity import call_with_purity_check
from mjx_rwtq.user_code.source import TaskSource
from support import write_cart

MODULE_HEADER = """\
import datetime, functools, itertools, random, time
import numpy as np
from numpy.random import uniform
COUNT, LOG = 0, []

def counter(n=0):
    def count():
        nonlocal n
        n += 1
    return count
count = counter()

@functools.cache
def table():
    return np.arange(3.0)
"""
METHODS = """\
    t, first, lazy, calls = 0, True, None, 0

    def __init__(self):
        self.history, self.cache, self.sums, self.rng = [], {{}}, np.zeros(3), np.random.default_rng(0)
        self.ticks = itertools.count()

    @functools.cached_property
    def goal(self):
        return jnp.arange(3.0) + self.rng.normal()

    def next_memory(self, memory, data, action):
        global COUNT
        speed = data.qvel[0]
        {statement}  # here
        return memory

    def observe(self"""


def trace_statement(directory, statement):
    edits = (
        ("import numpy as np\n", MODULE_HEADER),
        ("    def observe(self", METHODS.format(statement=statement)),
    )
    dynamics = Dynamics(TaskSource.from_name(write_cart(directory, *edits)).task, engine=MujocoEngine)
    snapshot, world = jax.eval_shape(dynamics.checked_task.reset, jax.random.key(0)), dynamics.input_shapes[1]
    for _ in range(2):
        jax.eval_shape(
            lambda *args: dynamics.checked_task.compute_step_output(*args), snapshot, DATA, jax.numpy.zeros(1)
        )
    return world


class Data(NamedTuple):
    qpos: jax.Array
    qvel: jax.Array
    sensordata: jax.Array


DATA = Data(*jax.numpy.zeros((3, 1)))

IMPURE_STATEMENTS = {
    "data.qvel = data.qvel + 1": "data.qvel is read-only; set the state in reset",
    "data.qvel += 1": "data.qvel is read-only",
    "data.qvel[0] = 1": "data is read-only, set the state in reset",
    "data = data.replace(qvel=speed)": "data.replace cannot change the physics",
    "np.random.uniform()": "generator np.random, .* use jax.random",
    "uniform()": "generator np.random",
    "np.random.default_rng().normal()": "unseeded random number",
    "self.rng.normal()": "generator self.rng",
    "random.random()": "generator random",
    "time.time()": "reads the clock.*use data.time",
    "datetime.datetime.now()": "reads the clock",
    "self.t += 1": "changes self.t, .* in the memory",
    "self.last = speed": "changes self.last",
    "self.history.append(1)": "changes self.history",
    "self.sums[1] += 1": "changes self.sums",
    "next(self.ticks)": "changes self.ticks",
    "type(self).calls += 1": "changes self.calls",
    "self.first = False": "changes self.first",
    "self.model.opt.gravity[2] = -1": "changes self.model.opt.gravity",
    "COUNT += 1": "changes cart.COUNT",
    "LOG.append(1)": "changes cart.LOG",
    "count()": "changes n in counter",
}


@pytest.mark.slow
@pytest.mark.parametrize(("statement", "message"), IMPURE_STATEMENTS.items())
def test_purity_check_rejects_side_effect(statement, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        trace_statement(tmp_path, statement)
    # A mutation is found after the call, so it is reported at the method's first line.
    is_mutation = message.startswith(("changes", "generator"))
    source = (tmp_path / "cart.py").read_text()
    line = source[: source.index("def next_memory" if is_mutation else "# here")].count("\n") + 1
    assert "Cart.next_memory" in str(error.value) and f"at cart.py line {line}" in str(error.value)


@pytest.mark.parametrize(
    "statement",
    [
        "speed + self.goal",
        "table()",
        "self.lazy = self.lazy or [self.model.joint('rail').id]",
        "self.cache.setdefault('rail', np.ones(2))",
        "np.random.default_rng(0).normal(); random.Random(0).random()",
        "memory['goal'] += speed",
    ],
)
def test_purity_check_accepts_caches_and_constants(statement, tmp_path):
    assert trace_statement(tmp_path, statement).observation.shape == (3,)


@pytest.mark.parametrize(
    ("update", "hint"),
    [
        (lambda self: random.random(), "use jax.random with a key from the method's arguments$"),
        (lambda self: time.time(), "count steps in the returned state$"),
        (lambda self: setattr(self, "count", self.count + 1), "return the new state"),
        (lambda self: DATA.qpos.__setitem__(0, 1), "returns an updated copy$"),
    ],
)
def test_hint_for_algorithm_has_no_task_terms(update, hint):
    algorithm = type("Algorithm", (), {"count": 0, "update": update})()
    with pytest.raises(InputError, match=hint), wrap_user_errors("Algorithm.update"):
        call_with_purity_check(algorithm, "update")


def test_purity_check_rejects_memory_write_in_reward(tmp_path):
    edit = ('        return {"miss"', '        before.memory["goal"] += 1\n        return {"miss"')
    with pytest.raises(InputError, match=r"reward at cart.py line 27 changes before.memory.*next_memory"):
        _ = Dynamics(TaskSource.from_name(write_cart(tmp_path, edit)).task).reward_term_names
