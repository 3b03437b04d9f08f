"""Timing for the benchmarks. Contenders run in turn, so that a busy machine slows them alike."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


def time_in_turn(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 40,
    repeats: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each contender's best time for one call, in seconds.

    In every round each contender is called `repeats` times in a row, so that all but the first
    call find the caches as that contender leaves them. Noise only adds time, hence the minimum.
    For work on the calling thread alone, `time.thread_time` leaves out other processes' turns,
    which would count against the slower contenders.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            for _ in range(repeats):
                start = clock()
                call()
                best[name] = min(best[name], clock() - start)
    return best


def processor() -> str:
    """The processor's name, for the line above a table."""
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, a row at a time as they are measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
