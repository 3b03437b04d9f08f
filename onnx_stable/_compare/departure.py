"""A place where two runs part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from onnx_stable._compare.error import Error
from onnx_stable._graph.describe import formula
from onnx_stable._graph.provenance import SourceLine, source_line
from onnx_stable._graph.region import Region


class Cause(StrEnum):
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    DOMAIN = "domain"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    QUANTISATION = "quantisation"
    KERNEL = "kernel"
    FUSION = "fusion"
    CHANGED_GRAPH = "changed graph"
    REFUSAL = "refusal"
    CRASH = "crash"
    HANG = "hang"


class Side(StrEnum):
    ON = "on"
    AGAINST = "against"


_EXPLANATIONS = {
    Cause.OVERFLOW: "a value is too large for its type",
    Cause.UNDERFLOW: "a value is too small for its type",
    Cause.DOMAIN: "an operand is 0, or outside the operator's domain",
    Cause.CANCELLATION: "nearly equal values cancel, and their rounding is what is left",
    Cause.ROUNDING: "a sound rounding here is magnified on the way to the output",
    Cause.QUANTISATION: "the quantisation step is too coarse for these values",
    Cause.KERNEL: "the runtime's kernel is off, even on exact inputs",
    Cause.FUSION: "each node is right alone, and the optimiser gets them wrong together",
    Cause.CHANGED_GRAPH: "the two files compute different things here",
    Cause.REFUSAL: "the runtime refuses this",
    Cause.CRASH: "the runtime crashes here",
    Cause.HANG: "the runtime passes its limit of time or memory here",
}


@dataclass(frozen=True)
class Departure:
    values: tuple[str, ...]  # the names, in the model, of all that the region computes
    nodes: tuple[str, ...]
    formula: str
    source: SourceLine | None
    cause: Cause
    explanation: str
    wrong: Side | None  # None if the referee cannot decide
    error: float  # made here, on right inputs
    inherited: float  # that the inputs have in a real run
    effect: float  # of the error made here, on the outputs
    worst: Error | None
    region: Region = field(repr=False, compare=False)
    inputs: Mapping[str, Any] = field(repr=False, compare=False)  # of the model, which show it
    sample: str | None = None  # their name, if they were given
    advice: str = ""

    @classmethod
    def at(
        cls,
        region: Region,
        cause: Cause,
        inputs: Mapping[str, Any],
        worst: Error | None,
        *,
        wrong: Side | None = Side.ON,
        detail: str = "",
        inherited: float = 0.0,
        effect: float = float("inf"),
    ) -> Departure:
        return cls(
            tuple(value.name for value in region.values),
            tuple(node.label for node in region),
            formula(region.values[-1], region),
            source_line(node.message for node in region),
            cause,
            _EXPLANATIONS[cause] + (f": {detail}" if detail else ""),
            wrong,
            worst.size if worst else float("inf"),
            inherited,
            effect,
            worst,
            region,
            inputs,
        )

    def is_one_with(self, other: Departure) -> bool:
        """As the two operands of one cancellation are."""
        causes = {self.cause, other.cause}
        is_alike = len(causes) == 1 or causes == {Cause.CANCELLATION, Cause.ROUNDING}
        return is_alike and any(node in self.region for node in other.region)

    def joined(self, other: Departure) -> Departure:
        region = (self.region | other.region).closed()
        both = Departure.at(region, self.cause, self.inputs, None)
        place: Any = {key: getattr(both, key) for key in ("values", "nodes", "formula", "region")}
        return replace(
            max(self, other, key=lambda d: (d.cause is Cause.CANCELLATION, d.effect)), **place
        )

    @property
    def account(self) -> str:
        return (
            f"{self.explanation}; at {self.worst.name}, {self.worst}"
            if self.worst
            else self.explanation
        )
