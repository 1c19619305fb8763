"""Writing result files while a test runs, on any number of ranks."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import compress
from pathlib import Path

from mmengine.dist import all_gather_object, barrier, get_dist_info

from dbnet_mm.data.tables.queries import ImageQueries, in_level
from dbnet_mm.evaluation.matching import Detections
from dbnet_mm.evaluation.result_files import format_lines, result_file


class ResultWriter:
    """Each rank appends to its own parts in ``folder``, which all ranks must share."""

    def __init__(self, folder: Path, levels: Iterable[int]) -> None:
        self.folder = folder
        self._blocks: dict[int, list[tuple[int, int, int]]] = {level: [] for level in levels}

    def _part(self, level: int, rank: int) -> Path:
        return self.folder / f"level_{level}.rank{rank}"

    def add(self, queries: ImageQueries, detections: Detections) -> None:
        lines = format_lines(queries.phrase_ids, detections)
        for level, blocks in self._blocks.items():
            block = "".join(compress(lines, in_level(queries.levels, level)))
            with self._part(level, get_dist_info()[0]).open("ab") as part:
                start = part.tell()
                size = part.write(f"{queries.image_id}:\n{block}".encode()) if block else 0
            blocks.append((queries.order, start, size))

    def finish(self) -> None:
        """Join the parts in the order of the split, each image once. All ranks must call it."""
        by_rank = all_gather_object(self._blocks)
        if get_dist_info()[0] == 0:
            for level in self._blocks:
                self._join(level, [blocks[level] for blocks in by_rank])
        barrier()

    def _join(self, level: int, by_rank: list[list[tuple[int, int, int]]]) -> None:
        target = result_file(self.folder, level)
        if len(by_rank) == 1 and by_rank[0] == sorted(by_rank[0]):
            self._part(level, 0).rename(target)
            return
        places: dict[int, tuple[int, int, int]] = {}
        for rank, blocks in enumerate(by_rank):
            for order, start, size in blocks:
                places.setdefault(order, (rank, start, size))
        paths = [self._part(level, rank) for rank in range(len(by_rank))]
        with ExitStack() as stack, target.open("wb") as joined:
            parts = [stack.enter_context(path.open("ab+")) for path in paths]
            for _, (rank, start, size) in sorted(places.items()):
                parts[rank].seek(start)
                joined.write(parts[rank].read(size))
        for path in paths:
            path.unlink()
