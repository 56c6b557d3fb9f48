"""A pass that moves masked computations into branches, so that a kernel can skip them.

Array code disables a term by multiplying it by zero. A *guard* of a value is a boolean such that the value is
zero (or false) whenever the guard is false. A guarded value, and everything that only it uses, is assigned to
that guard's block, which runs only if the guard is true in some lane. Values leave a block through
accumulators, to which only those lanes add:

    accumulator()                                memory that is initialized to zero
    accumulate(accumulator, *terms)              an addition, in the guard block of `terms`
    read_accumulator(accumulator, *accumulates)  the sum
"""

from collections import Counter, defaultdict

from mjx_rwtq.compiler.ir import Node, ScalarGraph

GuardSet = frozenset[Node]
SignedTerms = list[tuple[Node, int]]

_NO_GUARDS: GuardSet = frozenset()
_MIN_GUARDED_NODES = 120  # For fewer, branching costs more than it saves.
_PINNED_OPS = ("constant", "table", "input", "variable", "result", "loop")  # These never move into a block.
_MEMORY_OPS = ("array", "buffer", "store", "filled")  # Nor do these, but their arguments are still visited.


def assign_guard_blocks(
    graph: ScalarGraph, live_nodes: set[Node], outputs: list[Node]
) -> tuple[list[Node], dict[Node, Node]]:
    """Insert accumulators into `graph`. Return the new outputs, and the guard of each node in a block."""
    nodes = sorted(live_nodes)
    guard_sets = _find_guards(graph, nodes)
    node_counts = Counter(guard for guards in guard_sets.values() for guard in guards)
    widest = {node: max(guards, key=lambda g: (node_counts[g], -g)) for node, guards in guard_sets.items()}
    selected = {node: guard for node, guard in widest.items() if node_counts[guard] >= _MIN_GUARDED_NODES}
    if not selected:
        return outputs, {}
    assigner = _BlockAssigner(graph, nodes, selected)
    return assigner.rewrite_graph(outputs), assigner.guard_blocks


def _find_guards(graph: ScalarGraph, nodes: list[Node]) -> dict[Node, GuardSet]:
    """Iterate to a fixed point. A loop variable keeps the guards of its initial value that its update has."""
    loops = {loop.scope: loop for loop in graph.loops.values()}
    disproved: dict[Node, GuardSet] = {node: _NO_GUARDS for node in nodes if graph.op[node] == "variable"}
    while True:
        known: dict[Node, GuardSet] = {}
        for node in nodes:
            if node in disproved:
                guards = known.get(loops[graph.scope[node]].initial[node], _NO_GUARDS) - disproved[node]
            else:
                guards = _infer_guards(graph, node, known)
            if guards:
                known[node] = guards
        violated = {
            variable: known[variable] - known.get(loops[graph.scope[variable]].update[variable], _NO_GUARDS)
            for variable in disproved.keys() & known
        }
        if not any(violated.values()):
            return known
        disproved |= {variable: disproved[variable] | guards for variable, guards in violated.items()}


def _infer_guards(graph: ScalarGraph, node: Node, known: dict[Node, GuardSet]) -> GuardSet:
    args = graph.args[node]
    match None if node in graph.exact_nodes else graph.op[node]:
        case "mul" | "and":
            return known.get(args[0], _NO_GUARDS) | known.get(args[1], _NO_GUARDS)
        case "add" | "sub" | "or" | "lt":
            return _get_common_guards(graph, known, *args)
        case "div" if graph.value[args[1]]:  # A dynamic divisor may be zero too.
            return known.get(args[0], _NO_GUARDS)
        case "neg" | "fabs" | "sqrt" | "result":
            return known.get(args[-1], _NO_GUARDS)
        case "convert" if graph.is_converted_bool(node):
            return known.get(args[0], _NO_GUARDS) | {args[0]}
        case "select" if graph.value[args[2]] == 0:
            return known.get(args[0], _NO_GUARDS) | known.get(args[1], _NO_GUARDS) | {args[0]}
        case "select":
            return _get_common_guards(graph, known, *args[1:])
    return _NO_GUARDS


def _get_common_guards(graph: ScalarGraph, known: dict[Node, GuardSet], a: Node, b: Node) -> GuardSet:
    """Return the guards of both `a` and `b`. A constant zero has every guard."""
    if graph.value[a] == 0 or graph.value[b] == 0:
        return known.get(a, _NO_GUARDS) | known.get(b, _NO_GUARDS)
    return known.get(a, _NO_GUARDS) & known.get(b, _NO_GUARDS)


