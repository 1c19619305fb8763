"""Cleaning a reader's records into a table, with a report of all that was changed or left out."""

import numpy as np

from dbnet_mm.data.readers.annotations import SPLITS, AnnotatedBoxes, Annotations
from dbnet_mm.data.readers.source import Source
from dbnet_mm.data.tables.columns import Ragged, Strings, offsets_of
from dbnet_mm.data.tables.image_check import ImageFacts, check_images
from dbnet_mm.data.tables.report import Report
from dbnet_mm.data.tables.splits import listed_split, read_split_file, seeded_split
from dbnet_mm.data.tables.table import PhraseTable, TableInfo
from dbnet_mm.text.normalize import normalize_phrase, tidy_phrase
from dbnet_mm.text.spelling import correct_phrase, find_corrections, open_dictionary
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.limits import MAX_COORDINATE, MAX_PHRASE_LENGTH, MAX_REGIONS_PER_IMAGE
from dbnet_mm.utils.progress import progress


def _names(annotations: Annotations, regions: AnnotatedBoxes) -> list[str]:
    return [
        f"{annotations.record} {record}, image {annotations.images[image].path.name}: "
        f"{annotations.texts[text][:80]!r} at [{', '.join(f'{v:g}' for v in box)}]"
        for record, image, text, box in zip(
            regions.record, regions.image, regions.text, regions.boxes, strict=True
        )
    ]


def _enforce_limits(annotations: Annotations, regions: AnnotatedBoxes) -> None:
    lengths = np.fromiter(map(len, annotations.texts), np.int64)
    crowded = np.bincount(regions.image) > MAX_REGIONS_PER_IMAGE
    faults = {
        f"a coordinate is not a number within ±{MAX_COORDINATE:,}": ~(
            np.abs(regions.boxes) <= MAX_COORDINATE
        ).all(1),
        f"the phrase is longer than the limit of {MAX_PHRASE_LENGTH:,} characters": (
            lengths[regions.text] > MAX_PHRASE_LENGTH
        ),
        f"its image has more than the limit of {MAX_REGIONS_PER_IMAGE:,} regions": (
            crowded[regions.image]
        ),
    }
    for cause, faulty in faults.items():
        if faulty.any():
            name = _names(annotations, regions[np.flatnonzero(faulty)[:1]])[0]
            raise InputError(f"{annotations.source}, {name}: {cause}.")
    if len(regions.boxes) and 0 < regions.boxes[:, :2].max() <= 1 and regions.boxes.max() <= 1.001:
        raise InputError(
            f"{annotations.source}: all boxes lie between 0 and 1. Give them in pixels, "
            "not as fractions of the image."
        )


def _clean_texts(
    texts: list[str], counts: np.ndarray, dictionary: object, report: Report
) -> list[str]:
    tidied = [tidy_phrase(text) for text in progress(texts, "Normalizing phrases")]
    corrections = find_corrections(tidied, counts.tolist(), dictionary) if dictionary else {}
    report.add("Words corrected", [f"{a} -> {b}" for a, b in sorted(corrections.items())])
    for i, text in enumerate(tidied):
        tidied[i] = correct_phrase(text.lower(), corrections)
    return tidied


