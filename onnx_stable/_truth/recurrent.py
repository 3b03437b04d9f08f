"""RNN, GRU and LSTM in float64. onnx.reference ignores their activations, clips and lengths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnx_stable._graph.values import Array
from onnx_stable._truth.balls import Call, Operator
from onnx_stable._truth.doubles import sigmoid

Activation = Callable[[Array], Any]

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "leakyrelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: np.where(x >= a, x, 0), (1,)),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1, 1)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}
_DEFAULTS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


def _activated(function: Callable[..., Any], settings: list[float], x: Array) -> Any:
    return function(x, *settings)


def _activations(op: str, attributes: dict[str, Any]) -> Iterator[Activation]:
    supplies = [iter(attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in [each.decode() for each in attributes.get("activations", ())] or _DEFAULTS[op] * 2:
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = list(map(next, supplies, defaults))
        yield functools.partial(_activated, function, settings)


def _step(
    op: str, call: Call, way: int, x: Array, state: list[Array], acts: list[Activation]
) -> list[Array]:
    (h, cell), limit = state, call.attributes.get("clip", np.inf)
    w, r = call.inputs[1][way], call.inputs[2][way]
    w_bias, r_bias = (
        (0 * w[:, 0],) * 2 if call.optional(3) is None else np.split(call.inputs[3][way], 2)
    )
    given, own = x @ w.T + w_bias, h @ r.T + r_bias

    def gate(at: int, value: Array) -> Any:
        return acts[at](np.clip(value, -limit, limit))

    if op == "RNN":
        return [gate(0, given + own), cell]
    if op == "GRU":
        size = h.shape[-1]
        update, reset = np.split(gate(0, (given + own)[:, :-size]), 2, 1)
        kept = (reset * h) @ r[-size:].T + r_bias[-size:]
        kept = reset * own[:, -size:] if call.attributes.get("linear_before_reset") else kept
        return [(1 - update) * gate(1, given[:, -size:] + kept) + update * h, cell]
    into, out, forget, fresh = np.split(given + own, 4, 1)
    peeks = (0, 0, 0) if call.optional(7) is None else np.split(call.inputs[7][way], 3)
    into = gate(0, into + peeks[0] * cell)
    forget = 1 - into if call.attributes.get("input_forget") else gate(0, forget + peeks[2] * cell)
    cell = forget * cell + into * gate(1, fresh)
    return [gate(0, out + peeks[1] * cell) * acts[2](cell), cell]


def _layer(op: str, call: Call) -> list[Array]:
    def by_time(array: Array) -> Array:
        return array.swapaxes(0, 1) if call.attributes.get("layout") else array

    x, ways = by_time(call.inputs[0]), len(call.inputs[1])
    shape = ways, x.shape[1], call.inputs[2].shape[-1]
    states = [
        np.zeros(shape) if call.optional(at) is None else by_time(call.inputs[at]) for at in (5, 6)
    ]
    states, history = [each.copy() for each in states], np.zeros((len(x), *shape))
    lengths = np.full(x.shape[1], len(x)) if call.optional(4) is None else call.inputs[4]
    supply = _activations(op, call.attributes)
    for way in range(ways):
        acts = [next(supply) for _ in _DEFAULTS[op]]
        is_reversed = way or call.attributes.get("direction") == "reverse"
        for time in range(len(x))[:: -1 if is_reversed else 1]:
            made, live = (
                _step(op, call, way, x[time], [s[way] for s in states], acts),
                time < lengths,
            )
            for state, new in zip(states, made, strict=True):
                state[way, live] = new[live]
            history[time, way, live] = made[0][live]
    history = history.transpose(2, 0, 1, 3) if call.attributes.get("layout") else history
    return [history, *map(by_time, states)]


RECURRENT: dict[str, Operator] = {op: functools.partial(_layer, op) for op in _DEFAULTS}
