"""Scoring result files, with the matching and AP that ``PhraseMetric`` uses."""

from pathlib import Path

import numpy as np

from dbnet_mm.data.tables.queries import QuerySets, in_level
from dbnet_mm.evaluation.matching import Matches, match_image
from dbnet_mm.evaluation.result_files import ResultReader
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.utils.progress import progress


def score_file(path: Path, level: int, sets: QuerySets, scores: Scores) -> None:
    """Add one level to ``scores``. Whatever the file lacks counts as a miss."""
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
