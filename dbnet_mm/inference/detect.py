"""Detection over files, with printed, drawn and JSON output."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dbnet_mm.data.readers.export import label_dataset
from dbnet_mm.inference.folders import (
    DRAWING_SUFFIX,
    DRAWINGS,
    FURTHER_PAGES,
    describe_skipped,
    drawing_name,
)
from dbnet_mm.inference.inputs import expand_images
from dbnet_mm.inference.options import Options
from dbnet_mm.inference.report import describe_detections, draw_detections, numbered
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_text
from dbnet_mm.utils.images import IMAGE_SUFFIXES, ImageError, Photo
from dbnet_mm.utils.outputs import (
    DETECTIONS,
    check_output,
    check_output_folder,
    is_stdout,
    require_new_folder,
)
from dbnet_mm.utils.progress import printable, progress, say
from dbnet_mm.visualization.drawing import save_picture

if TYPE_CHECKING:
    from dbnet_mm.inference.inferencer import PhraseInferencer, Result


@dataclass(frozen=True)
class Outputs:
    """What to write, besides the printed list."""

    pictures: Path | None = None  # a folder
    json: Path | None = None
    labels: Path | None = None  # a new folder
    label_format: str = "coco"

    def check(self, images: Sequence[Path]) -> None:
        if self.json:
            check_output(self.json, DETECTIONS, images)
        if self.pictures:
            check_output_folder(self.pictures)
        if self.labels:
            require_new_folder(self.labels)
            check_output_folder(self.labels)
            for other in filter(None, (self.json, self.pictures)):
                if other.resolve().is_relative_to(self.labels.resolve()):
                    raise InputError(f"{other} is inside {self.labels}, which holds labels only.")


def list_images(
    arguments: Sequence[Path], exclude: Sequence[str], outputs: Outputs, skipped: Counter[str]
) -> list[Path]:
    """The files to work on. A mistyped folder stops the run before it can replace any results."""
    for path in arguments:
        if not path.exists() and path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"{path}: no such file or folder.")
    images = [Path(str(image)) for image in expand_images(arguments, exclude, skipped)]
    if outputs.pictures:  # an earlier version's drawings have no mark to know them by
        folder, named = outputs.pictures.resolve(), set(arguments)
        candidates = (p for p in images if DRAWING_SUFFIX in p.stem and p not in named)
        drawings = {path for path in candidates if path.parent.resolve() == folder}
        skipped[DRAWINGS] += len(drawings)
        images = [path for path in images if path not in drawings]
    if not images:
        raise InputError(f"There are no images to work on. {describe_skipped(skipped)}")
    return images


def _report(result: "Result", photo: Photo, numbers: dict[str, int], outputs: Outputs) -> None:
    found, path = result["detections"], Path(str(photo.path))
    lines = [f"{printable(str(path))}: {len(found) or 'nothing'} found"]
    if photo.pages > 1:
        lines[0] += f" on the first of {photo.pages:,} pages"
    if outputs.pictures:
        picture = draw_detections(photo, found, numbers)
        drawn = save_picture(picture, outputs.pictures / drawing_name(path), path)
        lines[0] += f", drawn in {printable(str(drawn))}"
    if not is_stdout(outputs.json):
        lines += describe_detections(found, numbers if outputs.pictures else None)
        say("\n  ".join(lines))
    elif outputs.pictures:
        say(lines[0], sys.stderr)


def detect(
    inferencer: "PhraseInferencer",
    images: Sequence[Path],
    texts: Sequence[str],
    options: Options,
    outputs: Outputs,
    skipped: Counter[str],
) -> int:
    """Returns the number of images that could not be read. If that is all, no file is written."""
    failures, numbers, lines, labels = 0, numbered(texts), None, None
    if outputs.labels:  # a dataset has one class an object
        options = replace(options, one_label=True)
    outcomes = inferencer.outcomes(images, texts, options)
    with ExitStack() as stack:
        for outcome in progress(outcomes, "Detecting", len(images)):
            if isinstance(outcome, ImageError):
                failures += 1
                say(f"error: {printable(str(outcome))}", sys.stderr)
                continue
            result, photo = outcome
            skipped[FURTHER_PAGES] += photo.pages - 1
            if outputs.json:
                lines = lines or stack.enter_context(atomic_text(outputs.json))
                lines.write(json.dumps(result) + "\n")
            if outputs.labels:
                dataset = label_dataset(outputs.labels, outputs.label_format, texts)
                labels, found = labels or stack.enter_context(dataset), result["detections"]
                labels.add(str(photo.path), [d["box"] for d in found], [d["phrase"] for d in found])
            _report(result, photo, numbers, outputs)
    return failures
