"""The RL algorithms. Subclass one to define a custom algorithm."""

from typing import Any

from mjx_rwtq.agents.actor_critic import Draws
from mjx_rwtq.agents.base import Agent, Learner
from mjx_rwtq.agents.dqn import Dqn
from mjx_rwtq.agents.model_based import MbRwtq
from mjx_rwtq.agents.ppo import Ppo
from mjx_rwtq.agents.sac import Sac, SacV
from mjx_rwtq.agents.td3 import Td3
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.config.settings.families import SacSettings
from mjx_rwtq.networks.mlp import Mlp
from mjx_rwtq.replay import Batch, Spaces
from mjx_rwtq.sim.observations import ObservationSpec

__all__ = [
    "Agent",
    "Batch",
    "Dqn",
    "Draws",
    "Learner",
    "MbRwtq",
    "Mlp",
    "ObservationSpec",
    "Ppo",
    "Sac",
    "SacV",
    "Spaces",
    "Td3",
]


def make_agent(settings: Settings, spaces: Spaces, xla_reason: str = "no kernels were requested") -> Agent:
    """Instantiate `settings.algo`. Its networks may use the custom kernels only if `xla_reason` is empty."""
    definition, by_family = (
        settings.algo.definition,
        {cls.family: cls for cls in (Sac, Td3, Ppo, Dqn, MbRwtq)},
    )
    cls: Any = definition.member if definition else by_family[settings.family]
    has_v_network = isinstance(settings, SacSettings) and settings.value_network
    if has_v_network and issubclass(cls, Sac) and not issubclass(cls, SacV):
        cls = SacV if cls is Sac else type(cls.__name__, (cls, SacV), {})
    return cls(settings, spaces, xla_reason)
