"""Detections as text and as pictures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL import Image

from dbnet_mm.utils.images import Photo
from dbnet_mm.utils.progress import printable
from dbnet_mm.visualization.drawing import Mark, can_draw, draw_marks

if TYPE_CHECKING:
    from dbnet_mm.inference.inferencer import Detection

_MAX_LABELS = 100  # more would hide the photo


def numbered(phrases: Sequence[str]) -> dict[str, int]:
    """Each phrase's place in the list, from 1. It sets the colour, in every picture alike."""
    return {phrase: number for number, phrase in reversed(list(enumerate(phrases, 1)))}


def draw_detections(
    photo: Photo, found: Sequence["Detection"], numbers: dict[str, int], side: int | None = None
) -> Image.Image:
    """Every box, and the best ones' labels. A phrase that the font lacks is shown by its number."""
    marks = []
    for rank, detection in enumerate(sorted(found, key=lambda d: -d["score"])):
        phrase, box = detection["phrase"], (photo.scale * detection["box"]).tolist()
        name = phrase if can_draw(phrase) else f"#{numbers[phrase]}"
        label = f"{name} {detection['score']:.2f}" if rank < _MAX_LABELS else ""
        marks.append(Mark(box, label, numbers[phrase] - 1))
    return draw_marks(photo.as_array(), marks, side)


def describe_phrase(phrase: str, numbers: dict[str, int] | None = None) -> str:
    """With ``numbers``, a phrase that pictures show by its number is followed by it."""
    if numbers and not can_draw(phrase):
        return f"{printable(phrase)} (#{numbers[phrase]})"
    return printable(phrase)


def describe_box(score: float, box: Sequence[float], name: str) -> str:
    return f"{score:.3f}  [{', '.join(f'{value:.0f}' for value in box)}]  {name}"


def describe_detections(
    found: Sequence["Detection"], numbers: dict[str, int] | None = None
) -> list[str]:
    return [
        describe_box(d["score"], d["box"], describe_phrase(d["phrase"], numbers)) for d in found
    ]
