"""The documents of `--json`. Each record gives the fields that its `repr` shows."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_stable._check.findings import Report
    from onnx_stable._verify.verification import Verification

SCHEMA_VERSION = 1
_MOST_LISTED = 1024  # elements


def print_json(command: str, body: Mapping[str, object]) -> None:
    """The one document of `--json`. Infinities and NaN, which JSON lacks, become strings."""
    document = {"schema_version": SCHEMA_VERSION, "command": command, **body}
    print(json.dumps(_plain(document), indent=2, allow_nan=False, default=str))


def record(value: Any) -> dict[str, object]:
    found = {each.name: getattr(value, each.name) for each in fields(value) if each.repr}
    if "inputs" not in found and hasattr(value, "inputs"):
        arrays = value.inputs or {}
        size = sum(getattr(each, "size", math.inf) for each in arrays.values())
        is_small = arrays and size <= _MOST_LISTED  # a large one is only ever written to a file
        found["inputs"] = (
            {name: each.tolist() for name, each in arrays.items()} if is_small else None
        )
    return found


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if value - value == 0 else str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(record(value)) if is_dataclass(value) else value


def verification(result: Verification) -> dict[str, object]:
    sites = [
        {
            "rule": site.rule or None,
            "occurrences": site.occurrences,
            "formula_before": site.before,
            "formula_after": site.after,
            **record(site.judgement),
        }
        for site in result.sites
    ]
    return {"passed": result.passed, **record(result), "sites": sites}


def checked(model: str, result: Report | str) -> dict[str, object]:
    if isinstance(result, str):
        return {"model": model, "passed": False, "error": result, "findings": [], "notes": []}
    found = {"findings": result.findings, "notes": result.notes}
    return {"model": model, "passed": result.passed, "error": None, **found}
