"""What `diff` reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx_stable._compare.departure import Departure
from onnx_stable._compare.error import Error


@dataclass(frozen=True)
class Difference:
    """The result of `diff`. Its truth value is `passed`.

    Attributes:
        passed: The two runs agree, and all of them could be judged.
        error: Of the worst element of any output, on any sample; `worst` is that element.
        departures: Where the runs part on that sample, by how much of the error each causes.
        samples: How many were given; 0 if the inputs were generated.
        case: The folder that holds a reproducer, if one was written.
    """

    model: str
    other: str | None
    on: str
    against: str
    passed: bool
    error: float
    max_error: float
    worst: Error | None
    samples: int
    departures: tuple[Departure, ...]
    notes: tuple[str, ...]
    case: str | None = None
    by_depth: Mapping[str, float] = field(default_factory=dict, repr=False)

    def __bool__(self) -> bool:
        return self.passed
