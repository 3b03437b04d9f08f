"""Keeps each runtime in a long-lived child process, so that a crash or a hang is only a result."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from onnx_stable._errors import InputError
from onnx_stable._run import serving
from onnx_stable._run.interpreter import RunError

TIME_LIMIT, MEMORY_LIMIT = "ONNX_STABLE_TIME_LIMIT", "ONNX_STABLE_MEMORY_LIMIT"
_SECONDS = 120  # for one load or one run
_SHARE_OF_MEMORY = 0.75
_GIB = 1 << 30
_OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate|Unable to allocate|MemoryError")


class Crashed(RunError):
    """The runtime took its process down."""


class OverLimit(RunError):
    """A run needed more time or memory than it is allowed."""


class Limits(NamedTuple):
    seconds: float
    gibibytes: float

    @classmethod
    def in_force(cls) -> Limits:
        return cls(_setting(TIME_LIMIT, _SECONDS), _setting(MEMORY_LIMIT, _default_memory()))


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not value > 0:
        unit = "seconds" if name == TIME_LIMIT else "GiB"
        raise InputError(f"{name} is {text!r}; set it to a positive number of {unit}")
    return min(value, 1e8)  # the most that every system's timer takes


@functools.cache
def _default_memory() -> float:
    if not hasattr(os, "sysconf"):
        return 1e8
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return round(_SHARE_OF_MEMORY * installed / _GIB, 1)


class Child:
    """Has the methods of `serving.Sessions` called in another process."""

    def __init__(self, package: str, limits: Limits) -> None:
        self.package, self.limits, self.parent = package, limits, os.getpid()
        self.dropped: list[int] = []  # sessions to free with the next call
        settings = [package, str(limits.seconds), str(int(limits.gibibytes * _GIB))]
        self._process = subprocess.Popen(
            [sys.executable, "-P", serving.__file__, *settings, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        _widen(self._process.stdin, self._process.stdout)
        self._lock = threading.Lock()
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        return self.parent == os.getpid() and self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with self._lock:
            began = time.monotonic()
            dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
            try:
                pickle.dump((dropped, method, arguments), requests, protocol=5)
                requests.flush()
                result, error = pickle.load(replies)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                raise self._cause_of_death(time.monotonic() - began) from None
            except BaseException:  # its next reply would answer the wrong question
                self.stop()
                raise
        if error is None:
            return result
        raise self._out_of_memory() if _OUT_OF_MEMORY.search(error) else RunError(error)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.parent == os.getpid():
            self._process.kill()
            with contextlib.suppress(OSError), self._process:  # closes the pipes, and waits
                pass

    def _cause_of_death(self, elapsed: float) -> RunError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        status, seconds = self._process.returncode, self.limits.seconds
        if elapsed >= seconds:
            return OverLimit(f"it ran for more than {seconds:g} s; {TIME_LIMIT} raises the limit")
        if status == 1:  # Python's own exit: it had no room for the request
            return self._out_of_memory()
        names = {-each.value: each.name for each in signal.Signals}
        return Crashed(f"{self.package} crashed with {names.get(status, f'status {status}')}")

    def _out_of_memory(self) -> OverLimit:
        return OverLimit(
            f"it needs more than {self.limits.gibibytes:g} GiB; {MEMORY_LIMIT} raises the limit"
        )


def _widen(*pipes: Any) -> None:
    """Weights cross a wide pipe several times faster, where the system grants one."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        for pipe in pipes:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


_running: dict[str, Child] = {}
_starting = threading.Lock()


def free_dropped() -> None:
    """Now, and not with the next call: Windows cannot delete a file that a session has mapped."""
    for running in _running.values():
        if running.dropped and running.is_usable:
            running.call("__len__")


def child(package: str) -> Child:
    """It is started anew after a crash, a fork or a change of limits."""
    limits = Limits.in_force()
    with _starting:
        known = _running.get(package)
        if not (known and known.is_usable and known.limits == limits):
            if known:
                known.stop()
            known = _running[package] = Child(package, limits)
        return known
