"""What the page does, apart from how it looks.

Each answer follows from the inputs as they are now, so none can outlast a removed photo. Users'
text goes only to text boxes and captions, since Gradio's pop-ups and Markdown render HTML.
"""

import shutil
import tempfile
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from dbnet_mm.data.readers.export import label_dataset
from dbnet_mm.inference import examples, report
from dbnet_mm.inference.folders import drawing_name
from dbnet_mm.inference.inferencer import Detection, PhraseInferencer, as_detections
from dbnet_mm.inference.inputs import refuse_list
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.search.report import draw_hit, short_names
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError, Photo
from dbnet_mm.utils.progress import printable
from dbnet_mm.visualization.drawing import save_picture

if TYPE_CHECKING:
    from dbnet_mm.search.index import Hit, PhraseIndex

_MAX_PHRASES = 200
_MAX_BOXES = 100  # shown of a phrase
_SHOWN_SIDE, _HIT_SIDE = 1280, 800
_HITS = 24
_KEPT_PHOTOS, _KEPT_ANSWERS = 16, 200  # of all visitors together
_SAMPLE, _SAMPLE_PHRASES = "grace_hopper.jpg", "a hat\nglasses\na flag\na dog"


class EncodedPhoto(NamedTuple):
    photo: Photo  # with pixels few enough to redraw at once
    regions: Regions


class Shown(NamedTuple):
    """The answer of the Detect tab."""

    message: str
    picture: Path | None = None
    source: EncodedPhoto | None = None
    found: Sequence[Detection] = ()


class Found(NamedTuple):
    """The answer of the Search tab."""

    message: str
    hits: Sequence["Hit"] = ()
    pictures: Sequence[tuple[Path, str]] = ()  # each with its caption


def _lines(text: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, (text or "").splitlines()))))


