"""Prints docs/api.md, the API reference.

It parses the source, because imported objects lack attribute docstrings and show type aliases expanded.
"""

import ast
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import mjx_rwtq
from mjx_rwtq import agents, replay
from mjx_rwtq.agents.actor_critic import ActorCritic
from mjx_rwtq.agents.imagination import Rollout
from mjx_rwtq.sim.observations import ObservationGroup
from rwtq_envs import parts, task

HEADER = """\
# API reference

<!-- scripts/generate_docs writes this page from the signatures and docstrings. -->

Array shapes are in brackets, such as `[batch, action_size]`. The [quickstart notebook](quickstart.ipynb)
shows the main functions in use."""

# The methods that users override or call. The others are the training loop's interface, and may change.
AGENT_METHODS = (
    *("init", "act", "update", "policy_outputs", "critic_weights", "compute_td_errors"),
    *("make_actor", "make_critic", "make_optimizer", "make_replay_buffer"),
)
SAC_METHODS = (
    *("q", "sample", "target_action", "td_target", "bootstrap"),
    *("critic_loss", "actor_loss", "actor_weights", "straying"),
)


def parse_definition(definition: Any) -> Any:
    """Return the syntax tree of a module, or of a module-level function or class."""
    tree = ast.parse(inspect.getsource(definition))
    return tree if inspect.ismodule(definition) else tree.body[0]


def format_docstring(docstring: str | None) -> str:
    """Convert a Google-style docstring to Markdown, with a list for each section of named entries."""
    paragraphs = []
    for paragraph in (docstring or "").split("\n\n"):
        paragraph = re.sub(r"\n {8}", " ", paragraph)
        if re.match(r"(Args|Attributes|Raises):\n", paragraph):
            paragraph = re.sub(r"\n {4}(\w+):", r"\n- `\1`:", paragraph).replace("\n", "\n\n", 1)
        else:
            paragraph = " ".join(paragraph.split())
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def format_signature(name: str, function: ast.FunctionDef) -> str:
    is_property = any("property" in ast.unparse(decorator) for decorator in function.decorator_list)
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args)).replace("=", " = ")
    returns = ast.unparse(function.returns).strip("'") if function.returns else "None"
    if is_property:
        return f"{name}: {returns}"
    return f"{name}({arguments})" + ("" if returns == "None" else f" -> {returns}")


def render_function(function: Any) -> str:
    node = parse_definition(function)
    signature = f"`{format_signature(node.name, node)}`"
    return f"### `{node.name}`\n\n{signature}\n\n{format_docstring(ast.get_docstring(node))}"


def render_attributes(owner: type | ModuleType) -> Iterator[str]:
    """Yield a list item for each public attribute of `owner`, with its docstring or its trailing comment."""
    lines = inspect.getsource(owner).splitlines()
    for node, following in itertools.pairwise([*parse_definition(owner).body, None]):
        if isinstance(node, ast.Assign | ast.AnnAssign) and not ast.unparse(node).startswith("_"):
            comment = re.search("  # (.*)", "\n".join(lines[node.lineno - 1 : node.end_lineno]))
            description = comment[1] if comment else ""
            if isinstance(following, ast.Expr):
                description = " ".join(ast.literal_eval(following.value).split())
            yield f"- `{ast.unparse(node)}`" + (description and f": {description}")


def render_methods(cls: type, owner: type, names: Collection[str] | None) -> Iterator[str]:
    """Yield a list item for each documented public method that `cls` gets from `owner`, or for `names`."""
    for node in parse_definition(owner).body:
        if not isinstance(node, ast.FunctionDef):
            continue
        description = " ".join((ast.get_docstring(node) or "").split())
        if node.name == "__init__" and names is None:
            yield f"- `{format_signature(cls.__name__, node)}`"
        elif description and (node.name in names if names else not re.match("_[a-z]", node.name)):
            is_abstract = node.name in getattr(cls, "__abstractmethods__", ())
            yield f"- `{format_signature(node.name, node)}`{' (abstract)' * is_abstract}: {description}"


def render_class(cls: type, method_names: Collection[str] | None = None, base: type | None = None) -> str:
    """Render all members of `cls`, or only `method_names`, which may also be defined in `base`."""
    node = parse_definition(cls)
    docstring = ast.get_docstring(node) or ""
    members = [] if method_names or "Attributes:" in docstring else list(render_attributes(cls))
    members += [item for owner in (base, cls) if owner for item in render_methods(cls, owner, method_names)]
    if missing := [name for name in method_names or () if not any(f"- `{name}(" in item for item in members)]:
        raise ValueError(f"{cls.__name__} has no documented methods {missing}")
    bases = ", ".join(map(ast.unparse, node.bases))
    blocks = f"### `{node.name}`", bases and f"`class {node.name}({bases})`", format_docstring(docstring)
    return "\n\n".join(filter(None, (*blocks, "\n".join(members))))


def render_definition(definition: Any) -> str:
    return render_class(definition) if inspect.isclass(definition) else render_function(definition)


def render_exports(package: Any) -> list[str]:
    """Render the functions, and then the classes, of `package.__all__`."""
    definitions = sorted((getattr(package, name) for name in package.__all__), key=inspect.isclass)
    return [f"## `{package.__name__}`", *map(render_definition, definitions)]


def render_parts() -> Iterator[str]:
    for module_info in pkgutil.iter_modules(parts.__path__):
        module = importlib.import_module(f"{parts.__name__}.{module_info.name}")
        yield f"## `{module.__name__}`\n\n{format_docstring(module.__doc__)}"
        yield "\n".join(render_attributes(module))
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                yield render_definition(value)


def render_api_page() -> str:
    sections = [
        HEADER,
        *render_exports(mjx_rwtq),
        "## `rwtq_envs.task`\n\n[Custom tasks](tasks.md) has examples.",
        *map(render_class, (task.Task, task.Snapshot, task.SharedStateTask, task.StepOutcomes)),
        "## `mjx_rwtq.agents`\n\n[Custom algorithms](own-algorithm.md) has examples.",
        render_class(agents.Agent, AGENT_METHODS),
        render_class(agents.Sac, SAC_METHODS, base=ActorCritic),
        *map(render_class, (agents.Learner, agents.Draws, agents.ObservationSpec, ObservationGroup)),
        render_class(agents.MbRwtq, ("make_model", "select_starts", "actor_loss", "critic_loss")),
        render_class(Rollout),
        *render_exports(replay),
        *render_parts(),
    ]
    return "\n\n".join(filter(None, sections))


if __name__ == "__main__":
    print(render_api_page())
