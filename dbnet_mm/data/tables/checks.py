"""Checking a source against its photos, and against the mistakes that converters make.

A few bad records are normal, and are reported. A fault that runs through a source stops the run,
because training or testing on it would give a wrong result that looks right.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbnet_mm.data.readers.annotations import SPLITS, AnnotatedBoxes, Annotations, BoxForm
from dbnet_mm.data.tables.report import Report
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError, probe_image
from dbnet_mm.utils.limits import MAX_COORDINATE, MAX_PHRASE_LENGTH, MAX_REGIONS_PER_IMAGE
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress

Size = tuple[int, int]

_FEW = 2  # so many bad records never stop a run by themselves, unless there are no others
_EXAMPLES = 10
_WRONG_SIZE_SHARE = 0.05  # of Visual Genome's photos, beyond which they were resized
_EDGE_MARGIN = 0.05  # a box that passes the edge by less than this share of the side still fits
_MISFIT_SHARE = 0.2  # of the boxes, from which another reading of their numbers is tried
_FIT_SHARE = 0.98  # of the boxes, that must fit in that other reading
_CENTRE_MISFITS = 10  # boxes often fit by chance when read about their centre, so more are needed
_FORM_NAMES: dict[BoxForm, str] = {
    "corners": "corners (x1, y1, x2, y2)",
    "size": "x, y, width, height",
    "centre": "centre x, centre y, width, height",
}


class ImageFacts(NamedTuple):
    """What the files of a source's N images show."""

    readable: np.ndarray  # (N,) bool
    upright: np.ndarray  # (N,) bool: the boxes were drawn after EXIF rotation
    sizes: np.ndarray  # (N, 2) width and height; infinite where unknown
    digests: np.ndarray  # (N,) uint64; 0 where unknown

    @classmethod
    def assumed(cls, count: int) -> "ImageFacts":
        sizes, digests = np.full((count, 2), np.inf), np.zeros(count, np.uint64)
        return cls(np.ones(count, bool), np.ones(count, bool), sizes, digests)


def region_names(annotations: Annotations, regions: AnnotatedBoxes) -> list[str]:
    """Each region as a message names it."""
    return [
        f"{annotations.record} {record}, image {annotations.images[image].path.name}: "
        f"{annotations.texts[text][:80]!r} at [{', '.join(f'{v:g}' for v in box)}]"
        for record, image, text, box in zip(
            regions.record, regions.image, regions.text, regions.boxes, strict=True
        )
    ]


def _first_name(annotations: Annotations, regions: AnnotatedBoxes, among: np.ndarray) -> str:
    return region_names(annotations, regions[np.flatnonzero(among)[:1]])[0]


def enforce_limits(annotations: Annotations, regions: AnnotatedBoxes) -> None:
    in_range = (np.abs(regions.boxes) <= MAX_COORDINATE).all(1)
    too_long = np.fromiter(map(len, annotations.texts), np.int64) > MAX_PHRASE_LENGTH
    too_many = np.bincount(regions.image) > MAX_REGIONS_PER_IMAGE
    for faulty, cause in (
        (~in_range, f"a coordinate is not a number within ±{MAX_COORDINATE:,}"),
        (
            too_long[regions.text],
            f"the phrase is longer than the limit of {MAX_PHRASE_LENGTH:,} characters",
        ),
        (
            too_many[regions.image],
            f"its image has more than the limit of {MAX_REGIONS_PER_IMAGE:,} regions",
        ),
    ):
        if faulty.any():
            name = _first_name(annotations, regions, faulty)
            raise InputError(f"{annotations.source}, {name}: {cause}.")


def _probe(path: Path) -> tuple[Size, Size, int]:
    """The size as stored, the size upright, and a digest that every copy of the file shares."""
    stored, upright = probe_image(path)
    return stored, upright, int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], "big")


