"""Boxes with readable labels."""

import importlib.util
import io
import textwrap
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, features

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, atomic_file
from dbnet_mm.utils.outputs import free_name, picture_kind, picture_mark

# Dark enough for white text.
PALETTE = ("#d7191c", "#1565c0", "#1b7837", "#7b3294", "#c75b00", "#00796b", "#c2185b", "#5d4037")
_MIN_SIDE, _MAX_SIDE = 640, 2000
_DASH = 7
_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}

Rectangle = tuple[float, float, float, float]


class Mark(NamedTuple):
    box: Sequence[float]
    label: str = ""
    colour: int = 0  # index into the palette
    dashed: bool = False
    bold: bool = False  # to be seen in a thumbnail
    crossed: bool = False


@lru_cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which comes with matplotlib and covers far more scripts than Pillow's font."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


@lru_cache(maxsize=4096)
def can_draw(text: str) -> bool:
    """Whether ``text`` would be legible: no empty squares, and no script set the wrong way."""
    if text.isascii():
        return True
    from matplotlib.ft2font import FT2Font

    directions = set(map(unicodedata.bidirectional, text))
    if directions & {"R", "AL"} and not features.check("raqm"):
        return False
    glyphs = FT2Font(str(font(12).path))
    return all(letter.isspace() or glyphs.get_char_index(ord(letter)) for letter in text)


def one_line(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 9]}…{text[-8:]}"


def _dashed(draw: ImageDraw.ImageDraw, box: Rectangle, colour: str, width: int) -> None:
    x1, y1, x2, y2 = box
    for x in np.arange(x1, x2, 2 * _DASH):
        for y in (y1, y2):
            draw.line([(x, y), (min(x + _DASH, x2), y)], colour, width)
    for y in np.arange(y1, y2, 2 * _DASH):
        for x in (x1, x2):
            draw.line([(x, y), (x, min(y + _DASH, y2))], colour, width)


def _free_place(
    corner: tuple[float, float], size: tuple[float, float], canvas: Image.Image, taken: list
) -> Rectangle:
    """Above the box's corner, or the first place below that covers no other label."""
    width, height = size
    x = max(min(corner[0], canvas.width - width), 0)
    first = min(max(corner[1] - height, 0), canvas.height - height)
    for y in np.arange(first, canvas.height - height + 1, height):
        if not any(x < c and a < x + width and y < d and b < y + height for a, b, c, d in taken):
            return x, y, x + width, y + height
    return x, first, x + width, first + height


def draw_marks(image: np.ndarray, marks: Sequence[Mark], side: int | None = None) -> Image.Image:
    """The RGB ``image`` with ``marks``, scaled so that its long side is ``side``, or legible."""
    long = max(image.shape[:2])
    side = side or min(max(long, _MIN_SIDE), _MAX_SIDE)
    scale = side / long
    size = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
    canvas = Image.fromarray(image).resize(size, reducing_gap=3)
    draw, letters, line = ImageDraw.Draw(canvas), font(max(side // 42, 12)), max(side // 260, 2)
    limits = [canvas.width - 1, canvas.height - 1] * 2
    boxes = [tuple(np.clip(np.multiply(m.box, scale), 0, limits).tolist()) for m in marks]
    for mark, (x1, y1, x2, y2) in zip(marks, boxes, strict=True):
        box, colour = (x1, y1, max(x1, x2), max(y1, y2)), PALETTE[mark.colour % len(PALETTE)]
        if mark.dashed:
            _dashed(draw, box, colour, line)
        else:
            draw.rectangle(box, outline=colour, width=2 * line if mark.bold else line)
        if mark.crossed:
            draw.line(box, colour, max(line // 2, 1))
            draw.line((box[0], box[3], box[2], box[1]), colour, max(line // 2, 1))
    taken: list[Rectangle] = []
    for mark, box in zip(marks, boxes, strict=True):
        if mark.label:
            text = one_line(mark.label, max(int(canvas.width / letters.size * 1.7), 20))
            extent = letters.getlength(text) + 8, round(letters.size * 1.35)
            taken.append(place := _free_place((box[0], box[1]), extent, canvas, taken))
            draw.rectangle(place, PALETTE[mark.colour % len(PALETTE)])
            draw.text((place[0] + 4, place[1] + 1), text, "white", letters)
    return canvas


def with_text(picture: Image.Image, lines: Sequence[tuple[str, int | None]]) -> Image.Image:
    """``picture`` with a column of (text, palette index or None) on its right."""
    rows = [(row, colour) for text, colour in lines for row in textwrap.wrap(text, 48) or [""]]
    sheet = Image.new(
        "RGB", (picture.width + 420, max(picture.height, 20 * len(rows) + 16)), "white"
    )
    sheet.paste(picture)
    draw = ImageDraw.Draw(sheet)
    for index, (row, colour) in enumerate(rows):
        fill = "black" if colour is None else PALETTE[colour % len(PALETTE)]
        draw.text((picture.width + 12, 8 + 20 * index), row, fill, font(15))
    return sheet


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    cell = max((max(picture.size) for picture in pictures), default=64) + 8
    columns = max(min(columns, len(pictures)), 1)
    sheet = Image.new("RGB", (columns * cell, max(-(-len(pictures) // columns), 1) * cell), "white")
    for index, picture in enumerate(pictures):
        x = index % columns * cell + (cell - picture.width) // 2
        sheet.paste(picture, (x, index // columns * cell + (cell - picture.height) // 2))
    return sheet


def picture_format(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise InputError(f"{path}: a picture's name must end in .jpg, .png or .webp.")
    return _FORMATS[suffix]


def save_picture(picture: Image.Image, path: PathLike, photo: PathLike | None = None) -> Path:
    """Write to ``path``, or beside it if it holds anything but an earlier version of the picture.

    ``photo`` is the file that was drawn on, where two may share a name. Returns the path written.
    """
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = picture_mark(photo)
    # Given a file, Pillow's encoders take a short write on a full disk for a whole one.
    encoded = io.BytesIO()
    picture.save(encoded, picture_format(path), quality=90, exif=exif)
    path = free_name(path, picture_kind(photo))
    with atomic_file(path) as draft:
        draft.write_bytes(encoded.getbuffer())
    return path
