"""Finding phrases in images, from Python.

Shapes: B images, R regions, T phrases, D channels.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.inference import inputs, rivalry, tiling
from dbnet_mm.inference.batches import map_batches
from dbnet_mm.inference.folders import FURTHER_PAGES, RAW_FILES, describe_skipped
from dbnet_mm.inference.inputs import Images, Source
from dbnet_mm.inference.options import Options
from dbnet_mm.inference.teaching import Lessons, Shown, shown_boxes, shown_crop, shown_in
from dbnet_mm.models import ConvRegionPathway
from dbnet_mm.models.phrases.cache import CopyableLock
from dbnet_mm.models.postprocessing import Selection
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.boxes import clip_boxes, nearest_boxes, pad_boxes
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.images import ImageError, Photo
from dbnet_mm.utils.outputs import require_new_folder

_LEAST_DECODED_SIDE = 1500  # of a tile: about twice what the networks read


class Detection(TypedDict):
    phrase: str  # exactly as given
    box: list[float]  # x1, y1, x2, y2 in the upright image
    score: float  # a probability


class _Found(TypedDict):
    image: str | None  # the path, where there is one
    width: int
    height: int
    detections: list[Detection]  # in the order of the phrases, then best first


class Result(_Found, total=False):
    error: str  # only for an image that could not be read


class _Job(NamedTuple):
    source: Source
    phrases: list[str]
    boxes: np.ndarray | None = None


def as_detections(
    regions: Regions, selections: Sequence[Selection], texts: Sequence[str]
) -> list[list[Detection]]:
    return [
        [
            {"phrase": texts[phrase], "box": list(boxes[region]), "score": score}
            for phrase, region, score in zip(*(column.tolist() for column in found), strict=True)
        ]
        for boxes, found in zip(regions.boxes.tolist(), selections, strict=True)
    ]


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The device {name!r} cannot be used: {cause}") from None


def _jobs(sources: Iterable[Source], phrases: list, boxes: Any) -> Iterator[_Job]:
    """``phrases`` is one list for all images, or a list of lists."""
    if phrases and isinstance(phrases[0], list):
        jobs = (_Job(*pair) for pair in inputs.paired(sources, phrases, "phrases"))
    else:
        jobs = (_Job(source, phrases) for source in sources)
    if boxes is None:
        return jobs
    pairs = inputs.paired(jobs, inputs.boxes_per_image(boxes), "boxes")
    return (job._replace(boxes=own) for job, own in pairs)


class PhraseInferencer:
    """Finds phrases in images. Threads may share one.

    Args:
        model: a model folder, a work folder, a checkpoint, or a published model by Hugging Face
            name or folder. By default, the default model of ``dbnet-mm detect``.
        device: by default the GPU, if there is one.
        precision: the number format. 'auto' is the fastest for the hardware; or 'bf16', 'fp32'.
        batch_size: images encoded at a time.
        examples: a dataset folder or annotation file, for :meth:`teach_from`.
        options: defaults for every call, which may override them:

            - ``threshold``: the least score; by default the model's own.
            - ``top_k``: at most this many boxes a phrase. Alone, whatever their score.
            - ``nms_iou``: boxes that overlap by more than this are one object; by default
              the model's own value.
            - ``one_label``: give each object its best phrase only.
            - ``not_``: drop what fits this phrase, or one of these, better.
            - ``tiles``: also look at N x N tiles. By default only long photos are tiled; 1 never.
            - ``exclude``: globs of files and folders to leave out.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        examples: PathLike | None = None,
        **options: Any,
    ) -> None:
        self.options = Options(**options)
        self.device = _device(device)
        self.stored = open_model(model)
        self.model = self.stored.for_inference(self.device, precision)
        self.batch_size = batch_size or (1 if self.device.type == "cpu" else 16)
        self.threshold = self.stored.card.detect_threshold
        self._encoding_images = CopyableLock()  # one batch already takes every core
        self._lessons = Lessons(self.model, self.threshold)
        if examples is not None:
            self.teach_from(examples)

    @property
    def classes(self) -> list[str]:
        """What the model was taught, and looks for unless it is given phrases."""
        return list(dict.fromkeys([*self.stored.card.classes, *self._lessons.examples]))

    def teach(self, label: str, images: Images, boxes: Any = None) -> None:
        """Make ``label`` a class, from examples of it. Later calls add to earlier ones.

        Args:
            boxes: (N, 4) for each image; other such things in it may be left out. Without boxes,
                each image is a crop that shows the thing alone.
        """
        self.encode_phrases([label])  # refuses what the model cannot read
        jobs = _jobs(inputs.expand_images(images, self.options.exclude), [], boxes)
        photos = ((self.decode(job.source), job.boxes) for job in jobs)
        self._learn(
            shown_crop(photo, label) if own is None else shown_boxes(photo, own, label)
            for photo, own in photos
            if own is None or len(own)
        )

    def teach_from(self, source: PathLike | PhraseTable) -> None:
        """:meth:`teach` each label of a dataset folder or annotation file, from all its boxes."""
        table = source if isinstance(source, PhraseTable) else open_table(source)
        self.model.require_readable(list(table.phrases))
        self._learn(shown_in(table, _LEAST_DECODED_SIDE * (self.options.tiles or 1)))
        shown = table.image_digests[table.object_rows(table.split_images("all"))[1]]
        self._lessons.digests = np.union1d(self._lessons.digests, shown)

    def _encode_example(self, shown: Shown) -> tuple[Sequence[str], Tensor, Regions]:
        """The labels, their features (E, D), and the photo's regions."""
        pathway = self.model.region_pathway
        if isinstance(pathway, ConvRegionPathway):  # it describes any box exactly
            given = self.encode_photos([shown.photo], [shown.boxes])
            regions = given if pathway.needs_boxes else self.encode_photos([shown.photo])
            return shown.labels, given.features[0], regions
        regions = self.encode_photos([shown.photo])
        boxes = regions.boxes.new_tensor(shown.boxes)[None]
        nearest = nearest_boxes(boxes, regions.boxes * regions.valid[..., None])
        return shown.labels, regions.features[0, nearest[0]], regions

    def _learn(self, photos: Iterable[Shown]) -> None:
        """All of the examples are learned or, if one fails, none."""
        self.model.require_linear("Teaching by example")
        with self._encoding_images:
            lessons = self._lessons.copy()
            self.model.photo_store = self.stored.photo_store(self.model)
            try:
                for shown in photos:
                    lessons.add(*self._encode_example(shown))
            finally:
                self.model.photo_store = None
            if lessons.count == self._lessons.count:
                raise InputError("There is no example: give at least one box in a readable photo.")
            self.model.taught, self._lessons = lessons.classes(), lessons
            self.model.phrase_cache.clear()

    def save(self, folder: PathLike) -> None:
        """Write the model, with what it was taught, as a new model folder."""
        require_new_folder(path := Path(folder).expanduser())
        self._lessons.save(self.stored, self.classes, path)

    def _with(self, **overrides: Any) -> Options:
        return replace(self.options, **{k: v for k, v in overrides.items() if v is not None})

    def decode(self, source: Source, tiles: int | None = None) -> Photo:
        """A large JPEG is decoded only as finely as the model can use."""
        return inputs.decode(source, _LEAST_DECODED_SIDE * (tiles or self.options.tiles or 1))

    def _encode_crops(self, crops: list[np.ndarray], boxes: list[Tensor] | None) -> Regions:
        tensors = [torch.from_numpy(crop).permute(2, 0, 1) for crop in crops]
        with self._encoding_images:
            return self.model.encode_regions(tensors, boxes)

    def _encode_in_tiles(
        self, pixels: np.ndarray, tiles: int | None, boxes: Tensor | None
    ) -> Regions:
        plan = tiling.plan_windows(pixels.shape[1], pixels.shape[0], tiles)
        if len(plan) == 1 or (boxes is not None and not len(boxes)):
            return self._encode_crops([pixels], None if boxes is None else [boxes])
        if boxes is None:
            regions = tiling.encode_tiles(self._encode_crops, pixels, tiles, self.batch_size)
        else:
            regions = tiling.encode_boxes_in_tiles(self._encode_crops, pixels, plan, boxes)
        # "On the left" means of the photo, not of a tile.
        shares = regions.boxes / regions.boxes.new_tensor(pixels.shape[1::-1] * 2)
        return regions._replace(features=self.model.relocate(regions.features, shares))

    @torch.no_grad()
    def encode_photos(
        self,
        photos: Sequence[Photo],
        boxes: Sequence[np.ndarray] | None = None,
        tiles: int | None = None,
    ) -> Regions:
        """:meth:`encode_regions` for decoded photos and checked boxes."""
        pixels, scales = [p.pixels for p in photos], np.stack([p.scale for p in photos])
        tiles = tiles or self.options.tiles
        given = None
        if boxes:
            given = [torch.from_numpy(own * s) for own, s in zip(boxes, scales, strict=True)]
        if all(len(tiling.plan_windows(own.shape[1], len(own), tiles)) == 1 for own in pixels):
            regions = self._encode_crops(pixels, given)
        else:
            parts = [
                self._encode_in_tiles(own, tiles, given[row] if given else None)
                for row, own in enumerate(pixels)
            ]
            regions = Regions.merge(parts, [[place] for place in range(len(parts))])
        if boxes:  # they come back exactly as given
            exact = pad_boxes(list(map(torch.from_numpy, boxes))).xyxy
            return regions._replace(boxes=exact.to(self.device))
        if (scales == 1).all():
            return regions
        sizes = regions.boxes.new_tensor([photo.size for photo in photos])
        enlarged = regions.boxes / regions.boxes.new_tensor(scales)[:, None]
        return regions._replace(boxes=clip_boxes(enlarged, sizes))

    def encode_regions(
        self, images: Images, boxes: Any = None, tiles: int | None = None
    ) -> Regions:
        """Step 1: boxes (B, R, 4) in each image's pixels, features (B, R, D) and a mask (B, R)."""
        options = self._with(tiles=tiles)
        jobs = list(_jobs(inputs.expand_images(images, options.exclude), [], boxes))
        if not jobs:
            raise InputError("There are no images to encode.")
        return self._encode_jobs([self.decode(job.source, tiles) for job in jobs], jobs, tiles)

    def _encode_jobs(self, photos: list[Photo], jobs: list[_Job], tiles: int | None) -> Regions:
        given = [job.boxes for job in jobs if job.boxes is not None]
        return self.encode_photos(photos, given or None, tiles)

    @torch.no_grad()
    def encode_phrases(self, texts: str | Iterable[str]) -> Classifiers:
        """Step 2: weights (T, D) and biases (T,)."""
        phrases = inputs.checked_phrases(texts)
        self.model.require_readable(phrases)
        return self.model.encode_phrases(phrases)

    @torch.no_grad()
    def score(self, regions: Regions, classifiers: Classifiers) -> Tensor:
        """Step 3: logits (B, T, R). Their sigmoid is the probability."""
        return self.model.score(regions, classifiers)

    def select(
        self,
        regions: Regions,
        classifiers: Classifiers,
        threshold: float | None = None,
        top_k: int | None = None,
        **options: Any,
    ) -> list[Selection]:
        """Step 3 with NMS and the cut: each image's phrase indices, region indices and scores."""
        asked = self._with(threshold=threshold, top_k=top_k, **options)
        return self.select_against(regions, classifiers, self.encode_rivals(asked), asked)

    def encode_rivals(self, options: Options) -> Classifiers | None:
        """The classifiers of the phrases to exclude, if there are any."""
        return self.encode_phrases(options.not_) if options.not_ else None

    @torch.no_grad()
    def select_against(
        self,
        regions: Regions,
        classifiers: Classifiers,
        rivals: Classifiers | None,
        options: Options,
    ) -> list[Selection]:
        """:meth:`select`, where the phrases of ``options.not_`` are encoded as ``rivals``."""
        nms_iou = self.stored.card.nms_iou if options.nms_iou is None else options.nms_iou
        least = options.least_score(self.threshold)
        if not (options.one_label or rivals):
            return self.model.select(regions, classifiers, nms_iou, least, options.top_k)
        # The best K are counted after the contest, so that losers leave no gaps.
        selections = self.model.select(regions, classifiers, nms_iou, least, None)
        rival_scores = self.score(regions, rivals).sigmoid() if rivals else None
        for image, (found, boxes) in enumerate(zip(selections, regions.boxes, strict=True)):
            if rival_scores is not None:
                found = rivalry.drop_outscored(found, boxes, rival_scores[image].amax(0), nms_iou)
            if options.one_label:
                found = rivalry.keep_best_phrase(found, boxes, nms_iou)
            selections[image] = rivalry.keep_top_k(found, options.top_k) if options.top_k else found
        return selections

    def outcomes(
        self,
        sources: Iterable[Source],
        texts: Any,
        options: Options,
        boxes: Any = None,
        full_size: bool = False,
    ) -> Iterator[tuple[Result, Photo] | ImageError]:
        """Each image's result with its photo, or its error. ``sources`` is read as needed."""
        if texts is None and not self.classes:
            raise InputError(f"{self.stored.name} was taught no classes, so give it phrases.")
        phrases: list = inputs.phrases_per_image(self.classes if texts is None else texts)
        is_shared = not (phrases and isinstance(phrases[0], list))
        for asked in [phrases] if is_shared else phrases:
            if len(asked) == 1 and asked[0] not in self.classes:
                inputs.refuse_list(asked[0], "Pass a list of strings, or one phrase a line.")
        shared = self.encode_phrases(phrases) if is_shared else None
        rivals = self.encode_rivals(options)

        def load(job: _Job) -> Photo:
            return (
                inputs.decode(job.source) if full_size else self.decode(job.source, options.tiles)
            )

        def find(photos: list[Photo], jobs: list[_Job]) -> list[list[Detection]]:
            regions = self._encode_jobs(photos, jobs, options.tiles)
            found: list[list[Detection]] = []
            for asked, run in groupby(job.phrases for job in jobs):
                rows = slice(len(found), len(found) + len(list(run)))
                own = Regions(*(column[rows] for column in regions))
                classifiers = shared or self.encode_phrases(asked)
                selections = self.select_against(own, classifiers, rivals, options)
                found += as_detections(own, selections, asked)
            return found

        for outcome in map_batches(load, find, _jobs(sources, phrases, boxes), self.batch_size):
            if isinstance(outcome, ImageError):
                yield outcome
            else:
                photo, found = outcome
                width, height = photo.size
                yield Result(image=photo.path, width=width, height=height, detections=found), photo

    def _outcomes_of(
        self, images: Images, texts: Any, options: Options, boxes: Any, full_size: bool
    ) -> Iterator[tuple[Result, Photo] | ImageError]:
        """Opens folders, and warns of the photos that were left out."""
        skipped: Counter[str] = Counter()
        sources = inputs.expand_images(images, options.exclude, skipped)
        for outcome in self.outcomes(sources, texts, options, boxes, full_size):
            if not isinstance(outcome, ImageError):
                skipped[FURTHER_PAGES] += outcome[1].pages - 1
            yield outcome
        if skipped[FURTHER_PAGES] or skipped[RAW_FILES]:
            warnings.warn(describe_skipped(skipped), stacklevel=3)

    def stream(
        self,
        images: Images,
        texts: Any = None,
        threshold: float | None = None,
        top_k: int | None = None,
        boxes: Any = None,
        **options: Any,
    ) -> Iterator[tuple[Result, np.ndarray] | ImageError]:
        """As :meth:`__call__`, in constant memory: each result with its pixels, or the error.

        The pixels are at full size, so that the boxes can be cut out of them.
        """
        asked = self._with(threshold=threshold, top_k=top_k, **options)
        for outcome in self._outcomes_of(images, texts, asked, boxes, full_size=True):
            yield outcome if isinstance(outcome, ImageError) else (outcome[0], outcome[1].pixels)

    def __call__(
        self,
        images: Images,
        texts: Any = None,
        threshold: float | None = None,
        top_k: int | None = None,
        boxes: Any = None,
        **options: Any,
    ) -> list[Result]:
        """One result for each image.

        Args:
            images: a path, a folder, a file's bytes, an open file, an RGB array or tensor, or a
                PIL image; or any iterable of those.
            texts: a phrase or a list of phrases, or one list for each image. By default, the
                model's ``classes``.
            boxes: your own (N, 4) boxes to choose among, or one such array for each image.
            threshold, top_k, options: as for the constructor.

        A lone image that cannot be read raises. Among several, it warns and its result has
        ``error``.
        """
        asked = self._with(threshold=threshold, top_k=top_k, **options)
        results = []
        for outcome in self._outcomes_of(images, texts, asked, boxes, full_size=False):
            if not isinstance(outcome, ImageError):
                results.append(outcome[0])
                continue
            if inputs.is_single_image(images):
                raise outcome
            warnings.warn(str(outcome), stacklevel=2)
            name, cause = outcome.name, outcome.cause
            results.append(Result(image=name, width=0, height=0, detections=[], error=cause))
        return results