class Page:
    """The page's actions. Visitors share one, in Gradio's threads."""

    def __init__(self, inferencer: PhraseInferencer, index: "PhraseIndex | None" = None) -> None:
        self.inferencer, self.index = inferencer, index
        self._scratch = tempfile.TemporaryDirectory(prefix="dbnet_mm-")
        self._answers: deque[tempfile.TemporaryDirectory] = deque()
        # An upload's path has a hash of its content in it.
        self._encoded = lru_cache(_KEPT_PHOTOS)(self._encode)

    def _new_folder(self) -> Path:
        """Files give downloads their names. Only the latest answers' files are kept."""
        self._answers.append(folder := tempfile.TemporaryDirectory(dir=self._scratch.name))
        if len(self._answers) > _KEPT_ANSWERS:
            self._answers.popleft().cleanup()
        return Path(folder.name)

    def sample(self) -> tuple[str, str]:
        """A public-domain photo that comes with matplotlib, and phrases for it."""
        original = str(get_sample_data(_SAMPLE, asfileobj=False))
        return str(shutil.copy(original, self._new_folder())), _SAMPLE_PHRASES

    def _encode(self, path: str) -> EncodedPhoto:
        photo = self.inferencer.decode(path)
        picture = Image.fromarray(photo.pixels)
        picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        regions = self.inferencer.encode_photos([photo])
        return EncodedPhoto(photo._replace(pixels=np.array(picture)), regions)

    def _refusals(self, phrases: Sequence[str]) -> dict[str, str]:
        """Why some phrases cannot be asked. The others still are."""
        refusals = {}
        for phrase in phrases:
            try:
                refuse_list(phrase, "Type one a line.")
                self.inferencer.model.require_readable([phrase])
            except InputError as error:
                refusals[phrase] = f"not read  {str(error).splitlines()[-1].strip()}"
        return refusals

    def _detect(
        self, regions: Regions, classifiers: Classifiers, names: Sequence[str], **options: Any
    ) -> list[Detection]:
        chosen = self.inferencer.select(regions, classifiers, **options)
        return as_detections(regions.boxes[0], chosen[0], names)

    def _drawn(
        self, source: EncodedPhoto, found: list[Detection], names: Sequence[str], lines: list[str]
    ) -> Shown:
        picture = report.draw_detections(source.photo, found, report.numbered(names), _SHOWN_SIDE)
        path = save_picture(picture, self._new_folder() / drawing_name(str(source.photo.path)))
        if source.photo.pages > 1:
            lines = [*lines, f"This is the first of the file's {source.photo.pages:,} pages."]
        return Shown("\n".join(lines), path, source, found)

    def show(self, path: str | None, text: str | None, threshold: float) -> Shown:
        """The photo with its boxes, and at least one line for each phrase."""
        if path is None:
            return Shown("Drop in a photo, or try the sample.")
        try:
            source = self._encoded(path)
        except ImageError as error:
            return Shown(f"{printable(Path(path).name)}: {error.cause}.")
        if not 0 < len(phrases := _lines(text)) <= _MAX_PHRASES:
            return self._drawn(source, [], [], [f"Type 1 to {_MAX_PHRASES} phrases, one a line."])
        refusals = self._refusals(phrases)
        asked = [phrase for phrase in phrases if phrase not in refusals]
        classifiers = self.inferencer.encode_phrases(asked)
        found = self._detect(
            source.regions, classifiers, asked, threshold=threshold, top_k=_MAX_BOXES
        )
        best = torch.sigmoid(self.inferencer.score(source.regions, classifiers)[0].amax(1))
        absent = {
            phrase: f"not found (best {score:.3f})  {printable(phrase)}"
            for phrase, score in zip(asked, best.tolist(), strict=True)
        }
        lines, numbers = [], report.numbered(phrases)
        for phrase in phrases:
            own = report.describe_detections([d for d in found if d["phrase"] == phrase], numbers)
            lines += own or [refusals.get(phrase) or absent[phrase]]
            if len(own) == _MAX_BOXES:
                lines.append(f"Only the best {_MAX_BOXES} are shown. The labels have them all.")
        return self._drawn(source, found, phrases, lines)

    def labels(self, path: str | None, text: str | None, threshold: float, format: str) -> Path:
        """The photo and its detections as a zipped dataset, as ``detect --labels`` writes it."""
        assert path is not None
        phrases, regions = _lines(text), self._encoded(path).regions
        refusals = self._refusals(phrases)
        asked = [phrase for phrase in phrases if phrase not in refusals]
        classifiers = self.inferencer.encode_phrases(asked)
        found = self._detect(regions, classifiers, asked, threshold=threshold, one_label=True)
        folder = self._new_folder() / Path(drawing_name(path)).stem
        with label_dataset(folder, format, asked) as dataset:
            dataset.add(path, [d["box"] for d in found], [d["phrase"] for d in found])
        return Path(shutil.make_archive(f"{folder}_{format}", "zip", folder))

    def example_under(self, shown: Shown, x: float, y: float) -> examples.Example | None:
        """The smallest box around a point of the picture."""
        if shown.source is None:
            return None
        point = np.array([x, y]) * max(shown.source.photo.size) / _SHOWN_SIDE
        boxes = [np.array(detection["box"]) for detection in shown.found]
        around = [box for box in boxes if (box[:2] <= point).all() and (point <= box[2:]).all()]
        if not around:
            return None
        smallest = min(around, key=lambda box: (box[2:] - box[:2]).prod())
        regions = shown.source.regions
        return examples.example_at(regions, regions.boxes[0].tolist().index(smallest.tolist()))

    def show_like(self, shown: Shown, example: examples.Example) -> Shown:
        """More like a box in its own photo, for a page with no index."""
        assert shown.source is not None
        self.inferencer.model.require_linear("Finding by example")
        classifier = examples.classifier_from_examples(example.feature[None], example.surroundings)
        found = self._detect(shown.source.regions, classifier, ["like it"])
        lines = ["More like the box that you clicked. Edit a phrase to go back."]
        return self._drawn(
            shown.source, found, ["like it"], lines + report.describe_detections(found)
        )

    def _listed(self, hits: Sequence["Hit"], subject: str) -> Found:
        # Drawn copies go to the browser, so the server never serves a file of the collection.
        folder, pictures = self._new_folder(), []
        for hit, name in zip(hits, short_names([hit["image"] for hit in hits]), strict=True):
            picture = draw_hit(hit, f"{hit['score']:.2f}", _HIT_SIDE)
            path = save_picture(picture, folder / drawing_name(hit["image"]), hit["image"])
            pictures.append((path, f"{hit['score']:.2f} {name}"))
        if not hits:
            return Found(f"No photo reaches the threshold for {subject}")
        return Found(f"The best {len(hits)} for {subject}", hits, pictures)

    def _search(self, subject: str, is_lenient: bool, not_: str | None, **query: Any) -> Found:
        assert self.index is not None
        threshold = 0.0 if is_lenient else self.inferencer.threshold
        try:
            hits = self.index.search(top_k=_HITS, threshold=threshold, not_=_lines(not_), **query)
        except InputError as error:
            return Found(str(error))
        return self._listed(hits, subject)

    def search(
        self, phrase: str | None, not_: str | None = None, is_lenient: bool = False
    ) -> Found:
        if not (phrase := (phrase or "").strip()):
            return Found("Type what to look for.")
        return self._search(f"“{printable(phrase)}”.", is_lenient, not_, phrase=phrase)

    def search_like_box(self, example: examples.Example) -> Found:
        return self._search("the box that you clicked.", True, None, like=example)

    def search_like_hit(self, hit: "Hit") -> Found:
        subject = f"the box in {printable(Path(hit['image']).name)}."
        return self._search(subject, True, None, like=hit["image"], box=hit["box"])
