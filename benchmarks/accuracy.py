"""The default model with no training, beside OWL-ViT as published and with pooled wordings.

python benchmarks/accuracy.py --coco FOLDER --flickr FOLDER

--coco is any source with complete labels, and may hold a names.tsv of its classes in other
languages. --flickr is Flickr30k Entities in Visual Genome's layout. Either may be left out. The
towers' outputs are kept in --cache, so a run continues where the last one stopped.

In brackets are the figures of the even photos and of the odd ones.
"""

import argparse
import csv
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import machine, print_table
from peers import onnx_runtime
from torch import Tensor
from tower_outputs import TowerOutputs

from dbnet_mm import PhraseInferencer
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.queries import ImageQueries, query_sets
from dbnet_mm.evaluation.classes import COCO_BOXES, PhotoObjects, match_objects, score_classes
from dbnet_mm.evaluation.matching import Detections, match_image
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.models.postprocessing import PAPER_NMS_IOU
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.boxes import nearest_boxes, pairwise_iou
from dbnet_mm.storage.published import DEFAULT_CARD, published_threshold
from dbnet_mm.utils.files import read_json, write_json
from dbnet_mm.utils.images import read_image
from dbnet_mm.utils.progress import progress

COLOURS = "black white red green blue yellow orange pink purple brown".split()
SWAPPED_PHRASES = 200
SCORE_BINS = 0.1, 0.2, 0.4, 0.6, 0.8, 1.0
FIRST_REGIONS = 64
SENTENCES = {
    "first": "{} that can be seen somewhere in this picture, whether it is large or small, "
    "near or far",
    "last": "somewhere in this picture, whether it is large or small, near or far away, "
    "there is a {}",
}

Row = tuple[str, str]  # a title and one model's figure


class Photo(NamedTuple):
    queries: ImageQueries
    phrases: list[str]  # the queries' texts
    regions: Regions  # a batch of one
    width: int

    def truths(self, query: int) -> Tensor:
        """The boxes of the single objects that one query describes."""
        own = self.queries.box_phrase_ids == self.queries.phrase_ids[query]
        return torch.tensor(self.queries.boxes[own & ~self.queries.box_crowd]).float()


class Model:
    """A model whose towers' outputs come from the cache."""

    def __init__(self, name: str | Path | None, precision: str, outputs: TowerOutputs) -> None:
        self.finder = PhraseInferencer(name, "cpu", precision)
        self.detector, self.threshold = self.finder.model, self.finder.threshold
        self.detector.text_encoder.store = None
        outputs.attach(self.detector)

    def use_export(self, folder: Path) -> None:
        """Have ONNX Runtime do the first two steps, with this model's export."""
        regions, phrases = (onnx_runtime(folder / f"{n}.onnx") for n in ("regions", "phrases"))
        tokenize = self.detector.text_encoder.tokenize
        self.finder.encode_regions = lambda pixels, **_: Regions.of_one(*regions(pixels))
        self.detector.encode_phrases_afresh = lambda texts: Classifiers(
            *phrases(tokenize(texts).numpy())
        )

    def photos(self, source: Path, split: str | None, level: int) -> list[Photo]:
        table = open_table(source)
        images = table.split_images(split) if split else np.argsort(table.image_ids)
        sets, photos = query_sets(table, images, level), []
        for position in progress(range(len(images)), "Encoding photos"):
            pixels = read_image(table.image_paths[images[position]])
            regions = self.finder.encode_regions(pixels, tiles=1)
            phrases = table.phrases.take(sets.phrases[position])
            photos.append(Photo(sets.of_image(position), phrases, regions, pixels.shape[1]))
        return photos

    def scores(self, photo: Photo, phrases: Sequence[str]) -> Tensor:
        """Probabilities (T, R)."""
        return self.detector.score(photo.regions, self.detector.encode_phrases(phrases))[
            0
        ].sigmoid()

    def detect(
        self, photo: Photo, phrases: Sequence[str], nms: float, top_k: int | None
    ) -> Detections:
        classifiers = self.detector.encode_phrases(phrases)
        found = self.detector.select(photo.regions, classifiers, nms, top_k=top_k)[0]
        offsets = np.searchsorted(found.phrases.numpy(), np.arange(len(phrases) + 1))
        boxes = photo.regions.boxes[0, found.regions]
        return Detections(offsets, boxes.numpy(), found.scores.numpy())


def share(flags: Sequence[bool] | np.ndarray | Tensor) -> str:
    flags = np.asarray(flags, bool)
    return f"{flags.mean():.1%} of {flags.size:,}" if flags.size else "none"


def with_halves(figures: Sequence[float]) -> str:
    return "{:.1f} ({:.1f}, {:.1f})".format(*(100 * figure for figure in figures))


def halves(items: list) -> tuple[list, list, list]:
    return items, items[::2], items[1::2]


# On photos with complete labels


