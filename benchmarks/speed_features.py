"""Rows that time the default model's features, on ordinary photos and on 12-megapixel ones."""

from collections.abc import Callable, Iterator
from pathlib import Path

from common import seconds
from PIL import Image
from speed_models import Row, Setup

from dbnet_mm import PhraseIndex, PhraseInferencer
from dbnet_mm.web.actions import Page

PHOTOS = 4
PHRASES = ["a person", "a dog", "a red shirt"]


def write_photos(setup: Setup, name: str, photos: list[Path], side: int | None) -> list[Path]:
    """Copies as JPEG, enlarged to 4:3 with this long side."""
    (folder := setup.scratch / name).mkdir()
    for photo in photos:
        image = Image.open(photo).convert("RGB")
        image = image.resize((side, side * 3 // 4)) if side else image
        image.save(folder / f"{photo.stem}.jpg", quality=92)
    return sorted(folder.iterdir())


def works_on(photos: list[Path]) -> dict[str, tuple[Callable, int]]:
    """Each work, and the number of photos that its time is divided by."""
    finder, folder, first = PhraseInferencer(), photos[0].parent, str(photos[0])
    finder(first, PHRASES)  # opens the towers
    index, page = PhraseIndex(folder.with_suffix(".index"), finder), Page(finder)
    width, height = Image.open(first).size
    box = [[width / 4, height / 4, width * 3 / 4, height * 3 / 4]]
    return {
        "`detect`, a photo": (lambda: finder(folder, PHRASES), PHOTOS),
        "`--tiles 2`, 5 views": (lambda: finder(first, PHRASES, tiles=2), 1),
        "`index`, a photo": (lambda: index.update(folder), PHOTOS),
        "`search --like`": (lambda: index.search(like=first), 1),
        "The page, a new photo": (lambda: page.show(first, "\n".join(PHRASES), 0.3), 1),
        "The page, another threshold": (lambda: page.show(first, "\n".join(PHRASES), 0.5), 1),
        "`--examples`, a photo": (lambda: finder.teach(PHRASES[0], photos, [box] * PHOTOS), PHOTOS),
    }


def rows(setup: Setup) -> Iterator[Row]:
    small = works_on(write_photos(setup, "small", setup.photos[-PHOTOS:], None))
    large = works_on(write_photos(setup, "large", setup.photos[-PHOTOS:], 4000))
    for title in small:
        own, enlarged = (1000 * seconds(work) / n for work, n in (small[title], large[title]))
        yield [title, f"{own:,.0f} ms", "", "", f"{enlarged:,.0f} ms at 12 megapixels"]
