"""Seeded generators of JSON schemas, well formed or not."""

import random

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, -2, -1, 0, 1, 2, 3, 4, 6, 0.5, -1.5, "", "a", "b", "ab", "ba", "abc", "é", '"', "\t"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_PATTERNS = ["^a", "b", "^[ab]*c?$", "^(a|é)+", '"', "^[^b]{1,2}$", "^$"]
_KEYWORDS = [
    *("$schema", "$id", "id", "$ref", "$anchor", "$dynamicRef", "$defs", "definitions", "x", "type", "enum", "const"),
    *("allOf", "anyOf", "oneOf", "not", "if", "properties", "required", "patternProperties", "dependencies", "items"),
    *("pattern", "format", "minimum", "maximum", "multipleOf", "minLength", "maxItems", "additionalProperties"),
]
_ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 10**30, 1e308, "", "object", "string", "#", "#/x", "#/x/0", "#/$defs/x", "//[", "("),
    *("a{99999999999}", "\ud800", "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"),
]


def random_schema(rng: random.Random, depth: int = 2, combinators: tuple[str, ...] = ("allOf", "anyOf")) -> dict:
    def sub():
        return random_schema(rng, depth - 1, combinators) if depth and rng.random() < 0.9 else rng.random() < 0.8

    def some(options, most=2):
        return rng.sample(options, rng.randint(1, most))

    by_kind = {
        "number": {
            **dict.fromkeys(
                ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
                lambda: rng.choice([-2, -1.5, 0, 0.5, 1, 3, 6]),
            )
        },
        "string": {
            "pattern": lambda: rng.choice(_PATTERNS),
            **dict.fromkeys(("minLength", "maxLength"), lambda: rng.randint(0, 3)),
        },
        "array": {
            **dict.fromkeys(("items", "contains"), sub),
            "prefixItems": lambda: [sub() for _ in range(rng.randint(1, 2))],
            **dict.fromkeys(("minItems", "maxItems"), lambda: rng.randint(0, 3)),
        },
        "object": {
            "properties": lambda: {name: sub() for name in some(NAMES, 3)},
            "required": lambda: some(NAMES),
            "patternProperties": lambda: {rng.choice(_PATTERNS): sub()},
            "additionalProperties": sub,
            "propertyNames": lambda: {"pattern": rng.choice(_PATTERNS)},
            "minProperties": lambda: rng.randint(0, 1),
            "maxProperties": lambda: rng.randint(0, 2),
            "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
        },
    }
    kind = rng.choice([*by_kind, "integer"])
    makers = by_kind.get(kind, by_kind["number"])
    schema = {keyword: makers[keyword]() for keyword in some(list(makers), 3)}
    if rng.random() < 0.7:
        schema["type"] = kind if rng.random() < 0.6 else sorted({kind, *some(_TYPES, 4)})
    if rng.random() < 0.15:
        schema["enum"] = some([*SCALARS, [], [1], {}, {"a": 1}], 12)
    if depth and rng.random() < 0.6:
        keyword = rng.choice(combinators)
        schema[keyword] = [sub(), sub()] if keyword.endswith("Of") else sub()
        if keyword == "if":
            schema |= {"then": sub(), "else": sub()}
    return schema


def random_junk(rng: random.Random, depth: int = 3) -> dict:
    """Real keywords with values of any shape."""

    def value():
        shape = rng.random()
        if not depth or shape < 0.5:
            return rng.choice(_ODD_VALUES)
        return random_junk(rng, depth - 1) if shape < 0.85 else [value() for _ in range(rng.randint(0, 2))]

    junk = {rng.choice(_KEYWORDS): value() for _ in range(rng.randint(0, 2))}
    # The metaschema does not look under an unknown keyword.
    return {"$ref": "#/x", "x": junk} if rng.random() < 0.2 else junk
