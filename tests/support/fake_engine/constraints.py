"""One text that satisfies a request's constraint. Like a real grammar, it starts over each time."""

import json
from re import _parser as regex_parser

_CLASSES = {"CATEGORY_DIGIT": "7", "CATEGORY_SPACE": " "}


def constrained_text(body):
    """The text that the request's constraint forces, or None if it has none."""
    rules = {k.removeprefix("guided_"): v for k, v in body.items() if k.startswith("guided_")}
    rules |= body.get("structured_outputs") or {}
    shape = body.get("response_format") or (body.get("text") or {}).get("format") or {}
    if shape.get("type") == "json_schema":
        rules["json"] = shape.get("json_schema", shape).get("schema") or {"type": "object"}
    if shape.get("type") == "json_object" or rules.get("json_object"):
        return '{"answer": "a fine day"}'
    if schema := rules.get("json"):
        return json.dumps(instance(json.loads(schema) if isinstance(schema, str) else schema))
    if rules.get("regex"):
        return _sample(regex_parser.parse(rules["regex"]))
    if rules.get("choice"):
        return rules["choice"][0]
    if rules.get("grammar"):
        return rules["grammar"].split('"')[1]
    return None


def instance(schema):
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return instance(schema["anyOf"][0])
    kind = schema.get("type", "object")
    if kind == "object":
        return {name: instance(inner) for name, inner in schema.get("properties", {}).items()}
    if kind == "array":
        return [instance(schema.get("items", {}))] * schema.get("minItems", 1)
    if kind == "string":
        return "a fine day"[: schema.get("maxLength")]
    if kind in ("integer", "number"):
        return schema.get("minimum", 1)
    return True if kind == "boolean" else None


def _sample(parsed):
    text = ""
    for operator, value in parsed:
        match str(operator):
            case "LITERAL":
                text += chr(value)
            case "ANY" | "NOT_LITERAL" | "NEGATE":
                text += "x"
            case "RANGE":
                text += chr(value[0])
            case "CATEGORY":
                text += _CLASSES.get(str(value), "a")
            case "IN":
                text += _sample(value[:1])
            case "BRANCH":
                text += _sample(value[1][0])
            case "SUBPATTERN":
                text += _sample(value[3])
            case "MAX_REPEAT" | "MIN_REPEAT":
                text += _sample(value[2]) * max(value[0], min(value[1], 3))
    return text
