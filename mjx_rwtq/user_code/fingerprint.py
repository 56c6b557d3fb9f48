"""Computes and compares task fingerprints, which ignore comments, formatting and file paths.

"code" hashes the traced methods, including every constant that they use, whatever its source. Other library
versions may trace the same task differently, so across versions "text" (the syntax tree) and "numbers" (the
constants in user code) are compared instead. "guide" and "mirror" hash those methods, from format 7 on.
"""

import ast
import functools
import hashlib
import importlib.metadata
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import mujoco
import numpy as np

from mjx_rwtq.config.renamed import restore_old_names
from mjx_rwtq.user_code import task_trace
from mjx_rwtq.user_code.definition import Definition, Fingerprint
from mjx_rwtq.user_code.error_reporting import wrap_user_errors
from mjx_rwtq.user_code.jaxpr_hash import JaxprHasher, hash_values
from rwtq_envs.adapter import ExternalEnvAdapter
from rwtq_envs.mujoco_warnings import filter_model_warnings
from rwtq_envs.task import Task, is_inherited_from_built_in, overrides_method

_IGNORED_XML = re.compile(r'\s(file\w*|\w+dir)="[^"]*"|<!--.*?-->|\s', re.DOTALL)  # Paths, comments, spaces.
_SUITE_DISTRIBUTIONS = {"brax": "brax", "mujoco_playground": "playground"}  # By import name.
_TRAINING_METHODS = "guide", "mirror"
_VERSION_KEYS = ("jax", "mujoco", "revision", "libraries", *_SUITE_DISTRIBUTIONS.values())
# Sizes, masses, limits and gains. They stand in for the XML of an external environment.
_MODEL_FIELDS = (
    *("body_pos", "body_mass", "geom_size", "geom_friction"),
    *("jnt_range", "dof_damping", "actuator_gainprm", "actuator_gear"),
)


def compute_task_fingerprint(definition: Definition, task: Task) -> Fingerprint:
    """Fingerprint a user's task by tracing its methods."""
    source_hash, hasher, attributes = hash_source(definition), JaxprHasher(), _get_hashed_attributes(task)
    jaxpr, output_shapes = task_trace.trace_task(task, task_trace.call_step_methods)
    output_hashes = hasher.hash_outputs(jaxpr, ["key", "action"])
    return {
        "code": hash_values(attributes, output_shapes, output_hashes, hasher.has_callback and source_hash),
        "revision": "2",  # The version of the algorithm that computes "code".
        "text": source_hash,
        "numbers": hash_values(attributes, sorted(hasher.user_constant_hashes)),
        **{method: _hash_training_method(task, method) for method in _TRAINING_METHODS},
        **(_hash_external_model(task) if isinstance(task, ExternalEnvAdapter) else _hash_model(task)),
    }


def compute_suite_fingerprint(task: ExternalEnvAdapter, options: Mapping[str, Any]) -> Fingerprint:
    """Fingerprint a Brax or Playground task without a slow trace. Its file and configuration determine it."""
    file, config = Path(inspect.getfile(type(task.env))), getattr(task.env, "_config", "")
    code_hash = hash_values(_serialize_sources(file, file.parent, set()), str(config))
    if options:  # `parse_int` makes 1 and 1.0 hash equally.
        normalized_options = json.loads(json.dumps(dict(options), sort_keys=True), parse_int=float)
        code_hash = hash_values(code_hash, normalized_options)
    return {"code": code_hash, **_hash_external_model(task)}


def hash_source(definition: Definition) -> str:
    """Hash the syntax trees of the definition's file and of its imports from the same directory."""
    sources = _serialize_sources(definition.file, definition.file.parent, set()) if definition.file else []
    return _hash_bytes([definition.name.encode(), *sources])


def has_code_changed(stored: Fingerprint | None, current: Fingerprint | None) -> bool:
    """Compare two fingerprints of a task or an algorithm: by trace, or across library versions by source."""
    stored, current = stored or {}, current or {}
    matches = functools.partial(_keys_match, stored, current)
    if matches("code", *(method for method in _TRAINING_METHODS if method in stored)):
        return False
    return not ("text" in current and not matches(*_VERSION_KEYS) and matches("text", "numbers"))