def _diagnose(recorded: Size, decoded: Size) -> str:
    if recorded == decoded[::-1]:
        return "it looks rotated"
    if abs(recorded[0] * decoded[1] / (recorded[1] * decoded[0] or 1) - 1) < 0.02:
        return "it looks rescaled"
    return "it looks rescaled unevenly, or cropped"


def _require_most_images(
    annotations: Annotations,
    readable: np.ndarray,
    splits: np.ndarray | None,
    errors: dict[int, str],
) -> None:
    """Where most photos are missing, the names that do match may be other photos'.

    Of a source with its own ``splits``, a user may have fetched only some splits' photos.
    """
    groups = {"its": np.ones(len(readable), bool)}
    if splits is not None:
        members = {f"the {name} split's": splits == n for n, name in enumerate(SPLITS)}
        groups = {name: rows for name, rows in members.items() if readable[rows].any()} or groups
    for name, rows in groups.items():
        missing, total = np.flatnonzero(rows & ~readable), int(rows.sum())
        is_small_part = len(missing) <= _FEW and readable.mean() >= 0.5
        if 2 * len(missing) > total and not is_small_part:
            found = f"only {total - len(missing):,}" if len(missing) < total else "none"
            raise InputError(
                f"{annotations.source}: {found} of {name} {total:,} images can be read. The first "
                f"that is missing is {errors[missing[0]]}. Name the image folder with --images, "
                "or list the images that you have in a split file."
            )


def _require_recorded_sizes(annotations: Annotations, resized: list[str], readable: int) -> None:
    advice = "Annotate the upright images at their present size, or restore the originals."
    allowed = 0.0
    if annotations.trust_pixels:
        allowed = min(max(_FEW, _WRONG_SIZE_SHARE * readable), readable - 1)
        advice = "Restore the originals, or scale the boxes and correct the recorded sizes."
    if len(resized) > allowed:
        more = [f"and {len(resized) - _EXAMPLES:,} more"] if len(resized) > _EXAMPLES else []
        raise InputError(
            f"{annotations.source}: the boxes of {len(resized):,} images would be misplaced. "
            + "\n  ".join([advice, *resized[:_EXAMPLES], *more])
        )


def check_images(annotations: Annotations, splits: np.ndarray | None, report: Report) -> ImageFacts:
    """Decode every image once. ``splits`` is None where they were drawn at random."""
    images = annotations.images
    facts = ImageFacts.assumed(len(images))
    errors: dict[int, str] = {}
    resized: list[str] = []
    unturned: list[str] = []
    decoding = prefetch(_probe, (image.path for image in images), ahead=32)
    probes = progress(decoding, "Checking images", len(images))
    for i, (image, probe) in enumerate(zip(images, probes, strict=True)):
        if isinstance(probe, ImageError):
            facts.readable[i], errors[i] = False, str(probe)
            continue
        stored, decoded, facts.digests[i] = probe
        if annotations.trust_pixels and image.size == stored != decoded:
            facts.upright[i], decoded = False, stored
            unturned.append(str(image.path))
        elif image.size and image.size != decoded:
            sizes = "recorded as {}x{} but decodes to {}x{}".format(*image.size, *decoded)
            resized.append(f"{image.path}: {sizes}; {_diagnose(image.size, decoded)}")
        facts.sizes[i] = decoded

    _require_most_images(annotations, facts.readable, splits, errors)
    _require_recorded_sizes(annotations, resized, int(facts.readable.sum()))
    report.add("Missing or corrupt images (not trained on; misses in testing)", [*errors.values()])
    report.add("Images whose size differs from the record (the decoded size is used)", resized)
    report.add("Images recorded before EXIF rotation (the rotation is ignored)", unturned)
    return facts


def report_copies(
    annotations: Annotations, digests: np.ndarray, splits: np.ndarray, report: Report
) -> None:
    """Name the val and test photos that are copies of training photos."""
    known, in_train = digests > 0, splits == SPLITS.index("train")
    held_out = ~in_train & (splits < len(SPLITS))
    copies = np.flatnonzero(known & held_out & np.isin(digests, digests[in_train]))
    names = [str(annotations.images[i].path) for i in copies]
    report.add("Val and test images that are copies of training images", names)


