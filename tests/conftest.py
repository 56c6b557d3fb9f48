import contextlib
import copy
import gc
import io
import json
import logging
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hypothesis
import pytest

# Tests run on the CPU, so that they behave the same on every machine.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("MUJOCO_GL", "disable")
# Keep the user's compilation cache and task locations untouched.
os.environ["MJX_RWTQ_CACHE"] = str(Path(__file__).parents[1] / ".cache" / "tests")
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
# Optimizing XLA's programs would be half of the suite's time. Our kernels are still optimized.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# NumPy's threads spin while they wait, on cores that the other test processes need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# As in `train`. At the default threshold, collections keep scanning the objects of imports and traces.
gc.set_threshold(200_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

_PENDULUM_DYNAMICS, _PENDULUM_LOOPS = {}, {}
# Only the host reads these settings, so they do not affect the traced program.
_HOST_SETTINGS = {
    "steps",
    "max_seconds",
    "target_return",
    "seed",
    "checkpoint_seconds",
    "keep_checkpoints",
    "save_buffer",
}


def pytest_collection_modifyitems(items):
    """Run the longest files first, so that the workers finish at about the same time."""
    items.sort(key=lambda item: item.path.parent.name != "training")


def pytest_sessionfinish():
    gc.freeze()  # Otherwise pytest and the interpreter scan every cached trace several times at exit.


class CliResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli():
    """Run the command in this process."""
    from mjx_rwtq.cli.main import main

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main([str(argument) for argument in arguments])
        return CliResult(code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A finished run that no test may change."""
    import mjx_rwtq
    from support import SMALL

    return mjx_rwtq.train(**SMALL, run=tmp_path_factory.mktemp("runs") / "small").run


@pytest.fixture
def run_copy(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "copy")


@pytest.fixture(scope="session", autouse=True)
def _skip_cache_eviction():
    """JAX would read the access time of every entry in the compilation cache before each write."""
    with mock.patch("jax._src.lru_cache.LRUCache._evict_if_needed"):
        yield


@pytest.fixture(autouse=True)
def _restore_logging():
    """Undo the command's logger setup, which would hide later tests' records."""
    yield
    log = logging.getLogger("mjx_rwtq")
    log.handlers, log.propagate = [], True


@pytest.fixture(autouse=True)
def _share_pendulum_traces(request, monkeypatch):
    """Trace the pendulum and each training program on it once. Task and physics tests do not share them."""
    if request.path.parent.name not in (
        "agents",
        "analysis",
        "cli",
        "evaluation",
        "replay",
        "storage",
        "training",
    ):
        return
    from mjx_rwtq.runtime import hardware
    from mjx_rwtq.sim.backends import selection
    from mjx_rwtq.training import builder

    make_dynamics, make_loop = selection.make_dynamics, builder.make_loop

    def get_dynamics(task, physics, simplified=False):
        attributes = {
            name for name in vars(task) if not isinstance(getattr(type(task), name, None), cached_property)
        }
        is_plain = type(task).__module__ == "rwtq_envs.pendulum" and attributes == {"levels"}
        if not (is_plain and physics == "auto" and hardware.get_platform() == "cpu"):
            return make_dynamics(task, physics, simplified)
        key = type(task), task.levels, simplified
        if key not in _PENDULUM_DYNAMICS:
            _PENDULUM_DYNAMICS[key] = make_dynamics(task, physics, simplified)
        return _PENDULUM_DYNAMICS[key]

    def get_loop(settings, backend, rate_names):
        if backend.dynamics not in _PENDULUM_DYNAMICS.values() or not settings.algo.is_built_in:
            return make_loop(settings, backend, rate_names)
        traced_values = {name: value for name, value in settings.values.items() if name not in _HOST_SETTINGS}
        key = backend.dynamics, backend.name, repr(traced_values)
        if key not in _PENDULUM_LOOPS:
            _PENDULUM_LOOPS[key] = loop = make_loop(settings, backend, rate_names)
            # JAX caches a trace by the function's identity, so every copy must have the same bound methods.
            for name in "init", "init_from_weights", "run_chunk":
                setattr(loop, name, getattr(loop, name))
        loop = copy.copy(_PENDULUM_LOOPS[key])
        loop.settings = settings
        return loop

    monkeypatch.setattr(selection, "make_dynamics", get_dynamics)
    monkeypatch.setattr(builder, "make_loop", get_loop)