def matched(model: Model, photos: list[Photo], names: dict[str, str]) -> list[PhotoObjects]:
    """Every class asked of every photo, under its entry in ``names`` if it has one."""
    nms, objects = model.finder.stored.card.nms_iou, []
    for photo in photos:
        asked = [names.get(phrase, phrase) for phrase in photo.phrases]
        objects.append(match_objects(photo.queries, model.detect(photo, asked, nms, COCO_BOXES)))
    return objects


def average_precision(objects: list[PhotoObjects]) -> float:
    names = {id: str(id) for id in objects[0].queries.phrase_ids.tolist()}
    return score_classes(objects, names).as_json(None)["AP"]


def f1(objects: list[PhotoObjects], threshold: float) -> float:
    passing = np.concatenate([photo.is_true[photo.scores >= threshold] for photo in objects])
    return 2 * passing.sum() / (len(passing) + sum(photo.positives.sum() for photo in objects))


def class_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    objects = matched(model, photos, {})
    yield "COCO AP", with_halves([average_precision(part) for part in halves(objects)])
    yield "Threshold", str(model.threshold)
    yield "F1 at it", with_halves([f1(part, model.threshold) for part in halves(objects)])
    scores = np.concatenate([photo.scores for photo in objects])
    is_true = np.concatenate([photo.is_true for photo in objects])
    yield "Detections that are right", share(is_true[scores >= model.threshold])
    truths = sum(photo.positives.sum() for photo in objects)
    yield "Objects found", f"{is_true[scores >= model.threshold].sum() / truths:.1%} of {truths:,}"
    for low, high in zip(SCORE_BINS, SCORE_BINS[1:], strict=False):
        inside = (scores > low) & (scores <= high)
        yield f"Right, of boxes scored {low} to {high}", share(is_true[inside])
    absent = [
        id in photo.ids[photo.scores >= model.threshold]
        for photo in objects
        for id in np.setdiff1d(photo.queries.phrase_ids, photo.queries.box_phrase_ids)
    ]
    yield "An absent class is detected", share(absent)


def language_rows(model: Model, photos: list[Photo], file: Path) -> Iterator[Row]:
    with file.open(encoding="utf-8", newline="") as lines:
        languages, *rows = csv.reader(lines, delimiter="\t")
    for column, language in enumerate(languages[1:], 1):
        objects = matched(model, photos, {row[0]: row[column] for row in rows})
        yield f"COCO AP, {language.title()} names", f"{100 * average_precision(objects):.1f}"
        yield f"F1, {language.title()} names", f"{100 * f1(objects, model.threshold):.1f}"


def sentence_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    for place, sentence in SENTENCES.items():
        objects = matched(
            model, photos, {name: sentence.format(name) for name in photos[0].phrases}
        )
        yield f"COCO AP, the name {place} of 18 words", f"{100 * average_precision(objects):.1f}"


def wording_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    spread = 0.0
    for photo in photos:
        forms = (
            [form.format(p) for p in photo.phrases] for form in ("{}", "a {}", "the {}", "{}.")
        )
        scores = torch.stack([model.scores(photo, phrases) for phrases in forms])
        spread = max(spread, float((scores.amax(0) - scores.amin(0)).max()))
    yield 'Largest gap between "X", "a X", "the X" and "X."', f"{spread:.2f}"


def _each_on_its_own(boxes: Tensor, pair: Tensor) -> list[bool]:
    """Whether each of two boxes overlaps its own object of the pair more than the other."""
    overlap = pairwise_iou(boxes, pair)
    return (overlap.diagonal() > overlap.flip(1).diagonal()).tolist()


def _left_first(boxes: Tensor) -> Tensor:
    return boxes[(boxes[:, 0] + boxes[:, 2]).argsort()]


def side_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    """Of two of a class, the best box must overlap the one asked for more than the other."""
    right, when_told, is_clear = [], [], []
    for photo in photos:
        for query, name in enumerate(photo.phrases):
            if len(pair := _left_first(photo.truths(query))) != 2:
                continue
            asked = [f"the {name} on the left", f"the {name} on the right"]
            best = photo.regions.boxes[0, model.scores(photo, asked).argmax(1)]
            right += _each_on_its_own(best, pair)
            two = torch.from_numpy(model.detect(photo, [name], PAPER_NMS_IOU, 2).boxes)
            when_told += _each_on_its_own(_left_first(two), pair)
            gap = (pair[1] - pair[0])[::2].mean() / photo.width
            is_large = ((pair[:, 2:] - pair[:, :2]).prod(1) > 32**2).all()
            is_clear += [bool(is_large and gap > 0.1)] * 2
    yield "Left or right: all pairs", share(right)
    yield "Left or right: the name's two best boxes, sorted by side", share(when_told)
    yield (
        "Left or right: over 32 x 32 pixels, and a tenth of the width apart",
        share(np.array(right)[is_clear]),
    )