class _BlockAssigner:
    """Visits nodes in reverse order, so each is assigned after its users. A block is named by its guard."""

    def __init__(self, graph: ScalarGraph, nodes: list[Node], guards: dict[Node, Node]) -> None:
        self.guard_blocks: dict[Node, Node] = {}
        self._graph, self._nodes, self._guards = graph, nodes, guards
        self._required_blocks = {
            node: guard
            for node, guard in guards.items()
            if graph.dtype[node] == "f32" and graph.op[node] not in _PINNED_OPS
        }
        # The block that contains all of a node's users so far, or None if no block does.
        self._user_blocks: dict[Node, Node | None] = dict.fromkeys(guards.values())
        self._accumulator_reads: dict[Node, Node] = {}
        self._use_counts = Counter(arg for node in nodes for arg in graph.args[node])
        self._mixed_sums: set[Node] = set()  # Sums whose terms have different guards.

    def rewrite_graph(self, outputs: list[Node]) -> list[Node]:
        """Fill `guard_blocks`, and return the nodes that replace `outputs`."""
        graph, live_nodes = self._graph, set(self._nodes)
        outputs = [self._add_unguarded_use(node) for node in outputs]
        for node, loop in graph.loops.items():
            if node in live_nodes:
                loop.entry_condition = self._add_unguarded_use(loop.entry_condition)
                loop.repeat_condition = self._add_unguarded_use(loop.repeat_condition)
                for values in loop.initial, loop.update:
                    values |= {v: self._add_unguarded_use(x) for v, x in values.items() if v in live_nodes}
        for node in self._nodes:
            is_sum = graph.op[node] in ("add", "sub") and graph.dtype[node] == "f32"
            if not is_sum or node in self._guards or node in graph.exact_nodes:
                continue
            if any(arg in self._guards or self._is_partial_sum(arg, node) for arg in graph.args[node]):
                self._mixed_sums.add(node)
        for node in reversed(self._nodes):
            if node in self._user_blocks and graph.op[node] not in _PINNED_OPS:
                self._assign_block(node)
        return outputs

    def _assign_block(self, node: Node) -> None:
        graph, block = self._graph, self._required_blocks.get(node, self._user_blocks[node])
        is_movable = graph.op[node] not in _MEMORY_OPS
        if is_movable and block is not None and graph.scope[block] <= graph.scope[node]:
            self.guard_blocks[node] = block
        elif node in self._mixed_sums:
            self._rebuild_sum(node)
            return
        graph.args[node] = tuple(self._add_use(arg, self.guard_blocks.get(node)) for arg in graph.args[node])

    def _add_use(self, node: Node, block: Node | None) -> Node:
        """Record a use of `node` in `block`. Return `node`, or a read of it through an accumulator."""
        if self._required_blocks.get(node, block) == block:
            self._user_blocks[node] = block if self._user_blocks.get(node, block) == block else None
            return node
        if node not in self._accumulator_reads:
            terms = {self._required_blocks[node]: [(node, 1)]}
            self._accumulator_reads[node] = self._accumulate_terms(terms, self._graph.scope[node])
        return self._accumulator_reads[node]

    def _add_unguarded_use(self, node: Node) -> Node:
        self._use_counts[node] += 1
        return self._add_use(node, None)

    def _is_partial_sum(self, node: Node, total: Node) -> bool:
        scope = self._graph.scope
        return node in self._mixed_sums and self._use_counts[node] == 1 and scope[node] == scope[total]

    def _rebuild_sum(self, total: Node) -> None:
        """Reassociate a mixed sum so that the terms of each guard are added in its block."""
        graph, scope = self._graph, self._graph.scope[total]
        terms_by_guard: dict[Node | None, SignedTerms] = defaultdict(list)
        stack = [(total, 1)]
        while stack:
            node, sign = stack.pop()
            if node == total or self._is_partial_sum(node, total):
                first, second = graph.args[node]
                stack += (second, -sign if graph.op[node] == "sub" else sign), (first, sign)
            else:
                terms_by_guard[self._guards.get(node)].append((node, sign))
        result = self._accumulate_terms({g: x for g, x in terms_by_guard.items() if g is not None}, scope)
        for node, sign in terms_by_guard[None]:
            op = "add" if sign > 0 else "sub"
            result = graph.add_node(op, (result, self._add_use(node, None)), "f32", scope)
        graph.op[total], graph.args[total] = graph.op[result], graph.args[result]

    def _accumulate_terms(self, terms_by_guard: dict[Node, SignedTerms], scope: int) -> Node:
        graph, additions = self._graph, []
        accumulator = graph.add_node("accumulator", (), "f32", scope)
        for guard, terms in terms_by_guard.items():
            signed_terms = [self._add_signed_use(node, sign, guard) for node, sign in terms]
            additions.append(graph.add_node("accumulate", (accumulator, *signed_terms), "f32", scope))
            self.guard_blocks[additions[-1]] = guard
        return graph.add_node("read_accumulator", (accumulator, *additions), "f32", scope)

    def _add_signed_use(self, node: Node, sign: int, block: Node) -> Node:
        term = self._add_use(node, block)
        if sign < 0:
            term = self._graph.add_node("neg", (term,), "f32", self._graph.scope[node])
            self.guard_blocks[term] = block
        return term
