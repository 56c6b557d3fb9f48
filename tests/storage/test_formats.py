"""Runs that were saved by released versions. Never regenerate them: add a directory for each new format."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.config import settings, toml_file
from mjx_rwtq.runtime import hardware
from mjx_rwtq.storage.checkpoints import CheckpointStore
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training import state
from mjx_rwtq.training.loops import make_loop
from support import make_builtin_backend, make_settings, read_checkpoint_arrays, resolve_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format-1"
RUNS = sorted(path.parent for path in FIXTURES.glob("format-*/*/run.json"))
for_each_stored_run = pytest.mark.parametrize(
    "stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}"
)


@pytest.fixture(autouse=True)
def _disable_network_kernels(request, monkeypatch):
    """Avoid compiling kernels for each run's networks. They add no state, and the newest run covers them."""
    if RUNS[-1].parent.name not in request.node.name:
        monkeypatch.setenv("MJX_RWTQ_WITHOUT", "network-kernels")
        monkeypatch.setattr(hardware, "_fallbacks", {})


def read_raw_arrays(run):
    """Read the arrays of the latest checkpoint without using mjx_rwtq."""
    directory = max((run / "checkpoints").glob("[0-9]*"), key=lambda path: int(path.name))
    arrays = {path.stem: np.load(path) for path in directory.glob("*/*.npy")}
    for group in json.loads((directory / "manifest.json").read_text())["groups"]:
        if not list((directory / group).glob("*.npy")):
            arrays |= ocp.PyTreeCheckpointer().restore(directory / group)
    return arrays


def select_by_prefix(arrays, pattern):
    """Return the arrays whose names match `pattern`, keyed without that format-dependent prefix."""
    return {
        name[match.end() :]: array for name, array in arrays.items() if (match := re.match(pattern, name))
    }


def get_format_6_keys(arrays):
    return {key for key in arrays if ".outliers." not in key[1]}


