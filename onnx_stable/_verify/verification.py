"""What a verification found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any

import numpy as np

from onnx_stable._compare.error import tensor_of
from onnx_stable._graph.values import Array


class Verdict(StrEnum):
    PASSED = "passed"
    PARTIAL = "partial"
    FAILED = "failed"
    NOT_JUDGED = "not judged"


class Flaw(Enum):
    """Why a site does not pass."""

    BROKE = "a value that was right is now wrong"
    CLAMPED = "the new form is finite but wrong where the original overflowed"
    LOST_NAN = "a NaN input no longer gives NaN"
    MENDS_NONE = "the new form mends none of the points where the original overflows"
    LEFT = "the new form is better, but still wrong where the true value fits its type"
    NEVER_DEFINED = "the true value is defined at none of the points"
    NEVER_SETTLED = "the true value settled at none of the points"


@dataclass(frozen=True)
class Point:
    """One element of a site's output, with the input elements that it depends on."""

    inputs: dict[str, list[float]]
    true: float
    before: float
    after: float
    kind: str  # of input, such as "masked rows"
    partial: bool = False  # the inputs are too many to list, so these are the least and greatest


@dataclass(frozen=True)
class Accuracy:
    """How one version of a site did, over the judged points."""

    non_finite: int = 0  # NaN or infinite, where the true value is not
    inaccurate: int = 0  # finite, and outside the tolerance
    worst_error: float = 0.0  # among the finite results


@dataclass(frozen=True)
class Curve:
    """Error against input, for plotting. A wrongly non-finite result has an infinite error."""

    inputs: Array
    before: Array
    after: Array
    label: str


@dataclass(frozen=True)
class DrawnNode:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Occurrence:
    """A place where the site stands, and what it gave there on the whole model's inputs."""

    output: str
    scope: str
    non_finite_before: int | None = None  # None if those inputs do not reach it
    non_finite_after: int | None = None
    largest_difference: float | None = None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str = ""
    failure: Point | None = None
    breaks_at: Point | None = None  # the mildest input at which the original is wrong
    element_type: str = ""
    tolerance: float = 0.0
    relative: bool = True  # False: errors are absolute where the true value is below 1
    judged: int = 0
    unsettled: int = 0
    undefined: int = 0
    hanging: int = 0  # wrong both before and after, and one rounding decides the answer
    inherited: int = 0  # wrong afterwards, as a value that the edit only reads is wrong already
    before: Accuracy = Accuracy()
    after: Accuracy = Accuracy()
    notes: tuple[str, ...] = ()
    curve: Curve | None = field(default=None, repr=False, compare=False)
    flaw: Flaw | None = field(default=None, repr=False)
    # On ordinary values, or in what becomes of NaN.
    differs_plainly: bool = field(default=False, repr=False)

    @property
    def measure(self) -> str:
        return "relative error" if self.relative else "relative error, absolute below 1"


@dataclass(frozen=True)
class SiteResult:
    """A changed site, or several that are identical."""

    occurrences: tuple[Occurrence, ...]
    rule: str  # as the new nodes record it; empty for an edit from elsewhere
    before: str
    after: str
    nodes_before: tuple[DrawnNode, ...]
    nodes_after: tuple[DrawnNode, ...]
    judgement: Judgement

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict


@dataclass(frozen=True)
class OutputComparison:
    name: str
    elements: int
    non_finite_before: int
    non_finite_after: int
    largest_difference: float  # where both are finite

    @classmethod
    def of(cls, name: str, before: Any, after: Any) -> OutputComparison:
        old, new = (tensor_of([each]) for each in (before, after))
        difference = math.inf
        if old.shape == new.shape:
            both = np.isfinite(old) & np.isfinite(new)
            difference = float(np.abs(old[both] - new[both]).max(initial=0))
        counts = [int(np.count_nonzero(~np.isfinite(side))) for side in (old, new)]
        return cls(name, old.size, counts[0], counts[1], difference)

    def __add__(self, other: OutputComparison) -> OutputComparison:
        """Over two samples."""
        return OutputComparison(
            self.name,
            self.elements + other.elements,
            self.non_finite_before + other.non_finite_before,
            self.non_finite_after + other.non_finite_after,
            max(self.largest_difference, other.largest_difference),
        )


@dataclass(frozen=True)
class ModelRun:
    """Both whole models on the same inputs."""

    inputs: str  # where they came from
    outputs: tuple[OutputComparison, ...] = ()
    failures: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # The outputs that fail through the edit, as against those that it only failed to cure.
    worsened: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. Its truth value is `passed`."""

    sites: tuple[SiteResult, ...]
    model: ModelRun
    provider: str

    @property
    def passed(self) -> bool:
        return not self.model.failures and all(
            site.verdict is Verdict.PASSED for site in self.sites
        )

    def __bool__(self) -> bool:
        return self.passed
