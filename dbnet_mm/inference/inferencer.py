"""Finding phrases in images, from Python.

Shapes: B images, R regions, T phrases, D channels.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.inference import inputs, rivalry
from dbnet_mm.inference.batches import map_batches
from dbnet_mm.inference.encoding import PhotoEncoder
from dbnet_mm.inference.folders import FURTHER_PAGES, RAW_FILES, describe_skipped
from dbnet_mm.inference.inputs import Images, Job, Source
from dbnet_mm.inference.options import Options
from dbnet_mm.inference.teacher import Teacher
from dbnet_mm.models.postprocessing import Cut, Selection
from dbnet_mm.models.runtime.jpeg import can_decode_on
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.images import ImageError, Photo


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


def as_detections(boxes: Tensor, found: Selection, texts: Sequence[str]) -> list[Detection]:
    """What was ``found`` among one image's ``boxes`` (R, 4)."""
    corners = boxes.tolist()
    return [
        {"phrase": texts[phrase], "box": list(corners[region]), "score": score}
        for phrase, region, score in zip(*(column.tolist() for column in found), strict=True)
    ]


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The device {name!r} cannot be used: {cause}") from None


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
        self._encoder = PhotoEncoder(self.model, self.batch_size)
        self._teacher = Teacher(self.stored, self._encoder)
        if examples is not None:
            self.teach_from(examples)

    def compile(self) -> "PhraseInferencer":
        """Take the tuned path, which repays its slow start in a long run. See docs/gpu.md."""
        self.model.compile_towers()
        self._encoder.decodes_on_device = can_decode_on(self.device)
        return self

    @property
    def classes(self) -> list[str]:
        """What the model was taught, and looks for unless it is given phrases."""
        return self._teacher.classes

    def teach(self, label: str, images: Images, boxes: Any = None) -> None:
        """Make ``label`` a class, from examples of it. Later calls add to earlier ones.

        Args:
            boxes: (N, 4) for each image; other such things in it may be left out. Without boxes,
                each image is a crop that shows the thing alone.
        """
        self.encode_phrases([label])  # refuses what the model cannot read
        jobs = inputs.jobs(inputs.expand_images(images, self.options.exclude), [], boxes)
        self._teacher.teach(label, jobs, self.options.tiles)

    def teach_from(self, source: PathLike | PhraseTable) -> None:
        """:meth:`teach` each label of a dataset folder or annotation file, from all its boxes."""
        self._teacher.teach_from(source, self.options.tiles)

    def save(self, folder: PathLike) -> None:
        """Write the model, with what it was taught, as a new model folder."""
        self._teacher.save(folder)

    def _with(self, **overrides: Any) -> Options:
        return replace(self.options, **{k: v for k, v in overrides.items() if v is not None})

    def decode(self, source: Source, tiles: int | None = None) -> Photo:
        """A large JPEG is decoded only as finely as the model can use."""
        return self._encoder.decode(source, tiles or self.options.tiles)

    def load(self, source: Source, tiles: int | None = None) -> Photo:
        """As :meth:`decode`, but after :meth:`compile` the pixels may be a tensor on the GPU."""
        return self._encoder.load(source, tiles or self.options.tiles)

    def encode_photos(
        self,
        photos: Sequence[Photo],
        boxes: Sequence[np.ndarray] | None = None,
        tiles: int | None = None,
    ) -> Regions:
        """:meth:`encode_regions` for decoded photos and checked boxes."""
        return self._encoder.encode(photos, boxes, tiles or self.options.tiles)

    def encode_regions(
        self, images: Images, boxes: Any = None, tiles: int | None = None
    ) -> Regions:
        """Step 1: boxes (B, R, 4) in each image's pixels, features (B, R, D) and a mask (B, R)."""
        options = self._with(tiles=tiles)
        jobs = list(inputs.jobs(inputs.expand_images(images, options.exclude), [], boxes))
        if not jobs:
            raise InputError("There are no images to encode.")
        return self._encode_jobs([self.load(job.source, tiles) for job in jobs], jobs, tiles)

    def _encode_jobs(self, photos: list[Photo], jobs: list[Job], tiles: int | None) -> Regions:
        given = [job.boxes for job in jobs if job.boxes is not None]
        return self.encode_photos(photos, given or None, tiles)

    @torch.no_grad()
    def encode_phrases(self, texts: str | Iterable[str]) -> Classifiers:
        """Step 2: weights (T, D) and biases (T,)."""
        phrases = inputs.checked_phrases(texts)
        self.model.require_readable(phrases)
        return self.model.encode_phrases(phrases)

    @torch.no_grad()
    def _encode_phrases_of_each(self, texts: list[list[str]]) -> list[Classifiers]:
        for phrases in texts:
            self.model.require_readable(phrases)
        return self.model.encode_phrases_of_each(texts)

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
        """Step 3 with NMS and the cut: each image's phrase indices, region indices and scores.

        They are on the CPU, whatever the device.
        """
        asked = self._with(threshold=threshold, top_k=top_k, **options)
        return self.select_against(regions, classifiers, self.encode_rivals(asked), asked)

    def encode_rivals(self, options: Options) -> Classifiers | None:
        """The classifiers of the phrases to exclude, if there are any."""
        return self.encode_phrases(options.not_) if options.not_ else None

    def select_against(
        self,
        regions: Regions,
        classifiers: Classifiers,
        rivals: Classifiers | None,
        options: Options,
    ) -> list[Selection]:
        """:meth:`select`, where the phrases of ``options.not_`` are encoded as ``rivals``."""
        return self._select(regions, classifiers, rivals, options)[1]

    @torch.no_grad()
    def _select(
        self,
        regions: Regions,
        classifiers: Classifiers | list[Classifiers],
        rivals: Classifiers | None,
        options: Options,
    ) -> tuple[Tensor, list[Selection]]:
        """The boxes on the CPU, and the selections. A list has each image's own classifiers."""
        nms_iou = self.stored.card.nms_iou if options.nms_iou is None else options.nms_iou
        # The best K are counted after any contest, so that losers leave no gaps.
        has_contest = options.one_label or rivals
        least = options.least_score(self.threshold)
        cut = Cut(nms_iou, least, None if has_contest else options.top_k)
        all_boxes, (selections,) = self.model.select_by_cuts(regions, classifiers, [cut])
        if not has_contest:
            return all_boxes, selections
        rival_scores = self.score(regions, rivals).amax(1).sigmoid().cpu() if rivals else None
        for image, (found, boxes) in enumerate(zip(selections, all_boxes, strict=True)):
            if rival_scores is not None:
                found = rivalry.drop_outscored(found, boxes, rival_scores[image], nms_iou)
            if options.one_label:
                found = rivalry.keep_best_phrase(found, boxes, nms_iou)
            selections[image] = rivalry.keep_top_k(found, options.top_k) if options.top_k else found
        return all_boxes, selections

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

        def load(job: Job) -> Photo:
            return inputs.decode(job.source) if full_size else self.load(job.source, options.tiles)

        def find(photos: list[Photo], jobs: list[Job]) -> list[list[Detection]]:
            regions = self._encode_jobs(photos, jobs, options.tiles)
            texts = [job.phrases for job in jobs]
            classifiers = shared or self._encode_phrases_of_each(texts)
            all_boxes, selections = self._select(regions, classifiers, rivals, options)
            return list(map(as_detections, all_boxes, selections, texts))

        jobs = inputs.jobs(sources, phrases, boxes)
        for outcome in map_batches(load, find, jobs, self.batch_size):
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
