"""Cleaning a reader's records into a table, with a report of all that was changed or left out."""

from dataclasses import replace

import numpy as np

from dbnet_mm.data.readers.annotations import AnnotatedBoxes, Annotations
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.data.readers.source import Source
from dbnet_mm.data.tables import checks
from dbnet_mm.data.tables.checks import ImageFacts, region_names
from dbnet_mm.data.tables.columns import Ragged, Strings, offsets_of
from dbnet_mm.data.tables.report import Report
from dbnet_mm.data.tables.splits import assign_splits
from dbnet_mm.data.tables.table import PhraseTable, TableInfo
from dbnet_mm.text.normalize import normalize_phrase, tidy_phrase
from dbnet_mm.text.spelling import correct_phrase, find_corrections, open_dictionary
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.progress import progress

_NOMINAL_SIDE = 1000  # of an unreadable image with relative boxes, which can only be missed


def _in_pixels(regions: AnnotatedBoxes, sizes: np.ndarray) -> AnnotatedBoxes:
    """From fractions. Rounding undoes the few decimals that they were written with."""
    scale = np.tile(np.where(np.isfinite(sizes), sizes, _NOMINAL_SIDE), 2)
    return replace(regions, boxes=(regions.boxes * scale[regions.image]).round(2) + 0.0)


def _clean_texts(
    annotations: Annotations, regions: AnnotatedBoxes, dictionary: object, report: Report
) -> list[str]:
    """Each of ``annotations.texts``, normalized and, with a dictionary, corrected."""
    if annotations.protocol:
        return list(map(normalize_phrase, annotations.texts))
    tidied = [tidy_phrase(text) for text in progress(annotations.texts, "Normalizing phrases")]
    counts = np.bincount(regions.text, minlength=len(tidied)).tolist()
    corrections = {}
    if dictionary and not annotations.has_classes:  # names were chosen, not typed in haste
        corrections = find_corrections(tidied, counts, dictionary)
    report.add("Words corrected", [f"{a} -> {b}" for a, b in sorted(corrections.items())])
    for i, text in enumerate(tidied):  # in place, since there may be millions
        tidied[i] = correct_phrase(text.lower(), corrections)
    return tidied


def _usable_regions(
    annotations: Annotations, regions: AnnotatedBoxes, cleaned: list[str], report: Report
) -> AnnotatedBoxes:
    x1, y1, x2, y2 = regions.boxes.T
    no_area = (x2 <= x1) | (y2 <= y1)
    no_text = np.fromiter((not any(map(str.isalnum, t)) for t in cleaned), bool)[regions.text]
    if annotations.protocol:  # the official evaluator counts such regions, so they stay
        report.add("Empty boxes (not trained on)", region_names(annotations, regions[no_area]))
        report.add("Empty phrases (kept)", region_names(annotations, regions[no_text]))
        return regions
    fractions = checks.look_like_fractions(regions.boxes) & ~no_area
    for kind, rows in (
        ("Empty boxes", no_area),
        ("Empty phrases", no_text),
        ("Boxes that look like fractions of the image", fractions),
    ):
        report.add(f"{kind} (left out)", region_names(annotations, regions[rows]))
    return regions[~(no_area | no_text | fractions)]


def _report_boxes(
    annotations: Annotations, regions: AnnotatedBoxes, sizes: np.ndarray, report: Report
) -> None:
    low, high, size = regions.boxes[:, :2], regions.boxes[:, 2:], sizes[regions.image]
    outside = ((low >= size) | (high <= 0)).any(1)
    partly = ((low < 0) | (high > size)).any(1) & ~outside
    names = region_names(annotations, regions[outside])
    report.add("Boxes outside their image (not trained on)", names)
    report.count("Boxes partly outside (clipped for training)", partly.sum())
    report.count("Crowds and other regions to ignore (neither true nor false)", regions.crowd.sum())


