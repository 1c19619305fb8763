"""Scoring result files that were written earlier, by us or by another program."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.queries import LEVELS, query_sets
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.evaluation.protocol_files import PROTOCOL_FOLDER, Origin, read_origin
from dbnet_mm.evaluation.result_files import result_file, score_file
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, write_json
from dbnet_mm.utils.outputs import FIGURES, check_output


def _require_match(folder: Path, origin: Origin, stored: PhraseTable, source: PhraseTable) -> None:
    if source.info.digest not in (origin.digest, stored.info.digest):
        raise InputError(
            f"The results in {folder} were made on {origin.source}, whose annotations differ from "
            f"those in {source.info.source}. Name the same data, or test again."
        )
    if source.info.digest == origin.digest and source.info.has_split:
        expected = source.image_ids[source.split_images(origin.split)]
        if len(np.setxor1d(np.setdiff1d(expected, origin.left_out), stored.image_ids)):
            raise InputError(
                f"The results in {folder} were made on another {origin.split} split than that of "
                f"{source.info.source}. Name the same split file, or test again."
            )


def evaluate(
    results: PathLike,
    source: PathLike | None = None,
    split: str | None = None,
    split_file: PathLike | None = None,
    json: PathLike | None = None,
) -> Scores:
    """Score every ``level_N.txt`` in ``results``. No image is opened."""
    folder = Path(results)
    files = {n: result_file(folder, n) for n in LEVELS if result_file(folder, n).is_file()}
    if not files:
        raise InputError(f"{folder} has no level_0.txt, level_1.txt or level_2.txt.")
    table = open_table(source, split_file=split_file, with_images=False) if source else None
    inputs: list[PathLike] = [*files.values(), *(table.info.files if table else [])]
    if origin := read_origin(folder):
        if split not in (None, origin.split):
            raise InputError(f"The results in {folder} are of the {origin.split} split.")
        stored = open_table(folder / PROTOCOL_FOLDER, with_images=False)
        if table:
            _require_match(folder, origin, stored, table)
        table, split = stored, "all"
    elif table is None or not table.info.fixed_phrase_ids:
        raise InputError(
            f"{folder} has no phrase table, so its phrase ids mean nothing yet. Write it with "
            "`dbnet-mm test --results`, or give the authors' protocol files as --data."
        )
    split = split or (table.default_test_split() if table.info.has_split else "all")
    images = table.split_images(split)
    if not len(images):
        raise InputError(f"{table.info.source}: the {split} split has no images.")
    if json:
        check_output(json, FIGURES, inputs)
    sets = query_sets(table, images, max(files))
    if origin:
        sets = replace(sets, official=origin.official_queries)
    elif not sets.official:
        raise InputError(
            f"{table.info.source} has no level{max(files)}_im2p.json for the {split} split, so "
            f"the queries of {files[max(files)]} are unknown."
        )
    scores = Scores(official_queries=sets.official)
    for level, path in files.items():
        score_file(path, level, sets, scores)
    if json:
        write_json(json, scores.as_json())
    return scores
