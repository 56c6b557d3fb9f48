"""Selects the world model of a task."""

import logging

from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.mjx_internals import UnsupportedFeatureError
from mjx_rwtq.sim.observations import ObservationSpec
from mjx_rwtq.world_model.base import WorldModel
from mjx_rwtq.world_model.observation_model import ObservationModel
from mjx_rwtq.world_model.physical_step import list_predicted_fields
from mjx_rwtq.world_model.state_model import StateModel

_log = logging.getLogger(__name__)


def record_predicted_fields(dynamics: Dynamics) -> Dynamics:
    """Return `dynamics` with the recorded fields that its world model learns."""
    return dynamics.with_recorded_fields(list_predicted_fields(dynamics)) if dynamics.model else dynamics


def make_world_model(dynamics: Dynamics, observation: ObservationSpec, use_kernels: bool) -> WorldModel:
    """`observation` is the part of the task's observation that the agent receives."""
    if dynamics.model:
        try:
            return StateModel(dynamics, dynamics.observation_spec.find_columns(observation), use_kernels)
        except UnsupportedFeatureError as error:
            _log.warning("Learning a model of the observation instead of the state, because %s.", error.cause)
    return ObservationModel(observation.size, dynamics.action_size)
