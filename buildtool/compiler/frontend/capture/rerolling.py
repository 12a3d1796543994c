"""Replaces each marked loop's two turns by one call of `repeat`.

The turns must make the same calls. Where the second reads a result of the first, that is a carried value, and what the
first read in its place is the initial one. So nothing depends on where Python keeps it.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from buildtool.compiler.frontend.capture.equivalence import SYMBOLIC
from buildtool.compiler.frontend.eager.graph_running import is_assert
from buildtool.compiler.frontend.torch_internals import OpOverload, expression_of, pytree, schema_of
from buildtool.compiler.frontend.translation import schemas
from buildtool.compiler.frontend.translation.control_flow import repeat


class Irregular(Exception):
    """It says what a loop does that no counted loop can."""


def reroll(root: GraphModule) -> None:
    for module in [each for each in root.modules() if isinstance(each, GraphModule)]:
        loops = defaultdict(list)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.buildtool.mark.default):
            loops[node.args[0]].append(node)
        for marks in loops.values():
            if len(marks) != 3:
                raise Irregular("it ends early")
            _Loop(module, marks).replace()
        if loops:
            module.recompile()


def _between(first: Node, last: Node) -> list[Node]:
    nodes = [first.next]
    while nodes[-1] is not last:
        nodes.append(nodes[-1].next)
    return nodes[:-1]


def _is_scalar(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _root(node: Node) -> Node:
    """The node that made the memory which this one may view."""
    is_view = node.target is operator.getitem or (
        isinstance(node.target, OpOverload) and schemas.may_alias(node.target)
    )
    return _root(node.args[0]) if is_view and isinstance(node.args[0], Node) else node


def _changed_by(node: Node) -> list[Node]:
    arguments = schema_of(node.target).arguments if isinstance(node.target, OpOverload) else ()
    given = dict(zip((each.name for each in arguments), node.args, strict=False)) | node.kwargs
    written = (given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write)
    return [each for each in pytree.tree_leaves(list(written)) if isinstance(each, Node)]


class _Loop:
    def __init__(self, module: GraphModule, marks: Sequence[Node]) -> None:
        self._module, self._marks = module, marks
        self._numbers = [next(iter(each.users), None) for each in marks[:2]]  # the calls of `item`
        self._hoist()
        self._first, self._second = _between(*marks[:2]), _between(*marks[1:])
        self._inside = {*self._first, *self._second}
        self._twins: dict[Node, Node] = {}  # from the second turn to the first
        self._carried: dict[tuple[Node, Node], list[tuple[Node, int]]] = defaultdict(list)  # by initial and next

    def _hoist(self) -> None:
        """Export computes a size only once, where it is first needed. And a change in place gives its own argument."""
        inside = set(self._marks)
        for node in _between(self._marks[0], self._marks[2]):
            is_shared = _is_scalar(node) or node.op == "get_attr" or is_assert(node.target)
            if is_shared and inside.isdisjoint(node.all_input_nodes) and not _reads_data(node):
                self._marks[0].prepend(node)
                continue
            inside.add(node)
            if isinstance(node.target, OpOverload) and schemas.changes_first_argument(node.target):
                node.replace_all_uses_with(node.args[0])

    def _compare(self) -> None:
        turns = [
            [node for node in turn if not _is_scalar(node) and not is_assert(node.target)]
            for turn in (self._first, self._second)
        ]
        if [node.target for node in turns[0]] != [node.target for node in turns[1]] or any(
            node.target is repeat for node in turns[0]
        ):
            raise Irregular("its turns run different operators")
        first = set(self._first)
        for early, late in zip(*turns, strict=True):
            self._twins[late] = early
            (mine, form), (theirs, other_form) = (pytree.tree_flatten((x.args, x.kwargs)) for x in (early, late))
            if form != other_form:
                raise Irregular(f"its turns give {early.target} different arguments")
            for position, (before, after) in enumerate(zip(mine, theirs, strict=True)):
                are_tensors = all(isinstance(each, Node) and not _is_scalar(each) for each in (before, after))
                if are_tensors and after in first and before not in self._inside:
                    self._carried[before, after].append((early, position))
                elif not self._are_alike(before, after):
                    raise Irregular(f"its turns give {early.target} different arguments")

    def _are_alike(self, before: Any, after: Any) -> bool:
        if not (isinstance(before, Node) and isinstance(after, Node)):
            return repr(before) == repr(after)
        if not _is_scalar(before) or not _is_scalar(after):
            return self._twins.get(after) is before or (after is before and after not in self._inside)
        early, late = (_expression(each) for each in (before, after))
        turns = [_expression(each) for each in self._numbers if each]
        return bool(early == late or (len(turns) == 2 and early == late.xreplace({turns[1]: turns[0]})))

    def replace(self) -> None:
        self._compare()
        graph, count = self._module.graph, self._marks[0].args[1]
        later = {node: [x for x in node.users if x not in self._inside] for node in (*self._first, *self._second)}
        lists = {
            x: None for users in later.values() for x in users if x.target is torch.ops.buildtool.collected.default
        }
        finals = [node for node, users in later.items() if set(users) - lists.keys()]
        if any(x not in self._twins for x in finals) or any(self._twins.get(x.args[1]) is not x.args[0] for x in lists):
            raise Irregular("what follows it reads a turn other than the last, or the loop's variable")
        turn = _expression(self._numbers[0]) if self._numbers[0] else None
        if any(
            _is_sized_by(node, turn) for node in (*(x.args[0] for x in lists), *finals, *(x for _, x in self._carried))
        ):
            raise Irregular("the shapes of its results change from turn to turn")
        following = [after for _, after in self._carried]
        extra = [self._twins[node] for node in finals if self._twins[node] not in following]
        results = [*following, *extra, *(each.args[0] for each in lists)]
        body, others, changed = self._body(results)
        name = f"body_of_{self._marks[0].name}"
        self._module.add_submodule(name, body)
        with graph.inserting_after(self._marks[2]):
            attribute = graph.get_attr(name)
        with graph.inserting_after(attribute):
            initial = [before for before, _ in self._carried]
            call = graph.call_function(
                repeat, (attribute, count, initial, others, changed, len(following) + len(extra))
            )
        values = [each.meta["val"] for each in (*following, *extra, *lists)]
        call.meta = {**self._marks[0].meta, "val": values}
        places = {node: results.index(self._twins[node]) for node in finals}
        for old, place in (places | {each: len(values) - len(lists) + n for n, each in enumerate(lists)}).items():
            with graph.inserting_after(call):
                (new := graph.call_function(operator.getitem, (call, place))).meta["val"] = values[place]
            old.replace_all_uses_with(new, lambda user: user not in self._inside and user not in lists)
        for node in (*lists, self._marks[2], *self._second[::-1], self._marks[1], *self._first[::-1], self._marks[0]):
            graph.erase_node(node)

    def _body(self, results: list[Node]) -> tuple[GraphModule, list[Node], list[int]]:
        """With the nodes from outside that it takes after the turn and the carried values, and those it changes."""
        nodes, graph = [node for node in self._first if node is not self._numbers[0]], Graph()
        others = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in self._inside))

        def placeholder(like: Node | None) -> Node:
            node = graph.placeholder(f"operand_{len(graph.nodes)}")
            node.meta["val"] = like.meta.get("val") if like else None
            return node

        copies = {self._numbers[0]: placeholder(self._numbers[0])}
        carried = {
            place: own for pair, places in self._carried.items() for own in [placeholder(pair[1])] for place in places
        }
        copies |= {node: placeholder(node) for node in others}
        for node in nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            leaves, form = pytree.tree_flatten((copy.args, copy.kwargs))
            copy.args, copy.kwargs = pytree.tree_unflatten(
                [carried.get((node, n), x) for n, x in enumerate(leaves)], form
            )
        graph.output([copies[node] for node in results])
        changed = {_root(each) for node in graph.nodes for each in _changed_by(node) if _root(each).op == "placeholder"}
        if changed & {*carried.values(), *(_root(copies[node]) for node in results)}:
            raise Irregular("it keeps a view of a tensor that it changes in place")
        return GraphModule({}, graph), others, [n for n, node in enumerate(others) if copies[node] in changed]


def _reads_data(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schemas.name_of(node.target) in ("item", "_local_scalar_dense")


def _expression(node: Node) -> Any:
    return expression_of(value) if isinstance(value := node.meta["val"], SYMBOLIC) else sympy.sympify(value)


def _is_sized_by(node: Node, symbol: Any) -> bool:
    sizes = getattr(node.meta.get("val"), "shape", ())
    return any(symbol in expression_of(size).free_symbols for size in sizes if isinstance(size, torch.SymInt))