def find_task_changes(stored: Fingerprint, current: Fingerprint, task: Task) -> list[str]:
    """Return which of "code" and "model" differ."""
    if "text" in current and "text" not in stored:
        # Up to version 0.4, "code" was the source hash, and actions were never repeated.
        code_changed = stored.get("code") != current["text"] or getattr(task, "action_repeat", 1) != 1
        stored = stored | {"simplified": current.get("simplified", "")}
    else:
        code_changed = has_code_changed(stored, current)
    matches = functools.partial(_keys_match, stored, current)
    # A built-in `simplify` may change between releases, and MuJoCo versions may write a model differently.
    same_simplification = matches("simplified") or is_inherited_from_built_in(task, "simplify")
    model_changed = matches("mujoco") and not (matches("model") and same_simplification)
    return ["code"] * code_changed + ["model"] * model_changed


def _keys_match(stored: Fingerprint, current: Fingerprint, *keys: str) -> bool:
    return all(stored.get(key) == current.get(key) for key in keys)


def _hash_training_method(task: Task, method: str) -> str:
    if not overrides_method(task, method):
        return ""
    jaxpr, shapes = task_trace.trace_task(task, functools.partial(task_trace.call_training_method, method))
    return hash_values(shapes, JaxprHasher().hash_outputs(jaxpr, ["key", "action"]))


def _get_hashed_attributes(task: Task) -> list[Any]:
    values = [task.frame_skip, task.episode_steps, task.free_axes, task.levels, *task.action_bounds]
    return [task.keyframe, *(np.asarray(value, np.float32).tolist() for value in values)]


def _hash_model(task: Task) -> Fingerprint:
    """Hash the XML as MuJoCo writes it, with includes resolved, and the meshes and height fields."""
    with filter_model_warnings():
        xml, model = _normalize_xml(task.spec()), task.model
    model_hash = _hash_bytes([xml, model.mesh_vert.tobytes(), model.hfield_data.tobytes()])
    simplified_hash = ""
    if overrides_method(task, "simplify"):
        with wrap_user_errors(f"{type(task).__name__}.simplify"), filter_model_warnings():
            spec = task.spec()
            simplified_hash = hash_values(_normalize_xml(spec)) if task.simplify(spec) else ""
    return {"model": model_hash, "simplified": simplified_hash, **_get_versions()}


def _hash_external_model(task: ExternalEnvAdapter) -> Fingerprint:
    """Hash the compiled model, if there is one. An external environment has no XML."""
    classes = type(getattr(task.env, "unwrapped", task.env)).__mro__
    suites = {_SUITE_DISTRIBUTIONS.get(cls.__module__.partition(".")[0]) for cls in classes}
    values = [getattr(task.model, name).round(6).tolist() for name in _MODEL_FIELDS] if task.model else []
    model_hash = _hash_bytes([repr(values).encode()])
    return {"model": model_hash, "simplified": "", **_get_versions(*filter(None, suites))}


def _get_versions(*distributions: str) -> Fingerprint:
    versions = {name: importlib.metadata.version(name) for name in distributions}
    return {"mujoco": mujoco.__version__, "jax": jax.__version__} | versions


def _normalize_xml(spec: mujoco.MjSpec) -> bytes:
    return _IGNORED_XML.sub("", spec.to_xml()).encode()


def _hash_bytes(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _serialize_sources(file: Path, directory: Path, visited: set[Path]) -> list[bytes]:
    """Serialize the syntax tree of `file`, and recursively those of its imports from `directory`."""
    if file in visited or not file.is_file():
        return []
    visited.add(file)
    tree = _WarpCapacityRemover().visit(ast.parse(restore_old_names(file.read_bytes())))
    sources = [repr([_serialize_node(node) for node in ast.walk(tree)]).encode()]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                path = file.parents[level - 1] if level else directory
                for component in filter(None, f"{package}.{alias.name}".split(".")):
                    path /= component
                    for imported in path.with_suffix(".py"), path / "__init__.py":
                        sources += _serialize_sources(imported, directory, visited)
    return sources


class _WarpCapacityRemover(ast.NodeTransformer):
    """Drops Warp's buffer sizes, so that a run that overflowed them resumes after they are increased."""

    def visit_Assign(self, node: ast.Assign) -> ast.Assign | None:
        return None if ast.unparse(node.targets[0]) in ("max_contacts", "max_constraints") else node


def _serialize_node(node: ast.AST) -> list[tuple[str, object]]:
    """List the node's type and fields. Empty fields are omitted, as they differ between Python versions."""
    fields: list[tuple[str, object]] = [("", type(node).__name__)]
    for name, value in ast.iter_fields(node):
        items = value if isinstance(value, list) else [value]
        fields += [(name, isinstance(item, ast.AST) or item) for item in items if item is not None]
    return fields
