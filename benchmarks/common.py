"""What the benchmarks share: real phrases, timing and tables."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_REST = 0.2  # seconds, in which the last library's threads stop spinning


def real_phrases(folder: Path) -> list[str]:
    """Every phrase in a folder of Visual Genome style JSON files, with repeats."""
    phrases: list[str] = []
    for file in sorted(folder.glob("*.json")):
        entries = json.loads(file.read_text(encoding="utf-8"))
        for entry in entries if isinstance(entries, list) else ():
            phrases += entry.get("phrases") or [r["phrase"] for r in entry.get("regions", ())]
    return phrases


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def side_by_side(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each work's median time. They take turns, so a noisy machine treats them alike."""

    def after_a_rest(work: Callable[[], object]) -> float:
        time.sleep(_REST)
        return seconds(work)

    times = [list(map(after_a_rest, works)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def memory_mb(field: str, pid: int | str = "self") -> float:
    """A line of Linux's accounts for a process, such as VmHWM (peak) or Private_Dirty."""
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
    return int(text.partition(f"\n{field}:")[2].split()[0]) / 1024


def machine() -> str:
    name = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        name = cpuinfo.read_text().partition("model name\t: ")[2].partition("\n")[0]
    return f"{name}, {os.cpu_count()} cores"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Markdown, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
