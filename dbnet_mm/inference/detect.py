"""Detection over files, with printed, drawn and JSON output."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from dbnet_mm.inference.inferencer import Detection, PhraseInferencer, Result
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.images import ImageError
from dbnet_mm.utils.outputs import DETECTIONS, check_output
from dbnet_mm.utils.progress import printable, progress, say
from dbnet_mm.visualization.drawing import Mark, draw_marks, save_picture

_MAX_DRAWN = 100


def draw_detections(
    pixels: np.ndarray, found: Sequence[Detection], side: int | None = None
) -> Image.Image:
    """The best hundred detections, with a colour for each phrase."""
    colours = {phrase: i for i, phrase in enumerate(dict.fromkeys(d["phrase"] for d in found))}
    best = sorted(found, key=lambda d: -d["score"])[:_MAX_DRAWN]
    marks = [Mark(d["box"], f"{d['phrase']} {d['score']:.2f}", colours[d["phrase"]]) for d in best]
    return draw_marks(pixels, marks, side)


def format_box(box: Sequence[float]) -> str:
    return "[{:.0f}, {:.0f}, {:.0f}, {:.0f}]".format(*box)


def describe_detections(found: Sequence[Detection]) -> list[str]:
    return [f"{d['score']:.3f}  {format_box(d['box'])}  {printable(d['phrase'])}" for d in found]


def _describe(result: Result) -> str:
    found = result["detections"]
    title = f"{printable(str(result['image']))}: {len(found) or 'nothing'} found"
    return "\n  ".join([title, *describe_detections(found)])


def detect(
    inferencer: PhraseInferencer,
    images: Sequence[Path],
    texts: Sequence[str],
    threshold: float | None = None,
    top_k: int | None = None,
    out_dir: Path | None = None,
    json_file: Path | None = None,
) -> int:
    """Returns the number of images that could not be read."""
    failures = 0
    with ExitStack() as stack:
        lines = None
        if json_file:
            check_output(json_file, DETECTIONS, images)
            draft = stack.enter_context(atomic_file(json_file))
            lines = stack.enter_context(draft.open("w", encoding="utf-8"))
        outcomes = inferencer.stream(images, texts, threshold, top_k)
        for outcome in progress(outcomes, "Detecting", len(images)):
            if isinstance(outcome, ImageError):
                failures += 1
                say(f"error: {printable(str(outcome))}", sys.stderr)
                continue
            result, pixels = outcome
            if lines:
                lines.write(json.dumps(result) + "\n")
            if json_file != Path("/dev/stdout"):
                say(_describe(result))
            if out_dir:
                photo = Path(str(result["image"]))
                picture = draw_detections(pixels, result["detections"])
                save_picture(picture, out_dir / f"{photo.stem[:200]}_detections.jpg", photo)
    return failures
