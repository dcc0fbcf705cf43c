"""Finite automata over code points, so that patterns, names and lengths can be intersected and subtracted."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from re import _parser  # type: ignore[attr-defined]  # the parser behind jsonschema's own matching
from typing import Any

MAX_STATES = 4096
MAX_COUNTED_REPEAT = 256  # each state costs a scan of the vocabulary, so a higher bound is not counted

Ranges = tuple[tuple[int, int], ...]  # sorted, disjoint and inclusive

ANY_CHARACTER: Ranges = ((0, sys.maxunicode),)
_NOT_ASCII: Ranges = ((0x80, sys.maxunicode),)
_LINE_ENDS: Ranges = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_DIGITS: Ranges = ((0x30, 0x39),)
_WORD: Ranges = (*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_RARE_SPACES: Ranges = tuple((code, code) for code in range(0x3001) if chr(code).isspace())
# For each class: what every regex dialect puts in it, and what only some do.
_CLASSES: dict[str, tuple[Ranges, Ranges]] = {
    "DIGIT": (_DIGITS, _NOT_ASCII),
    "WORD": (_WORD, _NOT_ASCII),
    "SPACE": (((0x09, 0x0D), (0x20, 0x20)), (*_RARE_SPACES, (0xFEFF, 0xFEFF))),
}


class TooManyStatesError(Exception):
    """An automaton would have more than `MAX_STATES` states."""


@dataclass(frozen=True, eq=False)
class Automaton:
    """Deterministic. It starts in state 0, and each edge leads towards an accepting state."""

    edges: list[dict[int, Ranges]]  # for each state, the characters that lead to each target
    accepting: frozenset[int]

    def __and__(self, other: "Automaton") -> "Automaton":
        return _product(self, other, in_right=True)

    def __sub__(self, other: "Automaton") -> "Automaton":
        return _product(self, other, in_right=False)

    def accepts_anything_from(self, state: int) -> bool:
        return state in self.accepting and self.edges[state] == {state: ANY_CHARACTER}


ANY_TEXT = Automaton([{0: ANY_CHARACTER}], frozenset({0}))


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    fenced = [(-1, -1), *merge(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]
    return tuple((left + 1, right - 1) for (_, left), (right, _) in pairwise(fenced) if left + 1 < right)


def contains(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def one_of(texts: Iterable[str], max_states: int = MAX_STATES) -> Automaton:
    """Accepts `texts`. To fit in `max_states`, long ones are cut short and then match any ending."""
    whole = set(texts)
    length = min(max(map(len, whole), default=0), max_states)
    while len(prefixes := {text[:end] for text in whole for end in range(length + 1)}) > max_states and length > 1:
        length = length * 3 // 4
    open_ended = {text[:length] for text in whole if len(text) > length}
    children = defaultdict(list)
    for prefix in sorted(prefixes - {""}):
        children[prefix[:-1]].append((((ord(prefix[-1]),) * 2,), None if prefix in open_ended else prefix))
    return _explore(
        "",
        lambda prefix: [(ANY_CHARACTER, None)] if prefix is None else children[prefix],  # type: ignore[arg-type,return-value]
        lambda prefix: prefix is None or prefix in whole,
    )


@lru_cache(maxsize=256)
def searching(pattern: str) -> Automaton:
    """Accepts the texts in which `pattern` is found.

    It accepts more where the pattern has look-around, word boundaries, back-references or high repeat bounds.
    """
    nfa = _Nondeterministic()
    start, found = nfa.add_state(), nfa.add_state()
    nfa.steps[start].append((ANY_CHARACTER, start))
    nfa.steps[found].append((ANY_CHARACTER, found))
    nfa.jumps[nfa.add_sequence(_parser.parse(pattern), start)].append(("", found))

    def dfa_state(states: Iterable[int], at_start: bool) -> tuple[frozenset[int], bool]:
        anchors = "^" if at_start else ""
        reached = nfa.closure(states, anchors)
        if found in reached:
            return frozenset({found}), True
        return frozenset(state for state in reached if nfa.steps[state]), found in nfa.closure(reached, anchors + "$")

    def moves(state: tuple[frozenset[int], bool]) -> Iterator[tuple[Ranges, tuple[frozenset[int], bool]]]:
        for ranges, targets in _partition([step for member in state[0] for step in nfa.steps[member]]):
            yield ranges, dfa_state(targets, at_start=False)

    return _explore(dfa_state([start], at_start=True), moves, lambda state: state[1])


def longest_match(pattern: str) -> int | None:
    """The greatest length of a text in which `pattern` is found, if it is anchored and bounded."""
    parsed = _parser.parse(pattern)
    anchored = len(parsed) > 1 and (parsed[0][1], parsed[-1][1]) == (_parser.AT_BEGINNING, _parser.AT_END)
    longest = parsed.getwidth()[1]
    return longest if anchored and longest < 2**31 - 1 else None


class _Nondeterministic:
    def __init__(self) -> None:
        self.steps: list[list[tuple[Ranges, int]]] = []
        self.jumps: list[list[tuple[str, int]]] = []  # consume nothing, but may need the anchor "^" or "$"

    def add_state(self) -> int:
        if len(self.steps) > 16 * MAX_STATES:
            raise TooManyStatesError
        self.steps.append([])
        self.jumps.append([])
        return len(self.steps) - 1

    def closure(self, states: Iterable[int], anchors: str) -> set[int]:
        reached = set(states)
        pending = list(reached)
        while pending:
            for anchor, target in self.jumps[pending.pop()]:
                if anchor in anchors and target not in reached:
                    reached.add(target)
                    pending.append(target)
        return reached

    def add_sequence(self, items: Iterable[tuple[Any, Any]], state: int) -> int:
        for operation, argument in items:
            state = self._add_item(operation.name, argument, state)
        return state

    def _add_item(self, operation: str, argument: Any, start: int) -> int:
        end = self.add_state()
        match operation:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                self.steps[start].append((_characters(operation, argument), end))
            case "BRANCH":
                for option in argument[1]:
                    self.jumps[self.add_sequence(option, start)].append(("", end))
            case "SUBPATTERN":
                return self.add_sequence(argument[3], start)
            case "ATOMIC_GROUP":
                return self.add_sequence(argument, start)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                self._add_repeat(argument, start, end)
            case "AT" if "BOUNDARY" not in argument.name:
                self.jumps[start].append(("^" if "BEGINNING" in argument.name else "$", end))
            case "GROUPREF" | "GROUPREF_EXISTS":
                self.jumps[start].append(("", end))
                self.steps[end].append((ANY_CHARACTER, end))
            case _:
                return start
        return end

    def _add_repeat(self, repeat: tuple[int, int, Any], state: int, end: int) -> None:
        low, high, body = repeat
        for _ in range(low):
            state = self.add_sequence(body, state)
        if high - low > MAX_COUNTED_REPEAT:
            loop = self.add_state()
            self.jumps[state].append(("", loop))
            self.jumps[self.add_sequence(body, loop)].append(("", loop))
            state = loop
        else:
            for _ in range(high - low):
                self.jumps[state].append(("", end))
                state = self.add_sequence(body, state)
        self.jumps[state].append(("", end))


def _characters(operation: str, argument: Any, negated: bool = False) -> Ranges:
    """Where dialects disagree on a character, the whole class leaves it out."""
    match operation:
        case "LITERAL":
            return ((argument, argument),)
        case "NOT_LITERAL":
            return invert([(argument, argument)])
        case "RANGE":
            return (argument,)
        case "ANY":
            return invert(_LINE_ENDS)
        case "CATEGORY":
            certain, doubtful = _CLASSES[argument.name.rpartition("_")[2]]
            is_inverse = "_NOT_" in argument.name
            members = certain if is_inverse == negated else certain + doubtful
            return invert(members) if is_inverse else members
    negated = argument[0][0].name == "NEGATE"
    spans = [span for item, value in argument[negated:] for span in _characters(item.name, value, negated)]
    return invert(spans) if negated else merge(spans)


def _partition[State: Hashable](steps: list[tuple[Ranges, State]]) -> Iterator[tuple[Ranges, frozenset[State]]]:
    """Groups characters by the set of targets that they lead to."""
    cuts = sorted({cut for ranges, _ in steps for low, high in ranges for cut in (low, high + 1)})
    groups = defaultdict(list)
    for low, beyond in pairwise(cuts):
        groups[frozenset(target for ranges, target in steps if contains(ranges, low))].append((low, beyond - 1))
    return ((merge(spans), targets) for targets, spans in groups.items() if targets)


def _product(left: Automaton, right: Automaton, in_right: bool) -> Automaton:
    """The texts that `left` accepts and that `right` accepts (`in_right`) or rejects."""
    rejected = -1

    def moves(pair: tuple[int, int]) -> Iterator[tuple[Ranges, tuple[int, int]]]:
        steps = [(ranges, (0, target)) for target, ranges in left.edges[pair[0]].items()]
        if pair[1] != rejected:
            steps += [(ranges, (1, target)) for target, ranges in right.edges[pair[1]].items()]
        for ranges, targets in _partition(steps):
            target_of_side = dict(targets)
            if 0 in target_of_side and (1 in target_of_side or not in_right):
                yield ranges, (target_of_side[0], target_of_side.get(1, rejected))

    return _explore((0, 0), moves, lambda pair: pair[0] in left.accepting and (pair[1] in right.accepting) == in_right)


def _explore[State: Hashable](
    start: State, moves: Callable[[State], Iterable[tuple[Ranges, State]]], accepts: Callable[[State], bool]
) -> Automaton:
    states, numbers = [start], {start: 0}
    edges: list[dict[int, Ranges]] = []
    sources = defaultdict(set)
    for source, state in enumerate(states):
        edges.append({})
        for ranges, successor in moves(state):
            target = numbers.setdefault(successor, len(states))
            if target == len(states):
                states.append(successor)
            edges[source][target] = merge(edges[source].get(target, ()) + ranges)
            sources[target].add(source)
        if len(states) > MAX_STATES:
            raise TooManyStatesError
    accepting = frozenset(number for number, state in enumerate(states) if accepts(state))
    live, pending = set(accepting), list(accepting)
    while pending:
        found = sources[pending.pop()] - live
        live |= found
        pending += found
    return Automaton([{target: edge[target] for target in edge if target in live} for edge in edges], accepting)
