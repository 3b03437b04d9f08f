"""Whole-process time and peak memory, for the benchmarks that run commands."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

REWRITE: Command = [Path(sys.executable).with_name("onnx-stable"), "rewrite"]


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def apart(function: Callable[..., None], *arguments: object) -> None:
    """Call a function in another process. A child's peak memory starts at its parent's, so the
    process that measures must stay small."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed")


def measure(command: Command) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def _resident(pid: int) -> int:
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(_resident(int(child)) for child in children)
    return 0


def with_children(command: Command) -> tuple[int, float, float, int]:
    """On Linux: the status, seconds of CPU and of the clock, and the peak bytes of all together."""
    began, process, peak = (
        time.perf_counter(),
        subprocess.Popen(command, stdout=subprocess.DEVNULL),
        0,
    )
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak = max(peak, _resident(process.pid))
        time.sleep(0.01)
    _, process.returncode, usage = ended
    return process.returncode, usage.ru_utime + usage.ru_stime, time.perf_counter() - began, peak


def in_turn(
    contenders: Mapping[str, Command], rounds: int, reset: Callable[[], None] = lambda: None
) -> dict[str, Cost]:
    """Print and return each contender's median time and highest peak."""
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, command in contenders.items():
            reset()
            costs[name].append(measure(command))
    summary = {}
    for name, runs in costs.items():
        times = [run.seconds for run in runs]
        summary[name] = cost = Cost(statistics.median(times), max(run.mebibytes for run in runs))
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"  {name:30}{cost.seconds:7.2f} s {spread:18}{cost.mebibytes:7.0f} MiB", flush=True)
    return summary


def within(label: str, value: float, low: float = 0, high: float = float("inf")) -> bool:
    met = low <= value <= high
    target = f"at least {low:g}" if low else f"at most {high:g}"
    print(f"  {label}: {value:.2f} ({target}: {'met' if met else 'MISSED'})")
    return met
