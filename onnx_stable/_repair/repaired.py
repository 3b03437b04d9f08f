"""What `repair` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx_stable import _files
from onnx_stable._compare.departure import Departure
from onnx_stable._files.product import Product
from onnx_stable._repair.remedy import Kind


@dataclass(frozen=True)
class Mend:
    """One change, with the whole model's error before and after it."""

    kind: Kind
    action: str
    nodes: tuple[str, ...]
    cause: str
    error_before: float
    error_after: float


@dataclass
class Repaired(Product):
    """What `repair` made of a model. Its truth value is `passed`.

    Attributes:
        model: The best that was found, which is no worse than the original.
        passed: The model is now within the limit, on the samples and on inputs drawn around them.
        error: Of its worst element; `error_before` is the original's.
        changes: In the order in which they were made.
        departures: What is still wrong, each with the reason.
        seconds_before, seconds_after: For one run of the whole model; 0 if it was not timed.
    """

    on: str
    passed: bool
    error: float
    error_before: float
    max_error: float
    samples: int
    changes: list[Mend]
    departures: list[Departure]
    seconds_before: float
    seconds_after: float
    warnings: list[str]
    _source: _files.Source = field(repr=False)
    _samples: list[str] = field(repr=False)

    def __bool__(self) -> bool:
        return self.passed
