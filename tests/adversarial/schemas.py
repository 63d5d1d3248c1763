"""Seeded random JSON Schemas that use the state's memory: unions of objects, counts and calls."""

KEYS = ["a", "b", "ab", "c", "n"]
_SCALARS = [
    {"type": "integer"},
    {"type": "string"},
    {"type": "null"},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": 20},
    {"type": "integer", "multipleOf": 3},
    {"type": "string", "maxLength": 3},
    {"type": "string", "minLength": 18, "maxLength": 21},
    {"type": "string", "minLength": 20, "maxLength": 25},
    {"type": "string", "not": {"minLength": 19, "maxLength": 20}},
    {"type": "string", "pattern": "^[ab]{1,20}$"},
    {"type": ["boolean", "integer"]},
    {"enum": ["a", "ab", 1, None]},
    {"const": "a"},
]
_FREE_FORM = [True, {"type": "object"}, {"type": "array"}, {"type": ["array", "integer"]}]
_UNIQUE_VALUES = ["a", "ab", "b", 1, 12, None, True, [], [1], {"a": 1}, {"a": 1, "b": 2}]


def generate_schema(rng):
    """A root schema. Most are unions of objects."""
    weights = {
        _generate_union: 6,
        _generate_open_union: 6,
        _generate_object: 2,
        _generate_wide_union: 1,
        _generate_array: 4,
    }
    [generate] = rng.choices([*weights], weights.values())
    return generate(rng, 2)


def generate_object_schema(rng):
    """A root schema that allows only objects, as the arguments of a tool do."""
    generate = rng.choice([_generate_union, _generate_open_union, _generate_object])
    return {"type": "object"} | generate(rng, 2)


def _generate_member(rng, depth):
    """The schema of an item or a property value, with at most `depth` levels of containers."""
    roll = rng.random()
    if roll < 0.08:
        return rng.choice([{"$ref": "#"}, {"anyOf": [{"type": "null"}, {"$ref": "#"}]}])
    if roll < 0.28:
        return rng.choice(_FREE_FORM)
    if roll < 0.7 or depth <= 0:
        return rng.choice(_SCALARS)
    return rng.choice([_generate_union, _generate_object, _generate_array])(rng, depth)


def _generate_union(rng, depth):
    generate = _generate_array if rng.random() < 0.15 else _generate_object
    branches = [generate(rng, depth) for _ in range(rng.choice([2, 2, 3]))]
    if rng.random() < 0.3:
        branches[rng.randrange(len(branches))] = rng.choice(_FREE_FORM[1:])
    roll = rng.random()
    if roll < 0.08:
        return {"allOf": [branches[0], {"not": branches[1]}]}
    if roll < 0.16:
        return {"type": "object", "if": branches[0], "then": branches[1], "else": branches[-1]}
    return {rng.choice(["anyOf"] * 5 + ["oneOf"] * 2 + ["allOf"]): branches}


def _generate_open_union(rng, depth):
    """Objects beside a map, so that a key is declared in one branch and free in another."""
    values = rng.choice([*_FREE_FORM, _generate_member(rng, depth - 1)])
    branches = [_generate_object(rng, depth - 1) for _ in range(rng.randint(1, 2))]
    branches.append({"type": "object", "additionalProperties": values})
    rng.shuffle(branches)
    return {rng.choice(["anyOf", "anyOf", "anyOf", "oneOf"]): branches}


def _generate_wide_union(rng, depth):
    """A union in which one object's key bits span more than one window of the memory."""
    union = _generate_open_union(rng, depth)
    [branches] = union.values()
    branch = next(branch for branch in branches if "properties" in branch)
    extra_keys = [f"k{index}" for index in range(rng.choice([27, 29, 30, 31, 60]))]
    branch["properties"] = dict.fromkeys(extra_keys, _SCALARS[0]) | branch["properties"]
    branch["required"] += rng.sample(extra_keys, rng.choice([0, 0, 4]))
    return union


def _generate_object(rng, depth):
    keys = rng.sample(KEYS, rng.choice([0, 1, 1, 2, 2, 3, 5]))
    required_rate = rng.choice([0, 0, 0.4, 0.4, 1])
    schema = {
        "type": "object",
        "properties": {key: _generate_member(rng, depth - 1) for key in keys},
        "required": [key for key in keys if rng.random() < required_rate],
    }
    first_key, second_key = rng.sample(KEYS, 2)
    optional_keywords = [
        (0.35, "additionalProperties", rng.choice([False, _generate_member(rng, depth - 1)])),
        (0.1, "patternProperties", {rng.choice(["^a", "b$", "^[ab]$"]): _generate_member(rng, 0)}),
        (0.06, "propertyNames", rng.choice([{"enum": KEYS[:3]}, {"pattern": "^[abc]$"}])),
        (0.04, "propertyNames", {"maxLength": rng.randint(1, 2)}),
        (0.15, "minProperties", rng.randint(1, 3)),
        (0.1, "maxProperties", rng.randint(1, 4)),
        (0.1, "dependentRequired", {first_key: [second_key]}),
        (0.03, "dependentSchemas", {first_key: {"properties": {second_key: _SCALARS[0]}}}),
        (0.03, "unevaluatedProperties", _generate_member(rng, 0)),
    ]
    return schema | _select_keywords(rng, optional_keywords)


def _generate_array(rng, depth):
    min_items = rng.choice([0, 0, 1, 2, 3, 4, 5, 8])
    schema = {"type": "array", "minItems": min_items}
    if rng.random() < 0.6:
        schema["maxItems"] = min_items + rng.choice([0, 1, 2, 4])
    if rng.random() < 0.3:
        values = rng.sample(_UNIQUE_VALUES, max(min_items, 2) + rng.randint(0, 2))
        return schema | {"items": {"enum": values}, "uniqueItems": True}
    optional_keywords = [
        (0.9, "items", _generate_member(rng, depth - 1)),
        (0.2, "prefixItems", [_generate_member(rng, depth - 1) for _ in range(rng.randint(1, 2))]),
        (0.15, "contains", _generate_member(rng, 0)),
        (0.2, "maxContains", rng.randint(1, 3)),
    ]
    return schema | _select_keywords(rng, optional_keywords)


def _select_keywords(rng, optional_keywords):
    """Keep each (probability, keyword, value) with its probability."""
    return {name: value for rate, name, value in optional_keywords if rng.random() < rate}
