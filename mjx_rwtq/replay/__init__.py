"""The replay buffer, and the transitions and batches that agents learn from."""

from mjx_rwtq.replay.buffer import (
    Batch,
    Indices,
    ReplayBuffer,
    ReplayState,
    Spaces,
    Transition,
    apply_weights,
)

__all__ = ["Batch", "Indices", "ReplayBuffer", "ReplayState", "Spaces", "Transition", "apply_weights"]
