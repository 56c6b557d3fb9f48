"""A task's fingerprint depends only on what the task computes."""

from pathlib import Path

import pytest

from mjx_rwtq.user_code.source import TaskSource
from support import write_cart

EXTERNAL_CONSTANTS = (
    ("import numpy as np", "import json, os, pathlib\nimport numpy as np"),
    ("frame_skip = 5", "frame_skip = int(os.environ.get('SKIP', 5))"),
    ("-0.01 *", "json.loads(pathlib.Path(__file__).with_name('weight.json').read_text()) *"),
    ("-abs(", "-float(os.environ.get('MISS', 1)) * abs("),
)


def make_source(directory, *edits, weight=-0.01) -> TaskSource:
    name = write_cart(directory, *EXTERNAL_CONSTANTS, *edits)
    (directory / "weight.json").write_text(str(weight))
    return TaskSource.from_name(name)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return make_source(tmp_path_factory.mktemp("first")).fingerprint


def simulate_older_jax(stored):
    return stored | {"jax": "0.1", "code": "traced differently"}


def test_fingerprint_covers_constant_read_from_file(stored, tmp_path):
    changed = make_source(tmp_path, weight=-0.011)
    assert changed.describe_changes(stored) == changed.describe_changes(simulate_older_jax(stored)) == "code"
    assert changed.fingerprint["code"] != stored["code"]  # `report` groups runs by this hash.


@pytest.mark.parametrize("variable", ["MISS", "SKIP"])
def test_fingerprint_covers_environment_variable(variable, stored, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "2")
    changed = make_source(tmp_path)
    assert changed.describe_changes(stored) == changed.describe_changes(simulate_older_jax(stored)) == "code"


@pytest.mark.parametrize(
    "edit",
    [
        ("abs(data.qpos[0]", "abs(data.qvel[0]"),
        ("abs(data.qpos[0]", "abs(before.qpos[0]"),
        ("action[0] ** 2", "action[0] ** 4"),
        ("action[0] ** 2", "jnp.where(data.qpos[0] > 1e3, 9, action[0] ** 2)"),
        ("maxval=2", "maxval=3"),
        ('"effort"', '"work"'),
        ('    keyframe = "parked"\n', ""),
    ],
)
def test_fingerprint_changes_with_computation(edit, stored, tmp_path):
    assert make_source(tmp_path, edit).describe_changes(stored) == "code"


def test_fingerprint_ignores_names_comments_and_dead_code(stored, tmp_path):
    edits = (
        ("Cart(Task):", 'Cart(Task):\n    """Mine."""\n\n    def unused(self):\n        return 1\n'),
        ("mass_key", "load_key"),
        ('        return {"miss"', '        unused = jnp.sin(action)\n        return {"miss"'),
    )
    assert make_source(tmp_path, *edits).fingerprint["code"] == stored["code"]


def test_fingerprint_matches_value_in_stored_runs():
    """The hash is part of the run format, and must be the same on every supported JAX version."""
    cart = Path(__file__).parents[1] / "fixtures" / "format-1" / "own-task" / "cart.py"
    assert TaskSource.from_name(f"{cart}:Cart").fingerprint["code"] == "943958e9e21c2946"


def test_fingerprint_matches_after_library_upgrade(stored, tmp_path):
    assert make_source(tmp_path).describe_changes(simulate_older_jax(stored)) == ""


TRAINING_METHODS = (
    "    def reward",
    """\
    def guide(self, parts):
        return -0.5 * parts["observation"][:1]

    def mirror(self, parts):
        return {"observation": -parts["observation"], "action": -parts["action"]}

    def reward""",
)
NAMED_CRITIC_PART = ('return memory["load"][None]', 'return {"load": memory["load"]}')


@pytest.mark.parametrize(
    ("method", "edit"),
    [
        ("guide", ("-0.5 *", "-0.6 *")),
        ("guide", ('["observation"][:1]', '["load"]')),
        ("mirror", ('-parts["action"]', 'parts["action"]')),
    ],
)
def test_fingerprint_covers_guide_and_mirror(method, edit, tmp_path):
    before = make_source(tmp_path, NAMED_CRITIC_PART, TRAINING_METHODS).fingerprint
    edited = make_source(tmp_path, NAMED_CRITIC_PART, TRAINING_METHODS, edit)
    assert {key for key in before if before[key] != edited.fingerprint[key]} == {"text", method}
    assert edited.describe_changes(before) == "code"


def test_fingerprint_without_guide_and_mirror_keys_still_matches(tmp_path):
    task = make_source(tmp_path, NAMED_CRITIC_PART, TRAINING_METHODS)
    format_6 = {key: value for key, value in task.fingerprint.items() if key not in ("guide", "mirror")}
    assert task.describe_changes(format_6) == ""