def _merge_texts(cleaned: list[str], texts: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct phrases in use, most frequent first, and each region's index among them."""
    first: dict[str, int] = {}
    merged = np.fromiter((first.setdefault(t, i) for i, t in enumerate(cleaned)), np.int64)[texts]
    counts = np.bincount(merged, minlength=len(cleaned))
    order = np.argsort(-counts, kind="stable")
    phrases = [cleaned[i] for i in order[: np.count_nonzero(counts)].tolist()]
    return phrases, np.argsort(order)[merged]


def _usable_regions(
    annotations: Annotations, regions: AnnotatedBoxes, cleaned: list[str], report: Report
) -> AnnotatedBoxes:
    x1, y1, x2, y2 = regions.boxes.T
    no_area = (x2 <= x1) | (y2 <= y1)
    no_text = np.fromiter((not any(map(str.isalnum, t)) for t in cleaned), bool)[regions.text]
    # The official evaluator counts such regions, so the authors' files keep them for testing.
    fate = "not trained on" if annotations.protocol else "left out"
    report.add(f"Empty boxes ({fate})", _names(annotations, regions[no_area]))
    if annotations.protocol:
        report.add("Empty phrases (kept)", _names(annotations, regions[no_text]))
        return regions
    report.add("Empty phrases (left out)", _names(annotations, regions[no_text]))
    return regions[~(no_area | no_text)]


def _report_boxes(
    annotations: Annotations, regions: AnnotatedBoxes, sizes: np.ndarray, report: Report
) -> None:
    low, high, size = regions.boxes[:, :2], regions.boxes[:, 2:], sizes[regions.image]
    outside = ((low >= size) | (high <= 0)).any(1)
    partly = ((low < 0) | (high > size)).any(1) & ~outside
    report.add("Boxes outside their image (not trained on)", _names(annotations, regions[outside]))
    if partly.any():
        report.facts.append(f"Boxes partly outside (clipped for training): {partly.sum():,}")


def _split(source: Source, annotations: Annotations, seed: int, report: Report) -> np.ndarray:
    if source.split_file:
        listed, origin = read_split_file(source.split_file), source.split_file
    else:
        listed, origin = annotations.protocol.splits if annotations.protocol else {}, None
    if listed or origin:
        splits = listed_split(annotations.images, listed, origin or annotations.source, report)
        how = f"Split from {origin.name if origin else 'the per-split files'}"
    else:
        splits = seeded_split(annotations.images, seed)
        how = f"No split file, so the images were split at random with seed {seed}"
    counts = zip(np.bincount(splits, minlength=4), (*SPLITS, "unused"), strict=True)
    report.facts.append(f"{how}: " + ", ".join(f"{n:,} {name}" for n, name in counts if n))
    return splits


def _given_queries(annotations: Annotations, level: int, phrase_ids: np.ndarray) -> Ragged:
    given = annotations.protocol.queries.get(level) if annotations.protocol else None
    rows = [given.get(image.id, []) for image in annotations.images] if given is not None else []
    ids = np.fromiter((id for row in rows for id in row), np.int64)
    return Ragged(np.searchsorted(phrase_ids, ids), offsets_of(map(len, rows)))


def build_table(
    source: Source, spelling: bool, seed: int, with_images: bool
) -> tuple[PhraseTable, Report]:
    """Read and clean a source. Without ``with_images`` no image file is opened."""
    finder = source.finder()
    spelling = spelling and not source.reader.phrases_are_final
    dictionary = open_dictionary() if spelling else None
    annotations = source.reader.read(source.annotation_file, finder)
    images, protocol, report = annotations.images, annotations.protocol, Report()
    if not images:
        raise InputError(f"{annotations.source} lists no images.")
    regions = annotations.regions()
    _enforce_limits(annotations, regions)
    splits = _split(source, annotations, seed, report)
    facts = check_images(annotations, report) if with_images else ImageFacts.assumed(len(images))

    counts = np.bincount(regions.text, minlength=len(annotations.texts))
    if protocol:
        cleaned = list(map(normalize_phrase, annotations.texts))
    else:
        cleaned = _clean_texts(annotations.texts, counts, dictionary, report)
    regions = _usable_regions(annotations, regions, cleaned, report)
    _report_boxes(annotations, regions, facts.sizes, report)
    if protocol:
        phrases, region_phrases, ids = cleaned, regions.text, np.array(protocol.phrase_ids, int)
    else:
        phrases, region_phrases = _merge_texts(cleaned, regions.text)
        ids = np.arange(1, len(phrases) + 1)

    rows = np.arange(len(region_phrases))
    if annotations.drop_repeats:
        keys = np.column_stack([regions.image, region_phrases, regions.crowd, regions.boxes])
        rows = np.sort(np.unique(keys, axis=0, return_index=True)[1])
        if repeats := len(keys) - len(rows):
            report.facts.append(f"Repeats of a phrase and box (counted once): {repeats:,}")
    by_image = Ragged.grouped(regions.image[rows], rows, len(images))
    bare = np.flatnonzero(np.diff(by_image.offsets) == 0)
    report.add("Images with no regions (kept as negatives)", [images[i].path.name for i in bare])
    report.facts.insert(
        0,
        f"{annotations.source} ({annotations.format}): {len(images):,} images, "
        f"{len(rows):,} regions, {len(phrases):,} distinct phrases",
    )
    frequency = protocol and protocol.frequency
    table = PhraseTable(
        image_ids=np.array([image.id for image in images], np.int64),
        image_paths=Strings.of(str(image.path) for image in images),
        image_splits=splits,
        image_readable=facts.readable,
        image_upright=facts.upright,
        image_digests=facts.digests,
        region_offsets=by_image.offsets,
        boxes=regions.boxes[by_image.values].astype(np.float32),
        region_phrases=region_phrases[by_image.values].astype(np.int32),
        region_crowd=regions.crowd[by_image.values],
        phrases=Strings.of(phrases),
        phrase_ids=ids,
        phrase_frequency=np.array(frequency)[ids - 1] if frequency else np.zeros(0, int),
        level1_queries=_given_queries(annotations, 1, ids),
        level2_queries=_given_queries(annotations, 2, ids),
        info=TableInfo(
            source=str(annotations.source),
            files=list(map(str, source.files)),
            digest=annotations.digest(),
            fixed_phrase_ids=protocol is not None,
            has_split=bool(source.split_file or (protocol and protocol.splits)),
            has_classes=annotations.has_classes,
            image_folders=list(map(str, finder.folders)) if with_images else [],
            summary=report.summary(),
        ),
    )
    return table, report
