"""Memoised recursion that never runs out of stack, however deep the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_Call = tuple[Any, ...]  # the function, then its arguments

_DEPTH_LIMIT = 32


class Unsupported(Exception):
    """The stable form cannot be written for this model. The message says why."""


class _TooDeep(BaseException):
    """Unwinds the stack, collecting the calls on it so that each can be answered from the top."""

    def __init__(self, call: _Call) -> None:
        self.calls = [call]  # innermost first


class Memo:
    """The answers found so far for one model."""

    def __init__(self) -> None:
        self.answers: dict[_Call, Any] = {}
        self.depth = 0

    def answer(self, call: _Call) -> None:
        if self.depth >= _DEPTH_LIMIT:
            raise _TooDeep(call)
        if self.depth:
            self._run(call)
            return
        waiting = [call]
        while waiting:
            try:
                self._run(waiting[-1])
                waiting.pop()
            except _TooDeep as deeper:
                waiting[-1:] = reversed(deeper.calls)

    def _run(self, call: _Call) -> None:
        self.depth += 1
        try:
            self.answers[call] = call[0](*call[1:])
        except Unsupported as refusal:
            self.answers[call] = refusal
        except _TooDeep as deeper:
            deeper.calls.append(call)
            raise
        finally:
            self.depth -= 1


def memoized(function: Function) -> Function:
    """Remember results in the first argument's `memo`.

    A deep call is abandoned and tried again later, so the function must be safe to repeat.
    """

    @functools.wraps(function)
    def remembering(*arguments: Any) -> Any:
        memo: Memo = arguments[0].memo
        call = (function, *arguments)
        result = memo.answers.get(call, memo)
        if result is memo:
            memo.answer(call)
            result = memo.answers[call]
        if type(result) is Unsupported:
            raise Unsupported(*result.args)
        return result

    return cast(Function, remembering)
