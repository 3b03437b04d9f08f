"""Error against input, range against depth, and error against depth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from onnx_stable._graph.formats import Format
from onnx_stable._graph.values import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from onnx_stable._compare.departure import Departure
    from onnx_stable._repair.half.conversion import TensorRange
    from onnx_stable._verify.verification import Judgement

BEFORE, AFTER = "#d1495b", "#00798c"
_LINEAR_UP_TO = 1.0
_LOWEST, _HIGHEST = 1e-10, 1e12  # masks and the like are drawn at these edges
_LEAST_ERROR, _GREATEST_ERROR = 1e-9, 10.0  # and errors at these
_DEPTH = "tensor, in the order of the graph"


def error_against_input(judgement: Judgement, figure: Figure) -> None:
    """Both axes are drawn in decades, which float64's range would overflow otherwise."""
    curve = judgement.curve
    assert curve is not None
    axes = figure.add_subplot()
    floor = np.floor(np.log10(judgement.tolerance)) - 5  # smaller errors are drawn here
    top = 2.0  # and non-finite results here
    x = _position(curve.inputs)
    for label, errors, colour, size in (
        ("before", curve.before, BEFORE, 16),
        ("after", curve.after, AFTER, 4),
    ):
        decades = np.minimum(np.log10(np.maximum(errors, 10**floor)), 1)
        y = np.where(np.isinf(errors), top, decades)
        axes.scatter(x, y, s=size, color=colour, label=label, linewidths=0, alpha=0.8)
    _level(axes, "tolerance", np.log10(judgement.tolerance))
    levels = list(range(0, int(floor), -max(2, int(-floor) // 5)))
    axes.set_yticks([top, *levels], ["NaN or inf", *(f"1e{n}" if n else "1" for n in levels)])
    axes.set_ylim(floor - 0.5, top + 0.7)
    _label_inputs(axes, float(np.abs(curve.inputs).max(initial=1)))
    # A name from a model must not be read as mathematics.
    axes.set_xlabel(ascii(curve.label[:60])[1:-1], parse_math=False)
    axes.set_ylabel(judgement.measure.replace(", ", ",\n"))
    axes.grid(color="#e8e8e8", linewidth=0.6)
    axes.set_axisbelow(True)


def range_against_depth(tensors: Sequence[TensorRange], form: Format, figure: Figure) -> None:
    axes, name = figure.add_subplot(yscale="log"), form.dtype.name
    placed = list(enumerate(tensors))
    for label, colour, points in (
        ("before scaling", BEFORE, [(x, t.peak) for x, t in placed if t.peak != t.stored_peak]),
        ("float32", "#b0b7be", [(x, t.stored_peak) for x, t in placed if not t.is_half]),
        (name, AFTER, [(x, t.stored_peak) for x, t in placed if t.is_half]),
    ):
        if points:
            x, y = zip(*points, strict=True)
            axes.scatter(x, np.clip(y, _LOWEST, _HIGHEST), 8, colour, label=label, linewidths=0)
    if form.largest < _HIGHEST:
        _level(axes, f"largest {name}", form.largest, "-")
        _level(axes, "smallest normal", form.smallest_normal)
        _level(axes, f"smallest {name}", 2.0 ** form.exponents[0], ":")
    axes.set(xlabel=_DEPTH, ylabel="peak on the samples")


def error_against_depth(
    errors: Mapping[str, float], departures: Sequence[Departure], limit: float, figure: Figure
) -> None:
    axes, places = figure.add_subplot(yscale="log"), {name: at for at, name in enumerate(errors)}
    drawn = np.clip([*errors.values()], _LEAST_ERROR, _GREATEST_ERROR)
    at = np.flatnonzero(~np.isnan(drawn))
    axes.scatter(at, drawn[at], 10, AFTER, label="run node by node", linewidths=0)
    for number, departure in enumerate(departures, 1):
        x = max((places[name] for name in departure.values if name in places), default=0)
        y = np.clip(departure.error, _LEAST_ERROR, _GREATEST_ERROR)
        axes.scatter(x, y, 60, BEFORE, marker="v", label="departure" if number == 1 else None)
        axes.annotate(str(number), (x, y), (0, 8), textcoords="offset points", ha="center")
    _level(axes, "limit", limit)
    axes.set(xlabel=_DEPTH, ylabel="error", ylim=(_LEAST_ERROR / 3, _GREATEST_ERROR * 10))


def _level(axes: Axes, label: str, level: float, style: str = "--") -> None:
    axes.axhline(level, color="#444", linestyle=style, linewidth=0.8, label=label)


def _position(inputs: Array) -> Array:
    """Linear near zero, then in the log of the exponent: most of what happens is below 1000."""
    size = np.abs(inputs)
    return np.asarray(np.sign(inputs) * np.log1p(np.log10(_LINEAR_UP_TO + size)))


def _label_inputs(axes: Axes, largest: float) -> None:
    sizes = {name: float(name) for name in ("1", "10", "100", "1e4", "1e10", "1e38", "1e300")}
    ticks = {"0": 0.0}
    for name, size in sizes.items():
        if size <= largest and not (largest > 1e39 and name in ("1", "100")):
            ticks |= {name: size, f"-{name}": -size}
    axes.set_xticks(_position(np.array(list(ticks.values()))), list(ticks), fontsize=8.5)
