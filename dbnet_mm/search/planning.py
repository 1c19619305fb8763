"""Comparing an index with a folder: what is new, what has moved, and what is gone."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class FileState(NamedTuple):
    """A photo's file when it was encoded."""

    stamp: str  # size and modification time
    digest: str | None  # of the content; None if it was encoded in format 1, and is due again


@dataclass
class Plan:
    """Paths are absolute. ``moved`` and ``removed`` name entries of the index."""

    new: dict[str, str] = field(default_factory=dict)  # path: stamp; changed photos too
    outdated: dict[str, str] = field(default_factory=dict)  # path: stamp; from format 1
    moved: dict[str, tuple[str, str]] = field(default_factory=dict)  # path: new path, new stamp
    removed: set[str] = field(default_factory=set)
    offline: Counter[str] = field(default_factory=Counter)  # folder: photos kept


def stamp_of(path: str | Path) -> str:
    try:
        stat = os.stat(path)
    except OSError:
        return ""  # reading it will say why
    return f"{stat.st_size}:{stat.st_mtime_ns}"


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:32]


def _size(stamp: str) -> str:
    return stamp.partition(":")[0]


def _offline_folder(photo: Path) -> Path | None:
    """An empty mount point or a dangling link above a photo that has vanished."""
    nearest = next(parent for parent in photo.parents if os.path.lexists(parent))
    is_offline = not nearest.exists() or (nearest.is_dir() and not any(nearest.iterdir()))
    return nearest if is_offline else None


def _find_moves(
    arrivals: Mapping[str, str], departed: Mapping[str, FileState]
) -> dict[str, tuple[str, str]]:
    """Pair new files with entries whose file has left. Only files of a known size are read."""
    by_name, by_digest = defaultdict(list), defaultdict(list)
    for old, state in departed.items():
        by_name[os.path.basename(old), state.stamp].append(old)
        by_digest[state.digest].append(old)
    sizes = {_size(state.stamp) for state in departed.values() if state.digest}
    moves: dict[str, tuple[str, str]] = {}
    for path, stamp in arrivals.items():
        twins = by_name[os.path.basename(path), stamp]
        if not twins and _size(stamp) in sizes and os.access(path, os.R_OK):
            twins = by_digest[digest_of(path)]
        if former := next((twin for twin in twins if twin not in moves), None):
            moves[former] = path, stamp
    return moves


def _left_behind(moved: Collection[str], others: Iterable[str]) -> set[str]:
    """The other entries of folders that no longer exist, and most of whose photos have moved.

    A few copies of an unplugged disk's photos do not show that the disk's folder is gone.
    """
    moved_from = Counter(folder for old in moved for folder in Path(old).parents)
    vanished = {folder for folder in moved_from if not os.path.lexists(folder)}
    staying = defaultdict(list)
    for path in others if vanished else ():
        for folder in vanished.intersection(Path(path).parents):
            staying[folder].append(path)
    return {
        p for folder, paths in staying.items() if moved_from[folder] > len(paths) for p in paths
    }


def plan_update(
    known: Mapping[str, FileState], present: Mapping[str, str], root: Path, prune: bool
) -> Plan:
    """``known`` is the whole index, and ``present`` has the stamp of each image below ``root``."""
    inside = {path for path in known if path.startswith(os.path.join(root, ""))}
    arrivals = {
        p: stamp for p, stamp in present.items() if p not in known or known[p].stamp != stamp
    }
    sizes = set(map(_size, arrivals.values()))

    def has_left(path: str) -> bool:
        if path in inside:
            return present.get(path) != known[path].stamp
        return _size(known[path].stamp) in sizes and not os.path.lexists(path)

    departed = {path: state for path, state in known.items() if has_left(path)}
    plan = Plan(moved=_find_moves(arrivals, departed))
    arrived = {path for path, _ in plan.moved.values()}
    plan.new = {path: stamp for path, stamp in arrivals.items() if path not in arrived}
    plan.removed = _left_behind(plan.moved, known.keys() - plan.moved.keys())
    for path in (departed.keys() & inside) - plan.moved.keys() - plan.removed:
        if not prune and not os.path.lexists(path) and (folder := _offline_folder(Path(path))):
            plan.offline[str(folder)] += 1
        else:
            plan.removed.add(path)
    for path, state in known.items():
        if state.digest is None and path not in plan.removed:
            path, stamp = plan.moved.get(path) or (path, stamp_of(path))
            if stamp:  # else it waits until its disk is back
                plan.outdated[path] = stamp
    return plan
