"""A decoder's key-value cache: finding it, and filling it in over a few steps."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Array
from onnx_stable._graph.walks import downstream
from onnx_stable._run.generated import is_mask
from onnx_stable._run.inputs import dimensions_of, dtype_of, required
from onnx_stable._run.interpreter import Feeds, RunError

_WIDTHS: tuple[int, ...] = (64, 128, *range(8, 520, 8))  # of a head, the likeliest first


class Cache:
    """Empty for a model that has none."""

    def __init__(self, graph: Graph, run: Callable[[Feeds], object]) -> None:
        self._run, self._widths = run, _WIDTHS
        self._declared_outputs = {each.name: each for each in graph.model.graph.output}
        self._declared = {each.name: each for each in required(graph)}
        self._outputs = [value.name for value in graph.main.outputs]
        self.presents: dict[str, str] = {}  # by the name of each past
        for name, declared in self._declared.items():
            joined = downstream([graph.main.values[name]], lambda v: v.op in ("Concat", "Identity"))
            names = [re.sub("past(_key_values)?", "present", name), *(v.name for v in joined[1:])]
            present = next((n for n in names if n != name and n in self._outputs), None)
            is_open = any(isinstance(size, str) for size in (dimensions_of(declared) or ())[1:])
            if present and is_open and dtype_of(declared).kind == "f":
                self.presents[name] = present

    @property
    def optional(self) -> list[str]:
        """The inputs that follow from the tokens."""
        known = (n for n in self._declared if is_mask(n) or "position" in n or "use_cache" in n)
        return [*self.presents, *known] if self.presents else []

    @property
    def globs(self) -> list[str]:
        sides = [*self.presents], [*self.presents.values()]
        stems = [os.path.commonprefix(names) for names in sides]  # noqa: RUF071
        return [
            n
            for s, names in zip(stems, sides, strict=True)
            for n in ([s + "*"] if s and names[1:] else names)
        ]

    def filled(self, feeds: Feeds) -> Feeds:
        """For the first step, which has nothing in its cache. An open width is found by trial."""
        is_open = any(self._steady(name) for name in self.presents if name not in feeds)
        for width in self._widths if is_open and self._widths[1:] else ():
            with suppress(RunError):
                self._run(self._filled(feeds, width))
                self._widths = (width,)
                break
        return self._filled(feeds, self._widths[0])

    def _steady(self, past: str) -> list[int]:
        """The open axes, after the batch, that the present has by the same name."""
        sides = self._declared[past], self._declared_outputs[self.presents[past]]
        pairs = [*enumerate(zip(*(dimensions_of(each) or () for each in sides), strict=False))][1:]
        named = {at: a == b for at, (a, b) in pairs if a and isinstance(a, str)}
        return [] if all(named.values()) else [at for at, is_same in named.items() if is_same]

    def _filled(self, feeds: Feeds, width: int) -> Feeds:
        missing = [name for name in self.optional if name not in feeds]
        tokens = max(feeds.values(), key=lambda each: np.ndim(each) >= 2, default=np.zeros((1, 1)))
        batch, length = (*np.shape(tokens), 1, 1)[:2]
        found = dict(feeds)
        for name in missing:
            declared = self._declared[name]
            is_past, sizes = name in self.presents, dimensions_of(declared) or []
            open_sizes = [batch, *[0 if is_past else length] * len(sizes)]
            for at in self._steady(name) if is_past else ():
                open_sizes[at] = width
            shape = [
                n if isinstance(n, int) else own for n, own in zip(sizes, open_sizes, strict=False)
            ]
            values = np.arange(shape[-1]) if "position" in name else int(is_mask(name))
            found[name] = np.broadcast_to(values, shape).astype(dtype_of(declared))
        return found

    def next_step(self, feeds: Feeds, results: Sequence[Any]) -> Feeds:
        """One more token, the likeliest if the model has logits, beside the cache that came out."""
        outputs = dict(zip(self._outputs, results, strict=True))
        logits = next((x for n, x in outputs.items() if n not in self.presents.values()), None)
        return {name: self._advanced(name, x, logits) for name, x in feeds.items()} | {
            past: outputs[present] for past, present in self.presents.items()
        }

    def _advanced(self, name: str, x: Array, logits: Any) -> Array:
        sizes = dimensions_of(self._declared[name]) if name in self._declared else None
        if "use_cache" in name:
            return np.ones_like(x)
        if not sizes or len(sizes) < 2 or "encoder" in name:
            return x
        if isinstance(sizes[1], int):  # other values of the same kind stand for the next token
            return np.roll(x, 1) if x.dtype.kind == "f" and not is_mask(name) else x
        if is_mask(name):
            return np.concatenate([x, np.ones_like(x[:, -1:])], 1)
        if "position" in name:
            return np.asarray(x[:, -1:] + 1)
        is_chosen = x.dtype.kind == "i" and np.ndim(logits) == 3 and "type" not in name
        return np.asarray(
            logits[:, -1:].argmax(-1) if is_chosen else np.roll(x, 1)[:, -1:], x.dtype
        )
