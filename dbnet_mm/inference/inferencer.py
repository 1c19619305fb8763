"""Finding phrases in images, from Python."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.inference import inputs
from dbnet_mm.inference.inputs import ImageLike
from dbnet_mm.models.postprocessing import Selection
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.images import ImageError
from dbnet_mm.utils.prefetch import prefetch

_UNCALIBRATED_THRESHOLD = 0.5

Images = ImageLike | Iterable[ImageLike]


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


class PhraseInferencer:
    """Finds phrases in images.

    Args:
        model: a model folder, a work folder, a checkpoint, or an OWL-ViT by Hugging Face name or
            folder. The default is ``google/owlvit-base-patch32``.
        device: by default the GPU, if there is one.
        precision: 'auto' is bfloat16 where the hardware gains from it; or 'bf16', 'fp32'.
        batch_size: images encoded at a time.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.device = _device(device)
        self.stored = open_model(model)
        self.model = self.stored.build(precision=precision).to(self.device).for_inference()
        self.batch_size = batch_size or (1 if self.device.type == "cpu" else 16)
        threshold = self.stored.card.threshold
        self.threshold = _UNCALIBRATED_THRESHOLD if threshold is None else threshold

    @torch.no_grad()
    def encode_pixels(
        self, pixels: Sequence[np.ndarray], boxes: Sequence[np.ndarray] | None = None
    ) -> Regions:
        """:meth:`encode_regions` for decoded (H, W, 3) uint8 RGB arrays and checked boxes."""
        tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in pixels]
        if boxes is not None:
            return self.model.encode_regions(tensors, list(map(torch.from_numpy, boxes)))
        return self.model.encode_regions(tensors)

    def encode_regions(self, images: Images, boxes: Any = None) -> Regions:
        """Step 1: boxes (B, R, 4) in each image's pixels, features (B, R, D) and a mask (B, R)."""
        pixels = list(map(inputs.pixels_of, inputs.expand_images(images)))
        given = None if boxes is None else inputs.checked_boxes(boxes, len(pixels))
        return self.encode_pixels(pixels, given)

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

    def _cut(self, threshold: float | None, top_k: int | None) -> float:
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, not {top_k}.")
        if threshold is None:
            return 0.0 if top_k else self.threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a probability from 0 to 1, not {threshold}.")
        return threshold

    @torch.no_grad()
    def select(
        self,
        regions: Regions,
        classifiers: Classifiers,
        threshold: float | None = None,
        top_k: int | None = None,
    ) -> list[Selection]:
        """Step 3 with NMS and the cut: each image's phrase indices, region indices and scores."""
        nms_iou = self.model.test_cfg["nms_iou"]
        return self.model.select(regions, classifiers, nms_iou, self._cut(threshold, top_k), top_k)

    def _results(
        self,
        batch: dict[int, np.ndarray],
        boxes: list[np.ndarray] | None,
        texts: Sequence[str],
        select: Callable[[Regions], list[Selection]],
    ) -> dict[int, list[Detection]]:
        if not batch:
            return {}
        regions = self.encode_pixels(list(batch.values()), boxes and [boxes[i] for i in batch])
        return dict(zip(batch, as_detections(regions, select(regions), texts), strict=True))

    def stream(
        self,
        images: Images,
        texts: Any,
        threshold: float | None = None,
        top_k: int | None = None,
        boxes: Any = None,
    ) -> Iterator[tuple[Result, np.ndarray] | ImageError]:
        """As :meth:`__call__`, in constant memory: each result with its pixels, or the error."""
        items = inputs.expand_images(images)
        phrases = inputs.phrases_per_image(texts, len(items))
        given = None if boxes is None else inputs.checked_boxes(boxes, len(items))
        self._cut(threshold, top_k)
        loaded = enumerate(prefetch(inputs.pixels_of, items, 2 * self.batch_size))
        for asked, run in groupby(loaded, key=lambda pair: phrases[pair[0]]):
            classifiers = self.encode_phrases(asked)
            select = partial(self.select, classifiers=classifiers, threshold=threshold, top_k=top_k)
            while batch := dict(islice(run, self.batch_size)):  # noqa: B031
                good = {i: p for i, p in batch.items() if not isinstance(p, ImageError)}
                found = self._results(good, given, asked, select)
                for i, pixels in batch.items():
                    if isinstance(pixels, ImageError):
                        yield pixels
                        continue
                    name, (height, width) = inputs.name_of(items[i]), pixels.shape[:2]
                    yield (
                        Result(image=name, width=width, height=height, detections=found[i]),
                        pixels,
                    )

    def __call__(
        self,
        images: Images,
        texts: Any,
        threshold: float | None = None,
        top_k: int | None = None,
        boxes: Any = None,
    ) -> list[Result]:
        """One result for each image.

        Args:
            images: a path, a folder, an RGB array or a PIL image, or a list of those.
            texts: a phrase or a list of phrases, or one list for each image.
            threshold: the least score; by default the model's own.
            top_k: at most this many boxes a phrase. Alone, it gives them whatever their score.
            boxes: your own (N, 4) boxes to choose among, or one such array for each image.

        A lone image that cannot be read raises. Among several, it warns and its result has
        ``error``.
        """
        results = []
        for outcome in self.stream(images, texts, threshold, top_k, boxes):
            if not isinstance(outcome, ImageError):
                results.append(outcome[0])
                continue
            if inputs.is_single_image(images):
                raise outcome
            warnings.warn(str(outcome), stacklevel=2)
            name, cause = outcome.name, outcome.cause
            results.append(Result(image=name, width=0, height=0, detections=[], error=cause))
        return results
