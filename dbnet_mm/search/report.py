"""Printing and drawing search results."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from dbnet_mm.inference.detect import format_box
from dbnet_mm.search.index import Hit
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.images import ImageError, read_image
from dbnet_mm.utils.outputs import HITS, check_output, picture_kind
from dbnet_mm.utils.progress import printable
from dbnet_mm.visualization.drawing import Mark, contact_sheet, draw_marks, save_picture

_SHEET_PHOTOS = 200


def draw_hit(hit: Hit, label: str, side: int) -> Image.Image:
    try:
        pixels = read_image(hit["image"])
    except ImageError as error:
        blank = np.full((side, side, 3), 230, np.uint8)
        return draw_marks(
            blank, [Mark((0, 0, 0, 0), f"{Path(error.name).name}: {error.cause}")], side
        )
    return draw_marks(pixels, [Mark(hit["box"], f"{label} {hit['score']:.2f}")], side)


def report_hits(hits: Sequence[Hit], json_file: Path | None, sheet: Path | None) -> None:
    for output, kind in ((json_file, HITS), (sheet, picture_kind())):
        if output:
            check_output(output, kind)
    if json_file:
        with atomic_file(json_file) as draft:
            draft.write_text("".join(json.dumps(hit) + "\n" for hit in hits))
    if json_file != Path("/dev/stdout"):
        lines = [f"{h['score']:.3f}  {format_box(h['box'])}  {printable(h['image'])}" for h in hits]
        print("\n".join(lines) or "Nothing found.")
    if sheet:
        pictures = [draw_hit(hit, Path(hit["image"]).name, 360) for hit in hits[:_SHEET_PHOTOS]]
        save_picture(contact_sheet(pictures, 5), sheet)
