"""Memoised recursion that never runs out of stack, however deep the graph."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_Call = tuple[Callable[..., Any], tuple[Any, ...]]

_DEPTH_LIMIT = 32
_MISSING = object()


class Unsupported(Exception):
    """The stable form cannot be written for this model. The message says why."""


class _TooDeep(BaseException):
    """Unwinds the stack, collecting the calls on it so that each can be answered from the top."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []  # innermost first


class Memo(defaultdict[object, dict[Any, Any]]):
    """The answers found so far for one model, by function."""

    def __init__(self) -> None:
        super().__init__(dict)
        self.depth = 0

    def forget(self, keeping: Callable[..., Any]) -> None:
        """All answers but those of one memoised function."""
        kept = self[function := inspect.unwrap(keeping)]
        self.clear()
        self[function] = kept

    def assume(self, function: Callable[..., Any], argument: Any, answer: Any) -> None:
        self[inspect.unwrap(function)][argument] = answer

    def resume(self, calls: list[_Call]) -> None:
        """Make abandoned calls again, the last one first."""
        while calls:
            function, arguments = calls.pop()
            self.depth = 1
            try:
                function(*arguments)
            except Unsupported:
                pass
            except _TooDeep as deeper:
                calls += reversed(deeper.calls)
            finally:
                self.depth = 0


def memoized(function: Function) -> Function:
    """Remember results in the first argument's `memo`.

    A deep call is abandoned and tried again later, so the function must be safe to repeat.
    """

    @functools.wraps(function)
    def remembering(first: Any, *others: Any) -> Any:
        answers = first.memo[function]
        key = (first, *others) if others else first
        result = answers.get(key, _MISSING)
        if result is _MISSING:
            memo = first.memo
            depth = memo.depth
            memo.depth = depth + 1
            try:
                if depth >= _DEPTH_LIMIT:
                    raise _TooDeep
                result = answers[key] = function(first, *others)
            except Unsupported as refusal:
                result = answers[key] = refusal
            except _TooDeep as deeper:
                deeper.calls.append((remembering, (first, *others)))
                if depth:
                    raise
                memo.resume(deeper.calls[::-1])
                result = answers[key]
            finally:
                memo.depth = depth
        if type(result) is Unsupported:
            raise Unsupported(*result.args)
        return result

    return cast(Function, remembering)