def order_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    """What an index and ``boxes=`` rely on: that the regions that score come first."""
    lost_by_order, lost_by_box = [], []
    for photo in photos:
        scores, boxes = model.scores(photo, photo.phrases), photo.regions.boxes
        best, early = scores.amax(1), scores[:, :FIRST_REGIONS].amax(1)
        lost_by_order += (early < 2 / 3 * best)[best >= model.threshold].tolist()
        for query in range(len(photo.phrases)):
            if len(truths := photo.truths(query)):
                own = (scores[query] * (pairwise_iou(truths, boxes[0]) > 0.7)).amax(1)
                given = scores[query, nearest_boxes(truths[None], boxes)[0]]
                lost_by_box += (given < own / 2)[own >= model.threshold].tolist()
    yield f"Loses a third of its score in the first {FIRST_REGIONS} regions", share(lost_by_order)
    yield "Loses half of its score as a given box", share(lost_by_box)


# On photos with descriptions


def description_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    model.detector.encode_phrases([phrase for photo in photos for phrase in photo.phrases])
    matches = [
        match_image(photo.queries, model.detect(photo, photo.phrases, PAPER_NMS_IOU, None))
        for photo in photos
    ]
    figures = []
    for part in halves(matches):
        scores = Scores()
        scores.add_level(part, 0)
        scores.add_level(part, 2)
        figures.append(headline(scores))
    titles = {"recall": "Flickr recall@1", "level2_mAP": "Flickr mAP", "level2_gAP": "Flickr gAP"}
    for key, title in titles.items():
        yield title, with_halves([part[f"{key}@0.5"] for part in figures])


def colour_swaps(photos: list[Photo]) -> list[tuple[Photo, int, str]]:
    """Annotated phrases that name one colour, each with a copy that names another."""
    rng, swaps = random.Random(0), []
    pattern = re.compile(rf"\b({'|'.join(COLOURS)})\b", re.IGNORECASE)
    for photo in photos:
        for query, phrase in enumerate(photo.phrases):
            if len(named := pattern.findall(phrase)) == 1 and len(photo.truths(query)):
                other = rng.choice([colour for colour in COLOURS if colour != named[0].lower()])
                swaps.append((photo, query, pattern.sub(other, phrase)))
    return rng.sample(swaps, min(SWAPPED_PHRASES, len(swaps)))


def colour_rows(model: Model, photos: list[Photo]) -> Iterator[Row]:
    """Each phrase's best score among the regions that overlap its object."""
    swaps, best = colour_swaps(photos), []
    model.detector.encode_phrases([swapped for _, _, swapped in swaps])
    for photo, query, swapped in swaps:
        overlap = pairwise_iou(photo.truths(query), photo.regions.boxes[0]).amax(0)
        scores = model.scores(photo, [photo.phrases[query], swapped])
        best.append(scores[:, overlap >= min(0.5, overlap.max())].amax(1))
    true, false = torch.stack(best).T
    yield "The true colour beats a swapped one", share(true > false)
    yield "Detected in its true colour", share(true >= model.threshold)
    yield "Detected in a swapped colour", share(false >= model.threshold)


def pooled_owlvit(path: Path) -> Path:
    """Write the fair baseline: the default model's OWL-ViT and wordings, and nothing else."""
    card = read_json(DEFAULT_CARD) | {"threshold": published_threshold(OWLVIT_B32)}
    for part in ("region_pathway", "text_encoder"):
        settings = card["model"][part]
        card["model"][part] = {"type": settings["type"], "towers": settings["towers"][:1]}
    card["model"]["region_pathway"]["towers"][0]["objectness_weight"] = 0
    card["model"]["text_encoder"]["towers"][0]["generality"] = 0
    write_json(path, card)
    return path


def measure(model: Model, coco: Path | None, flickr: Path | None, split: str) -> Iterator[Row]:
    if coco:
        photos = model.photos(coco, None, 0)
        for rows in (class_rows, sentence_rows, wording_rows, side_rows, order_rows):
            yield from rows(model, photos)
        if (coco / "names.tsv").is_file():
            yield from language_rows(model, photos, coco / "names.tsv")
    if flickr:
        photos = model.photos(flickr, split, 2)
        yield from description_rows(model, photos)
        yield from colour_rows(model, photos)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path)
    parser.add_argument("--flickr", type=Path)
    parser.add_argument("--split", default="val", help="of --flickr")
    parser.add_argument("--model", nargs="+", help="measure these models instead")
    parser.add_argument("--cache", type=Path, default="work_dirs/accuracy")
    parser.add_argument("--fp32", action="store_true", help="not the fastest number format")
    parser.add_argument("--export", type=Path, help="measure this export of the one --model")
    args = parser.parse_args()
    precision = "fp32" if args.fp32 else "auto"
    outputs = TowerOutputs(args.cache, precision)
    pooled = pooled_owlvit(args.cache / "pooled.json")
    models = {"OWL-ViT as published": OWLVIT_B32, "With pooled wordings": pooled, "Default": None}
    if args.model:
        models = {name: name for name in args.model}
    table = defaultdict(list)
    for name in models.values():
        model = Model(name, precision, outputs)
        if args.export:
            model.use_export(args.export)
        for title, figure in measure(model, args.coco, args.flickr, args.split):
            table[title].append(figure)
    print(machine())
    print_table(["", *models], ([title, *figures] for title, figures in table.items()))


if __name__ == "__main__":
    main()
