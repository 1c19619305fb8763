"""Printing and drawing search results."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from dbnet_mm.inference.report import describe_box
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.images import ImageError, read_photo
from dbnet_mm.utils.outputs import HITS, check_output, is_stdout, picture_kind
from dbnet_mm.utils.progress import printable
from dbnet_mm.visualization import drawing
from dbnet_mm.visualization.drawing import Mark

if TYPE_CHECKING:
    from dbnet_mm.search.index import Hit

_SHEET_PHOTOS = 200


def short_names(paths: Sequence[str]) -> list[str]:
    """The end of each path: its name, with as many folders as tell it from the others."""
    parts = [Path(path).parts for path in paths]
    names = []
    for own in parts:
        length = 1
        while any(other != own and other[-length:] == own[-length:] for other in parts):
            length += 1
        names.append(printable(os.path.join(*own[-length:])))
    return names


def draw_hit(hit: "Hit", label: str, side: int) -> Image.Image:
    try:
        photo = read_photo(hit["image"], least_side=side)
    except ImageError as error:
        blank = np.full((side, side, 3), 230, np.uint8)
        return drawing.draw_marks(blank, [Mark((0, 0, 0, 0), f"{label} {error.cause}")], side)
    return drawing.draw_marks(
        photo.pixels, [Mark((photo.scale * hit["box"]).tolist(), label, bold=True)], side
    )


def check_outputs(json_file: Path | None, sheet: Path | None, example: Path | None) -> None:
    inputs = [example] if example else []
    if json_file:
        check_output(json_file, HITS, inputs)
    if sheet:
        drawing.picture_format(sheet)
        check_output(sheet, picture_kind(), inputs)


def report_hits(hits: Sequence["Hit"], json_file: Path | None, sheet: Path | None) -> None:
    if json_file:
        with atomic_file(json_file) as draft:
            draft.write_text("".join(json.dumps(hit) + "\n" for hit in hits))
    if not is_stdout(json_file):
        lines = [describe_box(hit["score"], hit["box"], printable(hit["image"])) for hit in hits]
        print("\n".join(lines) or "Nothing found.")
    if sheet:
        shown, pictures = hits[:_SHEET_PHOTOS], []
        for rank, name in enumerate(short_names([hit["image"] for hit in shown])):
            label = name if drawing.can_draw(name) else f"#{rank + 1}"
            pictures.append(draw_hit(shown[rank], f"{label} {shown[rank]['score']:.2f}", 360))
        if len(hits) > len(shown):
            print(f"{sheet} shows the best {len(shown)} of these.", file=sys.stderr)
        drawing.save_picture(drawing.contact_sheet(pictures, 5), sheet)