def look_like_fractions(boxes: np.ndarray) -> np.ndarray:
    """Boxes within two pixels of the top left corner, with a number that is not whole."""
    tiny = (np.abs(boxes) <= 2).all(1)
    tiny[tiny] = (boxes[tiny] % 1 > 0).any(1)
    return tiny


def _reread(boxes: np.ndarray, declared: BoxForm, meant: BoxForm) -> np.ndarray:
    """The corners that ``boxes`` would have, had their four numbers been read in another form."""
    low, high = boxes[:, :2], boxes[:, 2:]
    first = (low + high) / 2 if declared == "centre" else low
    second = high if declared == "corners" else high - low
    if meant == "centre":
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, second if meant == "corners" else first + second])


def _misfits(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes that are inside out, or well past an edge of their image."""
    low, high, margin = boxes[:, :2], boxes[:, 2:], _EDGE_MARGIN * sizes
    return ((high < low) | (low < -margin) | (high > sizes + margin)).any(1)


def _likelier_form(boxes: np.ndarray, sizes: np.ndarray, declared: BoxForm) -> BoxForm | None:
    """Another form in which the boxes fit their images, if many do not as declared."""
    misfits = _misfits(boxes, sizes).sum()
    if misfits < _MISFIT_SHARE * len(boxes):
        return None
    for form in _FORM_NAMES:
        needed = _CENTRE_MISFITS if "centre" in (form, declared) else _FEW + 1
        if form != declared and misfits >= needed:
            fitting = ~_misfits(_reread(boxes, declared, form), sizes)
            if fitting.mean() >= _FIT_SHARE:
                return form
    return None


def _mostly_lost(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes that are empty, or that lose more than half their area to clipping."""
    sides = (boxes[:, 2:] - boxes[:, :2]).clip(min=0)
    inside = (np.minimum(boxes[:, 2:], sizes) - boxes[:, :2].clip(min=0)).clip(min=0)
    return (2 * inside.prod(1) < sides.prod(1)) | (sides == 0).any(1)


def check_boxes(annotations: Annotations, regions: AnnotatedBoxes, sizes: np.ndarray) -> None:
    """Stop where the boxes as a whole are in other units, or another form, than the format's."""
    # A region without a box is all zeros. A spread of the rest is enough to judge by.
    rows = np.flatnonzero(regions.boxes.any(1) & ~regions.crowd)
    regions = regions[rows[:: max(len(rows) // 100_000, 1)]]
    boxes, sizes, total = regions.boxes, sizes[regions.image], len(regions.boxes)

    def stop(faulty: np.ndarray, fault: str, advice: str) -> InputError:
        first = _first_name(annotations, regions, faulty)
        return InputError(
            f"{annotations.source}: {faulty.mean():.0%} of the boxes {fault}. {advice} "
            f"The first is {first}."
        )

    if total and (fractions := look_like_fractions(boxes)).mean() >= 0.5:
        raise stop(fractions, "look like fractions of the image", "Give them in pixels.")
    expected = f"{annotations.format} takes {_FORM_NAMES[annotations.box_form]}"
    if form := _likelier_form(boxes, sizes, annotations.box_form):
        advice = (
            f"The numbers look like {_FORM_NAMES[form]}, but {expected}. Convert them or, if they "
            "are right, clip them to their images."
        )
        raise stop(_misfits(boxes, sizes), "do not fit their images", advice)
    lost = _mostly_lost(boxes, sizes)
    if lost.sum() > max(total / 2, min(_FEW, total - 1), 0):
        advice = f"{expected}. Check that, and that the images have not been resized."
        raise stop(lost, "are empty, or mostly outside their images", advice)
