"""A comparison of a kernel with C MuJoCo that several test files share."""

import numpy as np

from mjx_rwtq.sim.backends.batching import make_mujoco_backend
from mjx_rwtq.sim.backends.mjx_engine import PackedEngine
from mjx_rwtq.sim.validation.backend_check import BackendComparison
from mjx_rwtq.sim.validation.reference_samples import ReferenceSampler


def assert_packed_step_matches_c_mujoco(backend):
    """Compare one step from sampled states, and return C MuJoCo's observations."""
    assert isinstance(backend.dynamics.engine, PackedEngine)
    sample = ReferenceSampler(make_mujoco_backend(backend.dynamics)).sample_rollouts()
    actual = BackendComparison(backend, sample).actual.outputs.world.observation
    expected = sample.outputs.world.observation
    errors = (abs(actual - expected) / (1 + abs(expected))).max(axis=1)
    assert np.median(errors) < 1e-4 and np.percentile(errors, 95) < 2e-3, np.sort(errors)
    return expected
