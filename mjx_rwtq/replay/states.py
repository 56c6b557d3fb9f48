"""The replay buffer of the model-based family."""

from typing import Any

import jax
import jax.numpy as jnp

from mjx_rwtq.replay.buffer import ReplayBuffer, Transition


class StateBuffer(ReplayBuffer):
    """`observation` is a `ModelState`, and `next_observation` the step's outcome and whether it diverged."""

    def make_dummy_row(self) -> Transition:
        row = super().make_dummy_row()
        state, _, outcome = jax.tree.map(
            lambda x: jnp.zeros((len(row.done), *x.shape), x.dtype), self.spaces.world_model.step_shapes
        )
        result: Any = outcome, row.done
        return row._replace(observation=state, next_observation=result)

    def encode_observation(self, observation: Any) -> Any:
        return observation
