"""What `half` reports."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx

from onnx_stable import _files
from onnx_stable._errors import InputError
from onnx_stable._files.embedded import Embedded
from onnx_stable._files.product import Product
from onnx_stable._graph.formats import BRAIN_FLOAT, HALF_FLOAT, Format

FORMS = {"float16": HALF_FLOAT, "bfloat16": BRAIN_FLOAT}


@dataclass(frozen=True)
class Change:
    kind: str  # "rewrite", "scale", "shift" or "float32", which is the order of preference
    action: str
    names: tuple[str, ...]  # constants for a scale, and nodes otherwise
    reason: str


@dataclass(frozen=True)
class TensorRange:
    """A computed tensor, as the samples showed it."""

    name: str
    peak: float  # in the float32 model
    stored_peak: float  # after scaling
    is_half: bool
    headroom: float  # how many times larger it could be in half precision


@dataclass(frozen=True)
class Loss:
    node: str
    op: str
    error: float  # that it makes, on exact operands


@dataclass(repr=False)
class Conversion(Product):
    """What `half` made of a model.

    Attributes:
        error: Against float32, of the worst element on any sample, relative to its spread.
        failure: Why the model must not be used, or None.
        changes: All that was done besides rounding, each with its reason.
        weight_share, flop_share: How much of each is half precision.
        casts: How many Cast nodes the model has.
        tensors: Each computed tensor's range, in the order of the graph.
        losses: If it did not pass, the nodes that lose the most.
    """

    error: float
    max_error: float
    failure: str | None
    samples: int
    changes: list[Change]
    weight_share: float
    flop_share: float
    casts: int
    to: str
    bytes_before: int
    bytes_after: int
    tensors: list[TensorRange] = field(repr=False)
    losses: list[Loss]
    warnings: list[str]
    _source: _files.Source = field(repr=False)
    _samples: list[str] = field(repr=False)

    def __repr__(self) -> str:
        return f"<Conversion: {'passed' if self.passed else 'failed'}, error {self.error:.1e}>"

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The converted model. One that did not pass raises InputError instead."""
        if self.failure:
            raise InputError(f"{self.failure}, so there is no model")
        source = self._source
        if source.embedded:
            self._source = replace(source, model=source.load(), embedded=Embedded())
        return self._source.model

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def form(self) -> Format:
        return FORMS[self.to]

    def least_headroom(self, count: int) -> list[TensorRange]:
        halves = (tensor for tensor in self.tensors if tensor.is_half)
        return sorted(halves, key=lambda tensor: tensor.headroom)[:count]

    @property
    def _refusal(self) -> str | None:
        return self.failure
