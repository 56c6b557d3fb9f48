"""XLA's GPU compilation of the training program. `scripts/test_gpu_plan` installs the dependencies."""

import argparse
import functools
import json
import os
import subprocess
import sys
from fractions import Fraction
from unittest import mock

import h100
import jax
import jax.numpy as jnp
import pytest
import thunks
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gpu_plan
import rwtq_envs
from mjx_rwtq.cli import train
from mjx_rwtq.sim.backends import selection

pytest.importorskip("jax_cuda13_plugin")


def run_gpu_plan(*arguments):
    command = [sys.executable, gpu_plan.__file__, *arguments, "--json"]
    return subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module", autouse=True)
def _disable_compilation_cache():
    """XLA does not dump a cached program."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module")
def plan_half_cheetah(tmp_path_factory):
    """Return a function from flags to a plan. Its calls trace and assemble the physics only once."""
    compile_lowered, make_dynamics = jax.stages.Lowered.compile, selection.make_dynamics
    get_dynamics = functools.cache(lambda *options: make_dynamics(rwtq_envs.load("HalfCheetah-v5"), *options))
    assemble_ptx = functools.cache(h100.assemble_ptx)

    def make_plan(flags):
        parser, directory = (
            argparse.ArgumentParser(argument_default=argparse.SUPPRESS),
            tmp_path_factory.mktemp("dump"),
        )
        train.add_arguments(parser, arguments := ["HalfCheetah-v5", *flags])
        # XLA has already read XLA_FLAGS in this process.
        dump_options = {"xla_dump_to": str(directory), "xla_backend_optimization_level": 3}

        def compile_with_dump(lowered, options=None):
            return compile_lowered(lowered, (options or {}) | dump_options)

        with (
            mock.patch.object(jax.stages.Lowered, "compile", compile_with_dump),
            mock.patch.object(selection, "make_dynamics", lambda _, *options: get_dynamics(*options)),
            mock.patch.object(h100, "assemble_ptx", assemble_ptx),
        ):
            request = train.parse_request(**vars(parser.parse_args(arguments)))
            return gpu_plan.analyze_program(request, directory)

    return make_plan


@pytest.mark.parametrize(
    ("options", "max_launches"),
    [
        ("", 30),
        ("--seeds 5", 30),
        ("--seeds 4 --devices 4", 30),
        ("--devices 4", None),
        ("--algo ppo", None),
        ("--algo mb-rwtq", None),
    ],
    ids=["one-seed", "five-seeds", "one-seed-per-device", "four-devices", "ppo", "mb-rwtq"],
)
def test_iteration_has_bounded_launches_and_no_host_syncs(plan_half_cheetah, options, max_launches):
    plan = plan_half_cheetah(options.split())
    assert plan["physics"] == "fused"
    assert plan["ptxas_seconds"] > 0 and plan["spill_bytes"] >= 0
    assert 10**6 < plan["memory_bytes"] < 10**10
    assert plan["loops_counted_once"] == 0
    assert plan["launches_per_iteration"] > plan["launches_per_update"] * plan["updates_per_iteration"] > 0
    assert plan["host_syncs_per_iteration"] == 0
    assert plan["host_syncs_between_iterations"] == 1  # The condition of the loop over iterations.
    if max_launches:
        assert plan["launches_per_update"] <= max_launches


def test_mujoco_backend_uses_host_callbacks():
    process = run_gpu_plan("InvertedPendulum-v5", "--physics", "mujoco")
    assert process.returncode == 0, process.stderr
    plan = json.loads(process.stdout)
    assert (plan["physics"], plan["ptxas_seconds"]) == ("mujoco", None)
    assert plan["host_syncs_per_iteration"] > 0


def test_gpu_plan_rejects_indivisible_device_count():
    process = run_gpu_plan("HalfCheetah-v5", "--devices", "3")
    assert process.returncode == 2
    assert "does not divide among 3 devices" in process.stderr


@pytest.mark.parametrize(("is_count_known", "syncs"), [(True, (0, 1)), (False, (8, 1))])
def test_iteration_cost_counts_trips_and_condition_syncs(tmp_path, is_count_known, syncs):
    @jax.jit
    def update(index, value):
        return value * value + index

    def chunk(value, count):
        def iterate(_, value):
            return jax.lax.fori_loop(0, 7 if is_count_known else count, update, value)

        return jax.lax.fori_loop(0, count, iterate, value)

    sharding = NamedSharding(Mesh(h100.make_devices(1), "device"), PartitionSpec())
    scalar = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding)
    jax.jit(chunk).lower(scalar, scalar).compile({"xla_dump_to": str(tmp_path)})
    program = thunks.read_dump(tmp_path)
    iteration = thunks.IterationCost(program, rounds=Fraction(7))
    assert (iteration.inside.syncs, iteration.between.syncs) == syncs
    body = [thunk for thunk in program.walk() if thunk.kind == "While"][-1].parts[-1]
    condition_launches = 0 if is_count_known else 2 * 8  # Per condition: a comparison and a predicate read.
    assert iteration.updates.launches == 7 * len(body) + condition_launches
