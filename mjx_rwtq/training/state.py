"""The training state of one seed, its conversion to and from checkpoint arrays, and weight transfer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mjx_rwtq.agents.base import Learner, Metrics
from mjx_rwtq.config.settings import Settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.networks.modes import Params
from mjx_rwtq.replay import ReplayState
from mjx_rwtq.sim import packed_state
from mjx_rwtq.storage.migrations import migrate_to_shape
from mjx_rwtq.training.collector import CollectorState

Arrays = dict[str, np.ndarray]

# Maps field paths of `TrainState` to checkpoint keys. Renaming a field changes only the left side.
# The right side is the stored format, and changing it needs a migration.
_STORED_AS = {
    "key": "key",
    "iteration": "iteration",
    "updates": "updates",
    "learner": "agent",
    "average": "average",
    "metrics": "metrics",
    "rates": "rates",
    "collection.episodes": "envs",
    "collection.episodes.world": "envs",
    "collection.episodes.world.motion": "envs",
    "collection.scales": "scales",
    "collection.stats": "episodes",
    "collection.shared": "shared",
    "collection.unsaved": "unsaved",
    "experience": "exploration",
    "experience.replay": "buffer",
    "experience.replay_extra": "replay_extra",
}
_BUFFER, _BUFFER_ROWS, _BUFFER_FILLED = "buffer.", "buffer.rows.", "buffer.filled"
# Only some backends save these. Zeros stand for the model's initial state and its unrandomized constants.
_BACKEND_SPECIFIC = "envs.exact", "envs.derived."
_OUTLIERS = "scales.outliers."

# `init_from` transfers the parameters, without optimizer states, and the normalizers that they assume.
# The margins of a model-based agent belong to one task's thresholds.
_WEIGHTS = re.compile(
    r"agent\.(?!(.*\.)?optimizer\.|margins\.)|scales\.(?!outliers|returns\.(running|has_begun))"
)
_OPTIONAL_WEIGHTS = "average", _OUTLIERS
_RETURN_STATISTICS = "scales.returns.", _OUTLIERS
_RETURN_SETTINGS = "gamma", "reward_shift", "penalty_ramp"  # A change invalidates the return statistics.
_BATCH_COUNTS = "scales.batches", "scales.returns.moments"  # In units of num_envs steps.
_MAX_BATCH_COUNT = 2**30  # Leaves half of the int32 range to the new run.


class OffPolicyState(NamedTuple):
    replay: ReplayState  # Without its `extra`.
    noise_keys: jax.Array  # Each environment's last exploration key, for temporally correlated noise.
    is_untrained: jax.Array  # If False, the warm-up uses the actor instead of random actions.
    replay_extra: Any = None  # Separate, because `replay` is sharded and saved by rows.

    def get_replay(self) -> ReplayState:
        return self.replay._replace(extra=self.replay_extra)

    def replace_replay(self, replay: ReplayState) -> "OffPolicyState":
        return self._replace(replay=replay._replace(extra=None), replay_extra=replay.extra)


class TrainState(NamedTuple):
    key: jax.Array
    iteration: jax.Array  # The host derives the step count from this, because it would overflow int32.
    updates: jax.Array
    learner: Learner
    metrics: Metrics  # From the latest update.
    collection: CollectorState
    experience: Any  # An `OffPolicyState`, or None.
    average: Params  # The exponential moving average (EMA) of the actor, or None.
    rates: Any = None  # The values of the traced settings, by name. A checkpoint leaves them to config.toml.


def get_checkpoint_key(path: Any) -> str:
    """Return the checkpoint key of the leaf at the pytree `path` of a `TrainState`."""
    fields = jax.tree_util.keystr(path, simple=True, separator=".")
    prefix = max((prefix for prefix in _STORED_AS if f"{fields}.".startswith(f"{prefix}.")), key=len)
    return _STORED_AS[prefix] + fields.removeprefix(prefix)


def is_buffer_rows(path: Any) -> bool:
    return get_checkpoint_key(path).startswith(_BUFFER_ROWS)


def drop_buffer(state: TrainState) -> TrainState:
    return state._replace(experience=state.experience and state.experience._replace(replay=None))


def _flatten_state(state: TrainState) -> dict[str, Any]:
    return {get_checkpoint_key(path): leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.size}


def _select_persistent_state(state: TrainState) -> TrainState:
    envs = state.collection.episodes
    envs = envs._replace(world=packed_state.unpack_state(envs.world))
    return state._replace(collection=state.collection._replace(episodes=envs, unsaved=None), rates=None)


def to_arrays(state: TrainState, borrow: bool = False) -> tuple[Arrays, Arrays]:
    """Return two dictionaries of host arrays: the state without the replay buffer, and the filled buffer.

    With `borrow` the buffer's rows alias the state's memory, and must be released before training continues.
    """
    host_collection = jax.device_get(state.collection._replace(unsaved=None))
    leaves = _flatten_state(_select_persistent_state(state._replace(collection=host_collection)))
    core = {key: np.array(leaf) for key, leaf in leaves.items() if not key.startswith(_BUFFER)}
    filled = int(leaves.get(_BUFFER_FILLED, 0))

    def get_filled_rows(leaf: jax.Array | np.ndarray) -> np.ndarray:
        is_host_copy = isinstance(leaf, np.ndarray)  # Rows transferred from a device need no second copy.
        return np.array(np.asarray(leaf)[:filled], copy=None if borrow or is_host_copy else True)

    buffer = {
        key: get_filled_rows(leaf) if key.startswith(_BUFFER_ROWS) else np.array(leaf)
        for key, leaf in leaves.items()
        if filled and key.startswith(_BUFFER)
    }
    return core, buffer


def from_arrays(shapes: TrainState, arrays: Arrays) -> TrainState:
    """Invert `to_arrays` on the host. The result has no transient state, and only the filled buffer rows."""
    optional_prefixes = _BACKEND_SPECIFIC if _BUFFER_FILLED in arrays else (_BUFFER, *_BACKEND_SPECIFIC)

    def restore_leaf(path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        key, shape, is_rows = get_checkpoint_key(path), expected.shape, is_buffer_rows(path)
        saved = migrate_to_shape(key, arrays.get(key), shape)
        if saved is None and (key.startswith(optional_prefixes) or not expected.size):
            return np.zeros((0, *shape[1:]) if is_rows else shape, expected.dtype)
        if saved is not None and is_rows and len(saved) <= shape[0]:
            shape = len(saved), *shape[1:]
        if saved is None or saved.shape != shape:
            raise InputError(f"the checkpoint's {key} does not fit the run's config.toml; undo your edits")
        return saved

    return jax.tree.map_with_path(restore_leaf, jax.eval_shape(_select_persistent_state, shapes))


def extract_weights(arrays: Arrays, shapes: TrainState) -> Arrays:
    """Select what `init_from` transfers from another run's `arrays`, and check it against `shapes`."""
    weights = {key: array for key, array in arrays.items() if _WEIGHTS.match(key)}
    expected = {key: leaf.shape for key, leaf in _flatten_state(shapes).items() if _WEIGHTS.match(key)}
    if expected != {key: array.shape for key, array in weights.items()}:
        raise InputError(
            "the weights of init_from do not fit this task and algorithm; pass a run with the same networks"
        )
    return weights | {key: array for key, array in arrays.items() if key.startswith(_OPTIONAL_WEIGHTS)}


def load_weights(state: TrainState, weights: Mapping[str, Any]) -> TrainState:
    """Replace the leaves of `state` whose checkpoint keys are in `weights`."""
    state = jax.tree.map_with_path(lambda path, leaf: weights.get(get_checkpoint_key(path), leaf), state)
    if weights and state.experience is not None:
        state = state._replace(experience=state.experience._replace(is_untrained=np.array(False)))
    return state


def adapt_normalizers(weights: Arrays, source: Settings, settings: Settings) -> Arrays:
    """Preserve the step counts under a new `num_envs`, and drop return statistics that no longer apply."""
    if any(source.values[name] != settings.values[name] for name in _RETURN_SETTINGS):
        weights = drop_return_statistics(weights)

    def convert_count(count: np.ndarray) -> np.ndarray:
        batch_count = -(-int(count) * source.num_envs // settings.num_envs)
        return np.array(min(batch_count, _MAX_BATCH_COUNT), np.int32)

    return weights | {key: convert_count(weights[key]) for key in _BATCH_COUNTS if key in weights}


def drop_return_statistics(weights: Arrays) -> Arrays:
    """Remove the return statistics, so that the new run estimates them again."""
    return {key: array for key, array in weights.items() if not key.startswith(_RETURN_STATISTICS)}
