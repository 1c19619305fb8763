"""The detector: it connects a region pathway, a text encoder and a head.

Shapes are named as in ``dbnet_mm.ops``.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import BaseModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.models import samples as unpack
from dbnet_mm.models.borrowing import build_borrowed, leave_out_of_state
from dbnet_mm.models.building import build
from dbnet_mm.models.interfaces import (
    Component,
    EncodedPhrases,
    RegionPathway,
    ScoringHead,
    TextEncoder,
)
from dbnet_mm.models.objective.matched_loss import matched_losses
from dbnet_mm.models.objective.sampled_loss import sampled_losses
from dbnet_mm.models.phrases.cache import CHUNK, PhraseCache
from dbnet_mm.models.phrases.taught import TaughtClasses
from dbnet_mm.models.postprocessing import (
    DETECT_NMS_IOU,
    PAPER_NMS_IOU,
    Cut,
    Selection,
    select_by_cuts,
)
from dbnet_mm.models.preprocessing import BatchOnHost, ImagePreprocessor
from dbnet_mm.models.pretrained import towers_in
from dbnet_mm.models.regions.adapter import RegionAdapter
from dbnet_mm.models.regions.margins import WITHOUT_MARGINS, add_margins
from dbnet_mm.models.regions.store import PhotoStore
from dbnet_mm.models.runtime.compiled import compile_towers
from dbnet_mm.models.runtime.precision import (
    PRECISIONS,
    autocast,
    full_precision,
    store_in_precision,
)
from dbnet_mm.models.structures import ImageBatch, Regions, places_by_key, take_phrases
from dbnet_mm.ops.boxes import Boxes, pad_boxes
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.errors import InputError

_CPU = torch.device("cpu")

TRAIN_DEFAULTS = {
    "assigner": {"type": "RegionTextAssigner"},
    "sampler": {"type": "RegionTextSampler"},
    "matcher": None,
}
TEST_DEFAULTS = {"nms_iou": PAPER_NMS_IOU, "score_thr": 0.0, "max_per_phrase": None}


def _with_defaults(name: str, given: dict | None, defaults: dict) -> dict[str, Any]:
    if unknown := [key for key in given or {} if key not in defaults]:
        raise InputError(f"model.{name} has no {unknown[0]}. It takes {', '.join(defaults)}.")
    return defaults | (given or {})


@MODELS.register_module()
class DBNetDetector(BaseModel):
    """Scores ``w(phrase) . feature(region) + b(phrase)`` in three public steps.

    :meth:`encode_regions` and :meth:`encode_phrases` never see each other's input, and
    :meth:`score` joins them.

    Args:
        preprocessing: config of the ``ImagePreprocessor``.
        region_pathway, text_encoder, head: configs of the three parts.
        frozen: names of submodules that never train, such as 'text_encoder'.
        precision: 'auto' is bfloat16 where the hardware gains from it; or 'bf16', 'fp32'.
        train_cfg: configs of the ``assigner``, the ``sampler`` and any ``matcher``, which
            chooses among the pathway's own regions the one that stands for each annotated box.
        test_cfg: ``nms_iou``, ``score_thr`` and ``max_per_phrase``. By default every box that
            survives NMS at 0.3 is kept, as in the paper.
        init_cfg: as in mmdet.
        backbone: must be empty. Configs have it because mmdet's ``init_detector`` looks for it.
        adapter: config of a ``RegionAdapter`` after the pathway. It needs ``taught`` and a matcher.
        taught: config of the ``TaughtClasses`` after the head.
        borrowed: those of 'region_pathway' and 'text_encoder' that stay as they were published.
            They are frozen, open when first used, and are left out of the saved weights.
    """

    float32_parts = ("adapter",)

    def __init__(
        self,
        preprocessing: dict,
        region_pathway: dict,
        text_encoder: dict,
        head: dict,
        frozen: Sequence[str] = (),
        precision: str = "auto",
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        backbone: dict | None = None,
        adapter: dict | None = None,
        taught: dict | None = None,
        borrowed: Sequence[str] = (),
    ) -> None:
        super().__init__(BatchOnHost(), init_cfg)
        if any(value is not None for value in (backbone or {}).values()):
            raise InputError("The backbone is set as model.region_pathway.backbone.")
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}.")
        self.precision = precision
        self.allows_8_bits = True  # a stored model may forbid them
        self._is_final = False  # its weights will not change or move any more
        self.preprocessing: ImagePreprocessor = build(preprocessing)
        self.preprocessing.is_exact = precision == "fp32"
        self.borrowed = tuple(borrowed)
        leave_out_of_state(self, self.borrowed)
        self.region_pathway: RegionPathway = self._build_part("region_pathway", region_pathway)
        self.text_encoder: TextEncoder = self._build_part("text_encoder", text_encoder)
        self.head: ScoringHead = build(
            head,
            text_channels=self.text_encoder.out_channels,
            region_channels=self.region_pathway.out_channels,
        )
        self.phrase_cache = PhraseCache()
        self.photo_store: PhotoStore | None = None  # set where the same photos will come again

        if adapter and not taught:
            raise InputError("Only taught classes read an adapter's channels: add model.taught.")
        self.out_channels = self.region_pathway.out_channels  # D
        self.adapter: RegionAdapter | None = None
        if adapter:
            self.adapter = build(adapter, region_channels=self.out_channels)
            self.out_channels += self.adapter.out_channels  # type: ignore[union-attr]
        self.taught: TaughtClasses | None = self.build_taught(taught) if taught else None
        for tower in towers_in(self.text_encoder).values() if taught else ():
            tower.not_in_8_bits = ("tower",)  # its rounding would hide the classes' names

        train_cfg = _with_defaults("train_cfg", train_cfg, TRAIN_DEFAULTS)
        self.assigner = build(train_cfg["assigner"], TASK_UTILS)
        self.sampler = build(train_cfg["sampler"], TASK_UTILS)
        self.matcher: Any = train_cfg["matcher"] and build(train_cfg["matcher"], TASK_UTILS)
        self.test_cfg = _with_defaults("test_cfg", test_cfg, TEST_DEFAULTS)
        self.detect_nms_iou = DETECT_NMS_IOU  # a stored model's card has its own

        self.frozen = tuple(frozen)
        for name in self.frozen:
            self.part(name).requires_grad_(False)
        self.text_encoder.is_frozen = "text_encoder" in self.frozen + self.borrowed

    def _build_part(self, name: str, config: dict) -> Any:
        return build_borrowed(config, self.prepare_part) if name in self.borrowed else build(config)

    def build_taught(self, config: dict) -> TaughtClasses:
        """A table of classes that fits this detector."""
        self.require_linear("Teaching classes")
        sizes = {"text_channels": self.text_encoder.out_channels}
        return build(config, region_channels=self.out_channels, **sizes)

    @property
    def device(self) -> torch.device:
        return self.preprocessing.mean.device

    @property
    def _phrase_device(self) -> torch.device:
        return _CPU if self.head.reads_phrases_on_cpu else self.device

    def part(self, name: str) -> torch.nn.Module:
        """The submodule that a config names, such as 'region_pathway.backbone'."""
        try:
            return self.get_submodule(name)
        except AttributeError as error:
            raise InputError(f"The model has no part {name!r}: {error}.") from None

    def autocast(self) -> AbstractContextManager:
        """Within it, the parts compute in the model's number format."""
        return autocast(self.precision, self.device)

    def for_inference(self) -> "DBNetDetector":
        """Trade the ability to train or be saved for speed. Call it on the final device."""
        self.prepare_part(self)
        self._is_final = True
        if self.precision == "fp32" and self.device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # it keeps 10 bits of a convolution's inputs
        return self

    def compile_towers(self) -> None:
        """Run the image towers through ``torch.compile``, and then perhaps as CUDA graphs."""
        compile_towers(self.region_pathway, self.preprocessing.square, may_record=self._is_final)

    def prepare_part(self, part: torch.nn.Module) -> None:
        """:meth:`for_inference` for one part, such as a tower that is opened when first used."""
        part.to(self.device).eval().requires_grad_(False)
        for module in list(part.modules()):
            if isinstance(module, Component):
                module.prepare_for_inference()
        store_in_precision(part, self.precision, self.device, self.allows_8_bits)

    # The three steps

    def encode_regions(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor] | None = None, resize: bool = True
    ) -> Regions:
        """Step 1: each image's regions, in its own pixels.

        Args:
            images: each (3, H, W) uint8 RGB.
            boxes: for each image, the (R, 4) boxes to describe. By default the pathway's own.
            resize: False if a pipeline has given the images their size already.
        """
        regions = self.pathway_regions(images, boxes, resize)
        return self.adapt(regions, unpack.sizes_of(images), bool(boxes), images)

    def pathway_regions(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor] | None = None, resize: bool = True
    ) -> Regions:
        """Step 1 without the adapter."""
        if not (self.photo_store and resize and not boxes):
            return self._encode_images(images, boxes, resize)
        stored = self.photo_store.get(images, lambda new: self._encode_images(new).to(_CPU), _CPU)
        return stored.to(self.device)

    def _encode_images(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor] | None = None, resize: bool = True
    ) -> Regions:
        # Padding changes the features near a border, so only images of one shape go together.
        places = places_by_key(self.preprocessing.padded_shape(image, resize) for image in images)
        groups = [
            self.preprocessing([to_device(images[i], self.device) for i in members], resize)
            for members in places
        ]
        given = [
            pad_boxes([boxes[i] for i in members]).to(self.device) if boxes else None
            for members in places
        ]
        return Regions.merge(self._encode_groups(groups, given), places)

    def _encode_groups(
        self, groups: Sequence[ImageBatch], given: Sequence[Boxes | None]
    ) -> list[Regions]:
        pairs = list(zip(groups, given, strict=True))
        resized = [boxes and batch.to_resized(boxes) for batch, boxes in pairs]
        with self.autocast():
            encoded = self.region_pathway.forward_groups(groups, resized)
        return [
            regions._replace(boxes=boxes.xyxy if boxes else batch.to_original(regions.boxes))
            for regions, (batch, boxes) in zip(encoded, pairs, strict=True)
        ]

    def encode_batch(self, batch: ImageBatch, boxes: Boxes | None = None) -> Regions:
        """The pathway's work. Boxes, in and out, are in the original images' pixels."""
        return self._encode_groups([batch], [boxes])[0]

    def adapt(
        self,
        regions: Regions,
        sizes: Tensor,
        keep_boxes: bool = False,
        images: Sequence[Tensor] = (),
    ) -> Regions:
        """The work of any adapter, and of any margins of taught classes.

        ``sizes`` (B, 2) are the widths and heights. A refiner looks at the RGB ``images``.
        """
        if self.adapter:
            with full_precision(self.device):
                regions = self.adapter(regions, to_device(sizes, self.device), keep_boxes, images)
        if not self.taught or self.taught.margins is None or keep_boxes or WITHOUT_MARGINS.is_on:
            return regions
        with self.autocast():
            classes = self.classifiers_of(self.taught.keys[:, 0])
        logits, sizes = self.score(regions, classes), to_device(sizes, self.device)
        return regions._replace(
            boxes=add_margins(regions.boxes, logits, self.taught.margins, sizes)
        )

    def relocate(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Features (..., D) from a crop, given their boxes as shares of the whole photo."""
        own = self.region_pathway.out_channels
        moved = self.region_pathway.relocate(features[..., :own], boxes)
        return torch.cat([moved, features[..., own:]], -1) if self.adapter else moved

    def classifiers_of(self, text: Tensor) -> EncodedPhrases:
        """Step 2 from the text encoder's vectors (T, C)."""
        return self.taught(text, self.head) if self.taught else self.head(text)

    def encode_phrases_afresh(self, phrases: Sequence[str]) -> EncodedPhrases:
        """Step 2 with the weights as they are now, past the cache."""
        with self.autocast():
            text = self.text_encoder.encode_phrases(phrases, self._phrase_device)
            return self.classifiers_of(text)

    def encode_phrases(self, phrases: Sequence[str]) -> EncodedPhrases:
        """Step 2: a classifier for each phrase. Outside training, each is computed only once."""
        if not phrases:  # no rows, but of the right shapes
            return take_phrases(self.encode_phrases(["nothing"]), slice(0))
        if self.training:
            return self.encode_phrases_afresh(phrases)
        step = self.text_encoder.phrases_at_a_time if self.device.type == "cpu" else CHUNK
        return self.phrase_cache.get(phrases, self.encode_phrases_afresh, self._phrase_device, step)

    def encode_phrases_of_each(self, texts: Sequence[Sequence[str]]) -> list[EncodedPhrases]:
        """Step 2 for each image's own phrases, in one go."""
        encoded = self.encode_phrases([phrase for phrases in texts for phrase in phrases])
        starts = accumulate(map(len, texts), initial=0)
        return [take_phrases(encoded, slice(*rows)) for rows in pairwise(starts)]

    def require_readable(self, phrases: Sequence[str]) -> None:
        """Refuse phrases that the text encoder would read only in part."""
        self.text_encoder.require_readable(phrases)

    def require_linear(self, purpose: str) -> None:
        """Refuse ``purpose``, such as 'An index', unless a phrase is a classifier."""
        if not self.head.is_linear:
            raise InputError(
                f"{purpose} needs a model that turns each phrase into a linear classifier. "
                f"{type(self.head).__name__} must run on every pair of a phrase and a region, so "
                "it can only train, test and detect from phrases."
            )

    def score(self, regions: Regions, classifiers: EncodedPhrases) -> Tensor:
        """Step 3: logits (B, T, R), with minus infinity at padding."""
        padding = torch.where(regions.valid, 0.0, -torch.inf)
        return self.head.score(classifiers, regions) + padding[:, None]

    def select(
        self,
        regions: Regions,
        classifiers: EncodedPhrases,
        nms_iou: float,
        threshold: float = 0.0,
        top_k: int | None = None,
    ) -> list[Selection]:
        """Step 3, then NMS and the cut for each phrase on its own: one selection an image."""
        return self.select_by_cuts(regions, classifiers, [Cut(nms_iou, threshold, top_k)])[1][0]

    def select_by_cuts(
        self, regions: Regions, classifiers: EncodedPhrases | list, cuts: Sequence[Cut]
    ) -> tuple[Tensor, list[list[Selection]]]:
        """The regions' boxes on the CPU, and :meth:`select` for each cut.

        ``classifiers`` are for all images, or a list of each image's own.
        """
        is_shared = not isinstance(classifiers, list)

        def logits_of(rows: slice) -> Tensor:
            if is_shared:
                return self.score(regions, take_phrases(classifiers, rows))
            return self._score_each(regions, classifiers, rows)

        count = max(len(own[0]) for own in ([classifiers] if is_shared else classifiers))
        return select_by_cuts(regions.boxes, logits_of, count, cuts)

    # mmdet's interface

    def forward(
        self, inputs: Sequence[Tensor], data_samples: unpack.Samples, mode: str = "tensor"
    ) -> Any:
        """mmdet's entry point, with (3, H, W) uint8 BGR images. 'tensor' gives the logits."""
        if mode == "loss":
            return self.loss(inputs, data_samples)
        if mode == "predict":
            return self.predict(inputs, data_samples)
        regions = self._test_regions(inputs, data_samples)
        return self._score_each(regions, self._test_phrases(data_samples), slice(None))

    def loss(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> dict[str, Tensor]:
        phrases = self.sampler.sample_phrases([unpack.phrases_of(sample) for sample in samples])
        truths = unpack.truths_of(samples, phrases, self.device)
        losses = matched_losses if self.matcher else sampled_losses
        if not ((work := samples[0].get("phrase_work")) and work.is_for(phrases)):
            return losses(self, inputs, samples, truths, phrases)
        with self.text_encoder.using_tokens(phrases.texts, work.tokens):
            return losses(self, inputs, samples, truths, work.phrases)

    @torch.no_grad()
    def predict(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> unpack.Samples:
        """Sets ``pred_instances``: ``bboxes``, ``scores``, ``labels`` and ``label_names``.

        They are on the CPU. Data with classes also gets ``pred_objects``: the same at ``detect``'s
        NMS, for COCO's AP.
        """
        regions, phrases = self._test_regions(inputs, samples), self._test_phrases(samples)
        cfg = self.test_cfg
        cuts = {"pred_instances": Cut(cfg["nms_iou"], cfg["score_thr"], cfg["max_per_phrase"])}
        if unpack.ask_for_classes(samples):
            cuts["pred_objects"] = Cut(self.detect_nms_iou)
        boxes, by_cut = self.select_by_cuts(regions, phrases, list(cuts.values()))
        for field, selections in zip(cuts, by_cut, strict=True):
            for sample, own, found in zip(samples, boxes, selections, strict=True):
                unpack.set_predictions(sample, field, own, found)
        return samples

    def _test_regions(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> Regions:
        regions, sizes = self.unadapted_regions(inputs, samples), unpack.sizes_of(inputs, samples)
        images = (
            unpack.rgb_images(inputs, self.device) if self.adapter and self.adapter.refiner else ()
        )
        return self.adapt(regions, sizes, "proposals" in samples[0], images)

    def unadapted_regions(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> Regions:
        """:meth:`pathway_regions` for mmdet's samples, which may carry theirs already."""
        if stored := unpack.stored_regions_of(samples, self.device):
            return stored
        # The store knows a photo by its pixels, which it reads on the CPU.
        images = unpack.rgb_images(inputs, _CPU if self.photo_store else self.device)
        proposals = unpack.proposals_of(samples)
        return self.pathway_regions(images, proposals, not unpack.were_resized(samples))

    def _test_phrases(self, samples: unpack.Samples) -> list[EncodedPhrases]:
        texts = [unpack.phrases_of(sample) for sample in samples]
        for sample, phrases in zip(samples, texts, strict=True):
            if "queries" not in sample:  # a dataset counts such phrases in its report instead
                self.require_readable(phrases)
        return self.encode_phrases_of_each(texts)

    def _score_each(
        self, regions: Regions, phrases: Sequence[EncodedPhrases], rows: slice
    ) -> Tensor:
        """Logits (B, t, R) of ``rows`` of each image's own phrases, padded with minus infinity."""
        logits = [
            self.score(regions.of_image(index), take_phrases(own, rows))[0]
            for index, own in enumerate(phrases)
        ]
        return pad_sequence(logits, batch_first=True, padding_value=-torch.inf)
