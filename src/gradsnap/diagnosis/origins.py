"""Follow the first wrong tensor of a trace back to the code that made it so.

Only modules' inputs and outputs start a search, since other code may rightly have other values in between. It goes
back through whatever is not known to be right. An operator on the golden's line and with its arguments only carries an
error, so the suspects are those that changed. The module that is named holds all of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradsnap.diagnosis.departures import Departures
from gradsnap.diagnosis.location import common_module, is_within
from gradsnap.observe.trace import ALL, BACKWARD, FORWARD, LEAF, OPERATOR, OUTPUT, SIDE_MODEL, Line, Node

_CLEARLY = 3.0  # times its tolerance, for a tensor to start a search
_JUMP = 10.0  # a tensor counts as right only if its error is this much smaller than the one being explained
# An error this large that leaves nothing behind is another layout of the same values.
_VANISHING = 1e-2


@dataclass
class Origin:
    direction: int
    wrong: int  # the key of the first input or output that is
    module: str  # empty if it is the root, or outside the model
    suspects: list[Node]
    culprit: Node | None = None  # if the suspects are all on one line
    line: Line | None = None
    in_loss: bool = False  # no module's output comes after it
    is_changed: bool = False  # the code or an argument, and not only a value


class Search:
    def __init__(self, departures: Departures) -> None:
        self._found, self._nodes = departures, departures.nodes
        self._takers: dict[int, list[int]] = {key: [] for key in self._nodes}
        self._trains: set[int] = set()  # unlike masks, positions and tables
        for key, node in self._nodes.items():
            for given in node.inputs:
                self._takers[given].append(key)
            if (BACKWARD, ALL) in node.summaries or node.name == "weight" or node.inputs & self._trains:
                self._trains.add(key)
        self._limit = 1.0

    def first_wrong(self, direction: int) -> list[int]:
        """The first input or output that is clearly wrong, after any that are doubtful. Empty if none is wrong."""
        usages, found = self._found.usages[direction], []
        for key in self._found.shared[:: 1 if direction == FORWARD else -1]:
            node = self._nodes[key]
            # The gradient of a loss is whatever the script divides it by.
            starts = node.is_boundary and (direction == FORWARD or node.axes > 1)
            if (
                (starts or node.kind == SIDE_MODEL)
                and usages.get(key, 0) > 1
                and not self._vanishes(key, direction)
            ):
                found.append(key)
                if usages[key] > _CLEARLY:
                    break
        return found

    def _vanishes(self, key: int, direction: int) -> bool:
        """Whether it is far off, and yet all that leaves the module around it is right."""
        nodes, usages, around = (
            self._nodes,
            self._found.usages[direction],
            self._nodes[key].of.rpartition(".")[0],
        )
        if self._found.is_low or not around or self._found.error(key, direction) < _VANISHING:
            return False

        def onwards(key: int) -> Iterable[int]:
            following = self._takers[key] if direction == FORWARD else nodes[key].inputs & self._trains
            return (k for k in following if usages.get(k, 2) > 1 and nodes[k].kind != LEAF)

        reached = [nodes[k] for k in _reach([key], onwards)]
        return all(node.of != around and is_within(node.of or node.module, around) for node in reached)

    def origin(self, direction: int, wrong: list[int]) -> Origin | None:
        """None where the error creeps in, or nothing that was seen explains it."""
        usage = self._found.usages[direction][wrong[-1]]
        if usage <= _CLEARLY:
            return None
        self._limit = min(1.0, usage / _JUMP)
        origin = self._forward(wrong) if direction == FORWARD else self._backward(wrong)
        if not origin.suspects:  # as where the gradient comes from another pipeline stage
            return None
        return self._in_low_precision(origin) if self._found.is_low else origin

    def _in_low_precision(self, origin: Origin) -> Origin | None:
        """There a wrong tensor may look right. So the same code is never blamed, and no changed code is cleared."""
        if not origin.is_changed and not any(node.kind in (LEAF, SIDE_MODEL) for node in origin.suspects):
            return None
        earlier = _reach([origin.wrong], lambda key: self._nodes[key].inputs)
        rivals = [
            self._module_of(key)
            for key in (earlier if origin.direction == FORWARD else self._nodes)
            if key in self._trains and self._found.is_changed(key) and not self._is_on_scalars(key)
        ]
        origin.module = common_module([origin.module, *rivals])
        return origin

    def _is_right(self, key: int, direction: int = FORWARD) -> bool:
        return self._found.usages[direction].get(key, 2) <= self._limit

    def _is_wrong(self, key: int) -> bool:
        return self._found.usages[FORWARD].get(key, 0) > 1

    def _has_right_inputs(self, key: int) -> bool:
        """A mask or a table that could not be compared does not count."""
        inputs = self._nodes[key].inputs
        return all(self._is_right(k) or not (k in self._trains or self._is_wrong(k)) for k in inputs)

    def _sources(self, keys: list[int]) -> list[int]:
        """Whatever these are made from, back to what is right. Moved values may only look right."""

        def may_be_wrong(key: int) -> bool:
            return not self._is_right(key) or self._nodes[key].only_moves or self._nodes[key].is_boundary

        reached = _reach(keys, lambda key: filter(may_be_wrong, self._nodes[key].inputs))
        return [key for key in self._nodes if key in reached]

    def _forward(self, wrong: list[int]) -> Origin:
        sources, nodes = self._sources(wrong), self._nodes
        changed = [key for key in sources if self._found.is_changed(key)]
        given = [key for key in sources if nodes[key].kind in (LEAF, SIDE_MODEL) and self._is_wrong(key)]
        strong = [key for key in sources if key in given or (key in changed and key in self._trains)]
        strong = strong or [key for key in changed if self._is_wrong(key)]
        if strong:
            measured = [key for key in strong if self._is_wrong(key) and self._has_right_inputs(key)]
            chosen = measured[:1] if measured and self._is_right_before(measured[0], strong) else strong
            return self._origin(FORWARD, wrong, chosen, chosen)
        frontier = [
            key
            for key in sources
            if not self._is_right(key)
            and (key in self._trains or self._is_wrong(key))
            and self._has_right_inputs(key)
        ]
        # Tokens that changed places look right until they meet others, which may be many modules later.
        earlier = _reach(wrong, lambda key: nodes[key].inputs)
        moved = [k for k in nodes if k in earlier and nodes[k].only_moves and self._found.is_changed(k)]
        return self._origin(
            FORWARD, wrong, [*changed, *moved, *(frontier or wrong)], changed or moved or frontier
        )

    def _is_right_before(self, key: int, suspects: list[int]) -> bool:
        return all(self._is_right(other) for other in suspects[: suspects.index(key)])

    def _same_tensor(self, key: int) -> set[int]:
        """A module's input or output is also some operator's result, and has the same gradient."""
        nodes = self._nodes
        made = _reach([key], lambda key: nodes[key].inputs if nodes[key].is_boundary else ())
        return _reach(made, lambda key: [taker for taker in self._takers[key] if nodes[taker].is_boundary])

    def _backward(self, wrong: list[int]) -> Origin:
        nodes, is_changed = self._nodes, self._found.is_changed

        def has_right_gradient(key: int) -> bool:
            return any(self._is_right(same, BACKWARD) for same in self._same_tensor(key))

        def takers(key: int) -> list[int]:
            if key not in wrong and has_right_gradient(key):
                return []
            return [
                t for same in self._same_tensor(key) for t in self._takers[same] if nodes[t].kind == OPERATOR
            ]

        reached = _reach([taker for key in wrong for taker in takers(key)], takers)
        passed = [key for key in nodes if key in reached and not self._is_on_scalars(key)]
        # The loss has no outputs to show a wrong value, such as that of its targets.
        in_model = _reach([key for key in nodes if nodes[key].kind == OUTPUT], lambda key: nodes[key].inputs)
        read = self._sources([key for key in passed if key not in in_model])
        passed += [
            key for key in read if not (key in reached or key in self._trains or nodes[key].is_boundary)
        ]
        changed = [key for key in passed if is_changed(key) or self._has_new_backward(nodes[key])]
        acting = [key for key in changed if _acts_on_gradients(nodes[key])]
        frontier = [key for key in passed if has_right_gradient(key)]
        custom = [key for key in frontier if nodes[key].backward_lines]
        values = [k for k in passed if k not in in_model and self._is_wrong(k) and self._has_right_inputs(k)]
        changed = changed or values[:1]
        # A function's forward has no gradients of its own, so its lines are no rivals of its backward.
        rivals = [key for key in changed if key in acting or (BACKWARD, ALL) in nodes[key].summaries]
        chosen = rivals or changed
        suspects = chosen or frontier or passed
        origin = self._origin(BACKWARD, wrong, suspects, chosen or custom)
        origin.in_loss = in_model.isdisjoint(suspects)
        return origin

    def in_weights_gradients(self, holders: set[str]) -> Origin | None:
        """Where every activation's gradient is right, new code between these modules' weights and their outputs."""
        chosen = [
            key
            for key, node in self._nodes.items()
            if node.module in holders
            and _acts_on_gradients(node)
            and (self._found.is_changed(key) or self._has_new_backward(node))
            and any(self._nodes[given].name == "weight" for given in node.inputs)
        ]
        if {self._nodes[key].module for key in chosen} != holders:
            return None
        last = [key for key in chosen if self._nodes[key].module == self._nodes[chosen[-1]].module]
        return self._origin(BACKWARD, last, last, last)

    def reaches(self, key: int, holders: set[str]) -> bool:
        """Whether a tensor's gradient goes on to a weight of one of these modules."""
        earlier = self._found.shared[: self._found.shared.index(key)]
        users = {self._nodes[k].module for k in earlier if self._nodes[k].name == "weight"}
        return any(is_within(holder, user) for holder in holders for user in users)

    def _is_on_scalars(self, key: int) -> bool:
        """Such an operator gives all gradients one factor, and layouts rightly differ in that."""
        return not any(self._nodes[k].axes for k in (key, *self._nodes[key].inputs))

    def _has_new_backward(self, node: Node) -> bool:
        return not all(map(self._found.golden.has_line, node.backward_lines))

    def _origin(self, direction: int, wrong: list[int], suspects: list[int], likely: list[int]) -> Origin:
        """It names a line if the `likely` ones have the same."""
        nodes = [self._nodes[key] for key in suspects]
        module = common_module(list(map(self._module_of, suspects)))
        origin = Origin(direction, wrong[-1], module, nodes)
        origin.is_changed = any(
            self._found.is_changed(k) or self._has_new_backward(self._nodes[k]) for k in likely
        )
        blamed = [self._blamed(key) for key in likely]
        if len({self._line_of(node, direction) for node in blamed}) == 1:
            # Of a line's operators, the first whose value is not right.
            unproven = (node for key, node in zip(likely, blamed, strict=True) if not self._is_right(key))
            acting = (node for node in blamed if direction == BACKWARD and _acts_on_gradients(node))
            origin.culprit = next(acting, None) or next(unproven, blamed[-1])
            origin.line = self._line_of(origin.culprit, direction)
        return origin

    def _module_of(self, key: int) -> str:
        """A hook on a module's output acts before that module's own backward pass."""
        node, takers = self._nodes[key], (self._nodes[taker] for taker in self._takers[key])
        if node.name == "register_hook" and any(t.kind == OUTPUT and t.of == node.module for t in takers):
            return node.module.rpartition(".")[0]
        return node.module

    def _blamed(self, key: int) -> Node:
        """For a leaf, the operator that takes it."""
        node = self._nodes[key]
        return self._nodes[self._takers[key][0]] if node.kind == LEAF and self._takers[key] else node

    def _line_of(self, node: Node, direction: int) -> Line | None:
        """The outermost that the golden did not run, or else the operator's own."""
        if direction == BACKWARD and node.backward_lines:
            definition, *statements = node.backward_lines
            new = [line for line in statements if not self._found.golden.has_line(line)] or statements
            return new[0] if len(new) == 1 else definition
        new = [line for line in node.lines if not self._found.golden.has_line(line)]
        return next(iter([*new, *reversed(node.lines)]), None)


def _acts_on_gradients(node: Node) -> bool:
    return bool(node.backward_lines) or node.name in ("detach", "data", "register_hook")


def _reach(keys: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    reached, waiting = set(), list(keys)
    while waiting:
        if (key := waiting.pop()) not in reached:
            reached.add(key)
            waiting += following(key)
    return reached
