"""Generated scenes of coloured shapes, written in Visual Genome's layout."""

import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 50, 45),
    "green": (50, 170, 70),
    "blue": (50, 100, 225),
    "yellow": (240, 210, 50),
    "purple": (150, 70, 200),
}
SHAPES = ("circle", "square", "triangle", "cross")
_SIDE, _CELL = 96, 48
_SIZES = {"small": (19, 24), "large": (32, 40)}
_WORDINGS = ("a {colour} {shape}", "the {size} {colour} {shape}", "{shape} that is {colour}")
_OVERSAMPLING = 4


def _draw_shape(
    draw: ImageDraw.ImageDraw, shape: str, x: int, y: int, side: int, fill: tuple
) -> None:
    x, y, side = (value * _OVERSAMPLING for value in (x, y, side))
    right, bottom, third = x + side - 1, y + side - 1, side // 3
    if shape == "circle":
        draw.ellipse((x, y, right, bottom), fill)
    elif shape == "square":
        draw.rectangle((x, y, right, bottom), fill)
    elif shape == "triangle":
        draw.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], fill)
    else:
        draw.rectangle((x + third, y, right - third, bottom), fill)
        draw.rectangle((x, y + third, right, bottom - third), fill)


def make_scene(rng: random.Random) -> tuple[Image.Image, list[dict]]:
    """Three or four objects, which may share a colour or a shape but not both."""
    grey = rng.randint(200, 245)
    image = Image.new("RGB", (_SIDE * _OVERSAMPLING,) * 2, (grey,) * 3)
    cells = rng.sample(list(product((0, _CELL), repeat=2)), rng.randint(3, 4))
    kinds = rng.sample(list(product(COLOURS, SHAPES)), len(cells))
    regions = []
    for (left, top), (colour, shape) in zip(cells, kinds, strict=True):
        size = rng.choice(list(_SIZES))
        side = rng.randint(*_SIZES[size])
        x, y = (start + rng.randint(1, _CELL - side - 1) for start in (left, top))
        fill = tuple(channel + rng.randint(-15, 15) for channel in COLOURS[colour])
        _draw_shape(ImageDraw.Draw(image), shape, x, y, side, fill)
        box = {"x": x, "y": y, "width": side, "height": side}
        regions += [
            box | {"phrase": wording.format(size=size, colour=colour, shape=shape)}
            for wording in _WORDINGS
        ]
    return image.reduce(_OVERSAMPLING), regions


def write_scenes(folder: Path, counts: dict[str, int], seed: int = 0) -> None:
    """``counts`` gives the number of scenes in each split."""
    rng = random.Random(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    entries: list[dict] = []
    splits: dict[str, list[int]] = {}
    for split, count in counts.items():
        splits[split] = list(range(len(entries) + 1, len(entries) + count + 1))
        for image_id in splits[split]:
            image, regions = make_scene(rng)
            image.save(folder / "images" / f"{image_id}.png", compress_level=1)
            entries.append({"id": image_id, "regions": regions})
    sizes = [{"image_id": entry["id"], "width": _SIDE, "height": _SIDE} for entry in entries]
    for name, content in (
        ("region_descriptions", entries),
        ("image_data", sizes),
        ("splits", splits),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))
