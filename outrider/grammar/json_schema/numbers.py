"""Rules for JSON numbers."""

import math
from collections.abc import Iterator
from fractions import Fraction

import xgrammar

from outrider.grammar.ebnf import Alternative, Rules, literal
from outrider.grammar.json_schema.branches import Branch, Not
from outrider.grammar.json_schema.schema import Document

# Bounded digits keep a number finite as a float, and stop a model that would repeat a digit for ever.
_INTEGER = '"0" | "-"? [1-9] [0-9]{0,18}'
_NUMBER = '"-"? ("0" | [1-9] [0-9]{0,18}) ("." [0-9]{1,20})? ([eE] [+-]? [0-9]{1,2})?'
_FRACTION = '"-"? ("0" | [1-9] [0-9]{0,8}) "." [0-9]{0,5} [1-9]'
_LARGEST_INTEGER = 2**63 - 1
_LARGEST_DECIMAL = 10**15 - 1  # a float still tells neighbouring integers apart
_MAX_LISTED = 1024


def number_alternatives(rules: Rules, document: Document, branch: Branch) -> Iterator[Alternative]:
    steps = [Fraction(str(step)) for step in branch.all("multipleOf")]
    is_integer = "number" not in branch.kinds
    largest = _LARGEST_INTEGER if is_integer or steps else _LARGEST_DECIMAL
    low, is_low_open = _tightest(branch, "minimum", "exclusiveMinimum", 1, largest)
    negated_high, is_high_open = _tightest(branch, "maximum", "exclusiveMaximum", -1, largest)
    high = -negated_high
    is_bounded = (low, high) != (-largest, largest)

    if not is_integer and not steps:
        if not is_bounded:
            spelling = _NUMBER if "integer" in branch.kinds else _FRACTION
            yield [rules.rule(spelling, lambda: [[spelling]])]
        elif low < high or (low == high and not is_low_open and not is_high_open):
            bounds = {
                "exclusiveMinimum" if is_low_open else "minimum": float(low),
                "exclusiveMaximum" if is_high_open else "maximum": float(high),
            }
            yield [rules.embed(xgrammar.Grammar.from_json_schema({"type": "number", **bounds}))]
        return

    def multiples(step: Fraction) -> range:
        first = math.floor(low / step) + 1 if is_low_open else math.ceil(low / step)
        return range(first, math.ceil(high / step) if is_high_open else math.floor(high / step) + 1)

    step = _least_common_multiple([*steps, Fraction(1)] if is_integer else steps)
    forbidden = [value for values in branch.all(Not.ENUM) for value in values]
    if (steps or forbidden) and not multiples(step)[_MAX_LISTED:]:
        values = [int(n * step) if (n * step).denominator == 1 else float(n * step) for n in multiples(step)]
        for value in values:
            # jsonschema divides floats, so it finds 0.07 to be no multiple of 0.01.
            if value not in forbidden and all(document.accepts(node, value) for node in branch.nodes):
                yield [literal(str(value))]
    elif integers := multiples(Fraction(1)):
        if step.numerator > 1:
            yield [_multiple_of(rules, step.numerator, integers)]
        elif is_bounded:
            yield [_integer_in(rules, integers)]
        else:
            yield [rules.rule("integer", lambda: [[_INTEGER]])]


def _integer_in(rules: Rules, integers: range) -> str:
    schema = {"type": "integer", "minimum": integers[0], "maximum": integers[-1]}
    return rules.embed(xgrammar.Grammar.from_json_schema(schema))


def _multiple_of(rules: Rules, step: int, integers: range) -> str:
    """Enforces the step by tracking the remainder, if the range is no more than a choice of signs."""
    signs = [""] * (integers[-1] == _LARGEST_INTEGER) + ['"-"'] * (integers[0] == -_LARGEST_INTEGER)
    is_half_line = any(abs(end) < step for end in (integers[0], integers[-1]))
    if step > _MAX_LISTED or not (len(signs) == 2 or (signs and is_half_line)):
        return _integer_in(rules, integers)

    def after(remainder: int) -> str:
        return rules.rule(
            ("remainder", step, remainder),
            lambda: [[f'"{d}"', after((remainder * 10 + d) % step)] for d in range(10)] + [[""]] * (remainder == 0),
        )

    starts = [[sign, f'"{digit}"', after(digit % step)] for sign in signs for digit in range(1, 10)]
    return rules.rule(("multiple", step, integers), lambda: starts + [['"0"']] * (0 in integers))


def _tightest(branch: Branch, inclusive: str, exclusive: str, sign: int, largest: int) -> tuple[Fraction, bool]:
    """The greatest of `sign` times each bound, and whether it is exclusive."""
    bounds = [(Fraction(-largest), False)]
    for node in branch.nodes:
        if inclusive in node:  # in draft 4, `exclusive` is a flag on this bound
            bounds.append((sign * Fraction(str(node[inclusive])), node.get(exclusive) is True))
        if not isinstance(node.get(exclusive, False), bool):
            bounds.append((sign * Fraction(str(node[exclusive])), True))
    return max(bounds)


def _least_common_multiple(steps: list[Fraction]) -> Fraction:
    return Fraction(math.lcm(*(step.numerator for step in steps)), math.gcd(*(step.denominator for step in steps)))
