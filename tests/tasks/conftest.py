import pytest

from mjx_rwtq.sim.backends import selection


def _cache_first_result(function):
    results = []

    def call_once(*args, **kwargs):
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return call_once


@pytest.fixture
def reuse_physics(monkeypatch):
    """Trace and compile the physics once, for a test whose launches all have the same task and backend."""
    for name in "make_dynamics", "select_backend":
        monkeypatch.setattr(selection, name, _cache_first_result(getattr(selection, name)))