def _number_phrases(
    annotations: Annotations, cleaned: list[str], used: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The table's phrases, their ids, and for each of ``cleaned`` its index among them.

    ``used`` has an index into ``cleaned`` for each use of a text. Texts that are the same after
    cleaning become one phrase, and the most frequent comes first.
    """
    if annotations.protocol:
        return cleaned, np.array(annotations.protocol.phrase_ids, int), np.arange(len(cleaned))
    first: dict[str, int] = {}
    merged = np.fromiter((first.setdefault(text, i) for i, text in enumerate(cleaned)), np.int64)
    counts = np.bincount(merged[used], minlength=len(cleaned))
    order = np.argsort(-counts, kind="stable")
    phrases = [cleaned[i] for i in order[: np.count_nonzero(counts)].tolist()]
    return phrases, np.arange(1, len(phrases) + 1), np.argsort(order)[merged]


def _without_repeats(regions: AnnotatedBoxes, report: Report) -> AnnotatedBoxes:
    keys = np.column_stack([regions.image, regions.text, regions.crowd, regions.boxes])
    rows = np.sort(np.unique(keys, axis=0, return_index=True)[1])
    report.count("Repeats of a phrase and box (counted once)", len(keys) - len(rows))
    return regions[rows]


def _given_queries(annotations: Annotations, level: int, phrase_ids: np.ndarray) -> Ragged:
    given = annotations.protocol.queries.get(level) if annotations.protocol else None
    rows = [given.get(image.id, []) for image in annotations.images] if given is not None else []
    ids = np.fromiter((id for row in rows for id in row), np.int64)
    return Ragged(np.searchsorted(phrase_ids, ids), offsets_of(map(len, rows)))


def _report_totals(
    annotations: Annotations, by_image: Ragged, phrases: list[str], report: Report
) -> None:
    bare = np.flatnonzero(np.diff(by_image.offsets) == 0)
    names = [annotations.images[i].path.name for i in bare]
    report.add("Images with no regions (kept as negatives)", names)
    kind = ("class", "classes") if annotations.has_classes else ("phrase", "distinct phrases")
    counts = {
        ("image", "images"): len(by_image),
        ("region", "regions"): len(by_image.values),
        kind: len(phrases),
    }
    totals = ", ".join(f"{n:,} {one if n == 1 else many}" for (one, many), n in counts.items())
    report.facts.insert(0, f"{annotations.source} ({annotations.format}): {totals}")


def build_table(
    source: Source, spelling: bool, seed: int, with_images: bool
) -> tuple[PhraseTable, Report]:
    """Read and clean a source. Without ``with_images``, only relative boxes need the images."""
    dictionary = open_dictionary() if spelling and not source.phrases_are_final else None
    finder = ImageFinder(source.images)
    annotations = source.read(finder)
    images, regions = annotations.images, annotations.regions()
    if not images:
        raise InputError(f"{annotations.source} lists no images.")
    checks.enforce_limits(annotations, regions)
    report = Report(cases=annotations.cases)
    splits, has_split = assign_splits(annotations, source.split_file, seed, report)

    facts = ImageFacts.assumed(len(images))
    if with_images := with_images or annotations.relative:
        facts = checks.check_images(annotations, splits if has_split else None, report)
        checks.report_copies(annotations, facts.digests, splits, report)
    if annotations.relative:
        regions = _in_pixels(regions, facts.sizes)
    checks.check_boxes(annotations, regions, facts.sizes)

    cleaned = _clean_texts(annotations, regions, dictionary, report)
    regions = _usable_regions(annotations, regions, cleaned, report)
    _report_boxes(annotations, regions, facts.sizes, report)
    absent_images, absent_texts = np.array(annotations.absent or [], np.int64).reshape(-1, 2).T
    used = np.concatenate([regions.text, absent_texts])
    phrases, phrase_ids, phrase_of_text = _number_phrases(annotations, cleaned, used)
    regions = replace(regions, text=phrase_of_text[regions.text])
    if annotations.drop_repeats:
        regions = _without_repeats(regions, report)
    by_image = Ragged.grouped(regions.image, np.arange(len(regions.image)), len(images))
    _report_totals(annotations, by_image, phrases, report)

    frequency = annotations.protocol and annotations.protocol.frequency
    table = PhraseTable(
        image_ids=np.array([image.id for image in images], np.int64),
        image_paths=Strings.of(str(image.path) for image in images),
        image_splits=splits,
        image_readable=facts.readable,
        image_upright=facts.upright,
        image_digests=facts.digests,
        region_offsets=by_image.offsets,
        boxes=regions.boxes[by_image.values].astype(np.float32),
        region_phrases=regions.text[by_image.values].astype(np.int32),
        region_crowd=regions.crowd[by_image.values],
        phrases=Strings.of(phrases),
        phrase_ids=phrase_ids,
        phrase_frequency=np.array(frequency)[phrase_ids - 1] if frequency else np.zeros(0, int),
        absent_phrases=Ragged.grouped(absent_images, phrase_of_text[absent_texts], len(images)),
        level1_queries=_given_queries(annotations, 1, phrase_ids),
        level2_queries=_given_queries(annotations, 2, phrase_ids),
        info=TableInfo(
            source=str(annotations.source),
            files=list(map(str, source.files())),
            digest=annotations.digest(),
            fixed_phrase_ids=annotations.protocol is not None,
            has_split=has_split,
            has_classes=annotations.has_classes,
            federated=annotations.absent is not None,
            image_folders=list(map(str, finder.folders)) if with_images else [],
            summary=report.summary(),
        ),
    )
    return table, report
