"""Eliminates dead nodes and orders the others into a list of statements for each scope and branch."""

from collections import defaultdict
from dataclasses import dataclass

from mjx_rwtq.compiler.guards import assign_guard_blocks
from mjx_rwtq.compiler.ir import TOP_SCOPE, Node, ScalarGraph

_LANE_VARYING_OPS = ("input", "result", "accumulator", "read_accumulator", "buffer", "filled")


@dataclass(frozen=True)
class ScheduledProgram:
    graph: ScalarGraph
    inputs: list[Node]
    outputs: list[Node]
    blocks: dict[int, list[Node]]  # The statements of each scope. An "exit" node marks a loop's exit test.
    branches: dict[Node, list[Node]]  # The statements of each "branch" node. Its first argument is its guard.
    loop_variables: dict[Node, list[Node]]  # The live variables of each "loop" node.
    loop_results: dict[Node, Node]  # The "result" node of each variable that is read after its loop.

    @property
    def tables(self) -> list[Node]:
        """The table nodes, in the order of their words in the kernel's table argument."""
        return [node for node in self.blocks[TOP_SCOPE] if node in self.graph.tables]

    @property
    def statement_count(self) -> int:
        return sum(map(len, (*self.blocks.values(), *self.branches.values())))

    def find_uniform_nodes(self) -> set[Node]:
        """Return the nodes that are equal in all lanes, such as loop counters, as a greatest fixed point."""
        graph = self.graph
        dependencies = {
            node: graph.args[node]
            for nodes in (*self.blocks.values(), *self.branches.values())
            for node in nodes
            if graph.op[node] not in _LANE_VARYING_OPS
        }
        for node, variables in self.loop_variables.items():
            loop = graph.loops[node]
            # A variable that is read after its loop is not uniform: finished lanes stop updating it.
            dependencies |= {
                v: (loop.initial[v], loop.update[v]) for v in variables if v not in self.loop_results
            }
        uniform = {node for node, value in enumerate(graph.value) if value is not None} | set(dependencies)
        candidates = sorted(dependencies)
        while True:
            previous_count = len(uniform)
            for node in candidates:
                if not uniform.issuperset(dependencies[node]):
                    uniform.remove(node)
            if len(uniform) == previous_count:
                return uniform
            candidates = [node for node in candidates if node in uniform]


def schedule_graph(graph: ScalarGraph, inputs: list[Node], outputs: list[Node]) -> ScheduledProgram:
    """Schedule the nodes that `outputs` depend on. This modifies `graph`."""
    live_nodes = _find_live_nodes(graph, outputs)
    outputs, guard_blocks = assign_guard_blocks(graph, live_nodes, outputs)
    loop_results = {graph.args[node][1]: node for node in live_nodes if graph.op[node] == "result"}
    loop_variables, stores = {}, defaultdict(list)
    for node in sorted(node for node in live_nodes if graph.op[node] == "store"):
        stores[graph.scope[node]].append(node)  # Order matters: the next row overwrites a masked one.
    for node in sorted(live_nodes & set(graph.loops)):
        loop = graph.loops[node]
        loop_variables[node] = variables = [variable for variable in loop.initial if variable in live_nodes]
        # Values that only the next iteration needs follow the exit test, so the last iteration skips them.
        live_out = *stores[loop.scope], *(loop.update[v] for v in variables if v in loop_results)
        exit_test = graph.add_node("exit", (loop.repeat_condition, *live_out), "bool", loop.scope)
        initial, updates = ([values[v] for v in variables] for values in (loop.initial, loop.update))
        graph.args[node] = loop.entry_condition, *initial, exit_test, *updates

    blocks = _sort_topologically(graph, outputs, {}, guard_blocks)
    if branches := _create_branches(graph, blocks, guard_blocks):
        branch_by_node = {node: branch for branch, nodes in branches.items() for node in nodes}
        blocks = _sort_topologically(graph, outputs, branch_by_node, {})
    return ScheduledProgram(graph, inputs, outputs, blocks, branches, loop_variables, loop_results)


def _find_live_nodes(graph: ScalarGraph, outputs: list[Node]) -> set[Node]:
    loops_by_scope = {loop.scope: loop for loop in graph.loops.values()}
    live_nodes: set[Node] = set()
    stack = list(outputs)
    while stack:
        if (node := stack.pop()) in live_nodes:
            continue
        live_nodes.add(node)
        stack += graph.args[node]
        if graph.op[node] == "loop":
            stack += graph.loops[node].entry_condition, graph.loops[node].repeat_condition
        elif graph.op[node] == "variable":
            loop = loops_by_scope[graph.scope[node]]
            stack += loop.initial[node], loop.update[node]
    return live_nodes


def _sort_topologically(
    graph: ScalarGraph, outputs: list[Node], branch_by_node: dict[Node, Node], guard_blocks: dict[Node, Node]
) -> dict[int, list[Node]]:
    """Order nodes depth first, which keeps live ranges short. A branch replaces the nodes inside it."""
    blocks: dict[int, list[Node]] = defaultdict(list)
    visited: set[Node] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, is_ready = stack.pop()
        node = branch_by_node.get(node, node)
        if is_ready:
            blocks[graph.scope[node]].append(node)
        elif node not in visited and graph.op[node] not in ("constant", "variable"):
            visited.add(node)
            stack.append((node, True))
            stack += ((arg, False) for arg in reversed(_get_dependencies(graph, node, guard_blocks)))
    return blocks


def _get_dependencies(graph: ScalarGraph, node: Node, guard_blocks: dict[Node, Node]) -> tuple[Node, ...]:
    return (guard_blocks[node], *graph.args[node]) if node in guard_blocks else graph.args[node]


def _create_branches(
    graph: ScalarGraph, blocks: dict[int, list[Node]], guard_blocks: dict[Node, Node]
) -> dict[Node, list[Node]]:
    """Make a branch of each guard block, split only where a dependency crosses a loop or an accumulator."""
    groups: dict[tuple[int, bool, int, Node], list[Node]] = defaultdict(list)

    def visit_scope(scope: int) -> set[Node]:
        """Group the scope's nodes, and return its dependencies in outer scopes."""
        stages: dict[Node, int] = {}
        outer_dependencies: set[Node] = set()
        is_after_exit = False
        for node in blocks[scope]:
            op, dependencies = graph.op[node], _get_dependencies(graph, node, guard_blocks)
            if op == "loop":
                dependencies += tuple(visit_scope(graph.loops[node].scope))
            outer_dependencies.update(arg for arg in dependencies if graph.scope[arg] < scope)
            starts_stage = op in ("loop", "read_accumulator")
            stages[node] = max((stages.get(arg, 0) for arg in dependencies), default=0) + starts_stage
            is_after_exit |= op == "exit"
            if node in guard_blocks:
                groups[scope, is_after_exit, stages[node], guard_blocks[node]].append(node)
        return outer_dependencies

    visit_scope(TOP_SCOPE)
    branches = {}
    for (scope, _, _, guard), nodes in groups.items():
        members = set(nodes)
        external_args = dict.fromkeys(arg for node in nodes for arg in graph.args[node] if arg not in members)
        branches[graph.add_node("branch", (guard, *external_args), "bool", scope)] = nodes
    return branches