def flatten_by_path(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@for_each_stored_run
def test_stored_run_arrays_load_into_matching_state_fields(stored):
    raw_arrays, saved = read_raw_arrays(stored), RunDirectory(stored).load_settings()
    groups = CheckpointStore(stored / "checkpoints").load_latest().groups
    shapes = jax.eval_shape(make_loop(saved, make_builtin_backend(saved.task)).init, 0)
    loaded = state.from_arrays(shapes, groups["state_0"] | groups.get("buffer_0", {}))

    returns, old = (
        loaded.collection.scales.returns,
        select_by_prefix(raw_arrays, r"(collection\.)?scales\.returns\."),
    )
    if max_return := old.pop("largest", None):
        assert returns.make_value_normalizer()[:2] == pytest.approx((0, 5 / max_return))
    np.testing.assert_equal({name: getattr(returns, name) for name in old}, old)

    scales, is_before_format_7 = loaded.collection.scales, stored.parent.name < "format-7"
    if is_before_format_7:  # The migration preserves the observation scale.
        (variance,) = select_by_prefix(raw_arrays, r".*scales\.observations\.variance").values()
        np.testing.assert_allclose(scales.observations.scale, np.sqrt(variance) + 0.01, rtol=1e-6)
        assert not any(map(np.any, scales.outliers))
        scales = scales._replace(observations=scales.observations._replace(variance=variance), outliers=None)

    fields_by_pattern = {
        r"(learner|agent)\.target\.": loaded.learner.target,
        r"(collection\.)?scales\.(?!returns)": scales._replace(returns=None),
        r"average\.": loaded.average,
    }
    for name in ("critic",) if saved.family == "dqn" else ("actor", "critic"):
        params, (moments, _, schedule_state) = getattr(loaded.learner, name)
        fields_by_pattern[rf"\w+\.{name}\.params\."] = params
        fields_by_pattern[rf"\w+\.{name}\.optimizer\.0\."] = moments
        fields_by_pattern[rf"\w+\.{name}\.optimizer\.[12]\."] = schedule_state
        assert schedule_state.count > 0 and any(leaf.any() for leaf in jax.tree.leaves(moments.nu))
    if saved.family != "ppo":
        fields_by_pattern[r"(experience\.replay|buffer)\."] = loaded.experience.replay
    for pattern, part in fields_by_pattern.items():
        np.testing.assert_equal(flatten_by_path(part), select_by_prefix(raw_arrays, pattern), err_msg=pattern)
    added_size = sum(map(np.size, returns[1:])) - 1 if max_return else 0
    added_size += is_before_format_7 * sum(map(np.size, loaded.collection.scales.outliers))
    assert sum(map(np.size, jax.tree.leaves(loaded))) == sum(map(np.size, raw_arrays.values())) + added_size


@pytest.mark.slow
@for_each_stored_run
def test_stored_run_resumes_with_all_arrays(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    before, reports = read_checkpoint_arrays(run), []
    result = mjx_rwtq.train(run=run, steps=336, callback=reports.append)
    after = read_checkpoint_arrays(run)
    assert (reports[0].steps, result.steps) == (336, 336)
    assert before.keys() in (after.keys(), get_format_6_keys(after))
    assert result.updates > before["state_0", "updates"] > 0
    rows = [key for key in before if key[1].startswith("buffer.rows")]
    assert rows or stored.name == "ppo"
    for key in rows:
        np.testing.assert_array_equal(before[key][1:], after[key][1:])  # One step overwrote one row.


def test_new_setting_needs_no_new_format(monkeypatch, tmp_path):
    """Simulate a `weight_decay` setting that is newer than the file."""
    text = toml_file.format_config(make_settings("Hopper-v5"))
    (tmp_path / "config.toml").write_text(re.sub(r"weight_decay.*\n", "", text))
    monkeypatch.setitem(
        settings.FIELDS, "weight_decay", dataclasses.replace(settings.FIELDS["weight_decay"], since=99)
    )
    assert toml_file.ConfigFile(tmp_path / "config.toml").read_values()["weight_decay"] == 0

    (tmp_path / "config.toml").write_text(
        re.sub(r"settings_version.*", "settings_version = 100\nlater = 1", text)
    )
    with pytest.raises(InputError, match="later is a setting of a newer version; upgrade"):
        toml_file.ConfigFile(tmp_path / "config.toml")


def test_format_1_config_takes_no_newer_setting_from_preset():
    path = FORMAT_1 / "sac-rwtq" / "config.toml"
    old, new = (
        make_settings(**toml_file.ConfigFile(path).read_values() | {"task": "Humanoid-v5"}),
        make_settings("Humanoid-v5"),
    )
    assert (old.observed_values, old.reward_shift) == (0, 0)
    assert new.observed_values and new.reward_shift


@pytest.mark.parametrize("version", [1, 2])
def test_older_config_keeps_adam_without_weight_decay(version):
    path = FORMAT_1.parent / f"format-{version}" / "sac-rwtq" / "config.toml"
    old, new = (
        make_settings(**toml_file.ConfigFile(path).read_values() | {"task": "Hopper-v5"}),
        make_settings("Hopper-v5"),
    )
    assert (old.beta2, old.weight_decay) == (0.999, 0)
    assert new.beta2 < 0.999 and new.weight_decay


@for_each_stored_run
def test_stored_config_reproduces_settings_without_warning(stored, caplog):
    assert resolve_settings({}, config=stored / "config.toml") == RunDirectory(stored).load_settings()
    assert not caplog.messages


def test_newer_format_is_rejected(tmp_path):
    run = shutil.copytree(FORMAT_1 / "sac-rwtq", tmp_path / "run")
    config = run / "config.toml"
    config.write_text(
        config.read_text().replace("format_version = 1", "format_version = 99\nnew_setting = 1")
    )
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        mjx_rwtq.load_policy(run)
    with pytest.raises(InputError, match="format 99"):
        mjx_rwtq.train(run=run)


@pytest.mark.slow
def test_stored_run_of_custom_task_matches_its_fingerprint(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "own-task", tmp_path / "own-task")
    before = read_checkpoint_arrays(directory / "run")
    assert mjx_rwtq.train(f"{directory}/cart.py:Cart", run=directory / "run", steps=336).steps == 336
    after = get_format_6_keys(read_checkpoint_arrays(directory / "run"))
    assert before.keys() == {key for key in after if ".derived." not in key[1]}


@pytest.mark.slow
def test_stored_run_of_custom_algorithm_matches_its_fingerprint(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-5" / "own-algorithm", tmp_path / "own")
    before = read_checkpoint_arrays(directory / "run")
    assert mjx_rwtq.train(algo=f"{directory}/soft.py:Soft", run=directory / "run", steps=336).steps == 336
    assert before.keys() == get_format_6_keys(read_checkpoint_arrays(directory / "run"))
    assert RunDirectory(directory / "run").load_settings().custom_values == {"sharpness": 3}
