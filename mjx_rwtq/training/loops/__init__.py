"""The training loops, which run on the device as pure functions of `TrainState`."""

from collections.abc import Collection

from mjx_rwtq.config.settings import Settings
from mjx_rwtq.sim.backends.batching import Backend
from mjx_rwtq.training.loops.base import TrainLoop
from mjx_rwtq.training.loops.model_based import ModelBasedLoop
from mjx_rwtq.training.loops.off_policy import OffPolicyLoop
from mjx_rwtq.training.loops.on_policy import OnPolicyLoop

__all__ = ["TrainLoop", "make_loop"]


def make_loop(settings: Settings, backend: Backend, rate_names: Collection[str] | None = None) -> TrainLoop:
    """By default, all rates of a built-in algorithm are traced, and none of a custom one."""
    if rate_names is None:
        rate_names = settings.get_rates() if settings.algo.is_built_in else ()
    if settings.algo.is_model_based:
        return ModelBasedLoop(settings, backend, rate_names)
    return (OffPolicyLoop if settings.is_off_policy else OnPolicyLoop)(settings, backend, rate_names)
