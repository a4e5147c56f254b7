"""Comparing specs: what differs between two, and which of a file's values were edited."""

from collections.abc import Sequence
from typing import Any

from stoker.spec.model import ModelSpec, Recipe
from stoker.spec.views import Difference

_BY_KEY = ("args", "env", "adapters")
_IDENTITY = ("source", "command", "urls")


def differences(before: ModelSpec, after: ModelSpec) -> list[Difference]:
    old, new = _flat(before), _flat(after)
    return [
        Difference(field=".".join(path), before=old.get(path), after=new.get(path))
        for path in {**old, **new}
        if old.get(path) != new.get(path)
    ]


def carry_edits(current: ModelSpec, given: ModelSpec, earlier: Sequence[ModelSpec]) -> ModelSpec:
    """`current`, with each value of `given` that none of the `earlier` declarations had.

    What an upgrade, a rollback or a scale has changed since is thus kept, unless the same value
    was edited.
    """
    merged, new = _flat(current), _flat(given)
    bases = [_flat(spec) for spec in earlier]

    def edited(path: tuple[str, ...]) -> bool:
        return all(base.get(path) != new.get(path) for base in bases)

    # Flags and a revision chosen for other weights need not suit these.
    other_weights = any(edited((field,)) for field in _IDENTITY)
    for path in {**merged, **new}:
        if edited(path) or (other_weights and path[0] in Recipe.model_fields):
            merged.pop(path, None)
            if path in new:
                merged[path] = new[path]
    fields: dict[str, Any] = {}
    for (field, *key), value in merged.items():
        if key:
            fields.setdefault(field, {})[key[0]] = value
        else:
            fields[field] = value
    return ModelSpec.model_validate(fields)


def _flat(spec: ModelSpec) -> dict[tuple[str, ...], Any]:
    flat: dict[tuple[str, ...], Any] = {}
    for field, value in spec.model_dump(mode="json").items():
        if field in _BY_KEY:
            flat |= {(field, key): item for key, item in value.items()}
        else:
            flat[field,] = value
    return flat
