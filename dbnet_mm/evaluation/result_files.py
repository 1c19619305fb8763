"""Writing, reading and scoring the official ``level_N.txt`` files.

::

    2350001:
    <TAB>17: [12, 40, 180, 222, 0.913400] [1, 5, 60, 90, 0.020000]

An image id, then a line for each phrase id. A box is [y1, x1, y2, x2, score]; the first pixel is
1 and both ends are included.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dbnet_mm.data.tables.columns import offsets_of
from dbnet_mm.data.tables.queries import QuerySets, in_level
from dbnet_mm.evaluation.matching import Detections, Matches, match_image
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.progress import progress

_LINE = re.compile(rb"(\s*)(-?\d{1,18})\s*:")
_BLANK_BRACKETS = bytes.maketrans(b"[],", b"   ")
_NUMERALS = b"0123456789.+-eE \t\r\n"


def result_file(folder: Path, level: int) -> Path:
    return folder / f"level_{level}.txt"


def as_written(detections: Detections) -> Detections:
    """Round to the file's whole pixels and six decimals, so that a test and its files agree."""
    boxes = np.rint(detections.boxes)
    for low, high in ((0, 2), (1, 3)):
        np.maximum(boxes[:, high], boxes[:, low] + 1, out=boxes[:, high])
    scores = detections.scores.astype(np.float64).round(6).astype(np.float32)
    return Detections(detections.offsets, boxes, scores)


def format_lines(phrase_ids: np.ndarray, detections: Detections) -> list[str]:
    """One line for each query."""
    corners = (detections.boxes[:, [1, 0, 3, 2]] + [1, 1, 0, 0]).astype(np.int32, order="C")
    # All phrases share the image's regions, so each box is formatted once.
    distinct, index = np.unique(corners.view("V16")[:, 0], return_inverse=True)
    rows = distinct.view(np.int32).reshape(-1, 4).tolist()
    formats = np.array([" [{}, {}, {}, {}, %.6f]".format(*row) for row in rows], object)[index]
    bounds, scores = detections.offsets.tolist(), detections.scores.tolist()
    return [
        f"\t{id}:" + "".join(formats[start:end]) % tuple(scores[start:end]) + "\n"
        for id, start, end in zip(phrase_ids.tolist(), bounds, bounds[1:], strict=False)
    ]


class ResultReader:
    """Reads one image at a time, so a file may be far larger than memory.

    ``cases`` counts the irregularities met so far.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cases: Counter[str] = Counter()
        # In file order: image id -> (byte offset, line number, line count) of each of its blocks.
        self.blocks: dict[int, list[list[int]]] = {}
        block, offset = None, 0
        with path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                offset += len(raw)
                line = raw.removeprefix(codecs.BOM_UTF8)
                head = _LINE.match(line)
                if head and not head[1] and b"[" not in line:
                    self._numbers(line[head.end() :], number)
                    block = [offset, number + 1, 0]
                    self.blocks.setdefault(int(head[2]), []).append(block)
                elif line.strip() and not (head and block):
                    cause = "an image id and a colon" if block is None else "an id and a colon"
                    raise self._error(number, f"expected {cause}", line)
                elif block:
                    block[2] += 1
        if not self.blocks:
            raise InputError(f"{path} is empty.")

    def _error(self, number: int, cause: str, line: bytes) -> InputError:
        text = line.strip()[:60].decode(errors="replace")
        return InputError(f"{self.path}, line {number}: {cause}, found {text!r}.")

    def _numbers(self, text: bytes, number: int) -> np.ndarray:
        count = text.count(b"[")
        try:
            if text.translate(None, _NUMERALS) == b"[,,,,]" * count:
                words = text.translate(_BLANK_BRACKETS).split()
                values = np.array(words, np.float64).reshape(count, 5)
                if (np.abs(values) < np.finfo(np.float32).max).all():
                    return values
        except ValueError:
            pass
        raise self._error(number, "expected boxes [y1, x1, y2, x2, score] of finite numbers", text)

    def _lines(self, image_id: int) -> Iterator[tuple[int, np.ndarray]]:
        with self.path.open("rb") as file:
            for offset, first, count in self.blocks.get(image_id, ()):
                file.seek(offset)
                for number, line in zip(range(first, first + count), file, strict=False):
                    if head := _LINE.match(line):
                        yield int(head[2]), self._numbers(line[head.end() :], number)

    def read(self, image_id: int) -> tuple[np.ndarray, Detections]:
        """The image's phrase ids, and their boxes by falling score."""
        lines: dict[int, np.ndarray] = {}
        for phrase_id, rows in self._lines(image_id):
            if phrase_id in lines:
                self.cases["repeated lines, counted once"] += 1
                continue
            if (rows[1:, 4] > rows[:-1, 4]).any():
                self.cases["lines out of score order, ranked by score"] += 1
                rows = rows[np.argsort(-rows[:, 4], kind="stable")]
            lines[phrase_id] = rows
        rows = np.concatenate([np.zeros((0, 5)), *lines.values()])
        boxes = rows[:, [1, 0, 3, 2]] - [1, 1, 0, 0]
        offsets = offsets_of(map(len, lines.values()))
        return np.fromiter(lines, np.int64), Detections(offsets, boxes, rows[:, 4].astype("f4"))


def score_file(path: Path, level: int, sets: QuerySets, scores: Scores) -> None:
    """Add one level to ``scores``, as ``PhraseMetric`` would. What the file lacks is a miss."""
    reader = ResultReader(path)
    file_order = {image_id: order for order, image_id in enumerate(reader.blocks)}
    matches: list[Matches] = []
    for position in progress(range(len(sets.images)), f"Reading {path.name}"):
        queries = sets.of_image(position)
        expected = queries.phrase_ids[in_level(queries.levels, level)]
        given, detections = reader.read(queries.image_id)
        missing = np.setdiff1d(expected, given)
        order = file_order.pop(queries.image_id, None)
        if order is None:
            order = len(reader.blocks) + position
            reader.cases["missing images, counted as misses"] += len(expected) > 0
        reader.cases["missing queries, counted as misses"] += len(missing)
        extra = len(given) + len(missing) - len(expected)
        reader.cases["lines outside the query set, scored all the same"] += extra

        ids = np.concatenate([given, missing])
        levels = np.full(len(ids), 1 << level, np.uint8)
        offsets = np.pad(detections.offsets, (0, len(missing)), mode="edge")
        queries = queries._replace(order=order, phrase_ids=ids, levels=levels)
        matches.append(match_image(queries, detections._replace(offsets=offsets)))
    reader.cases["images outside the split, skipped"] = len(file_order)
    for case, count in reader.cases.items():
        scores.note(f"level {level}: {case}", count)
    scores.add_level(matches, level)
