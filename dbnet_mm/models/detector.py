"""The detector: it connects a region pathway, a text encoder and a head."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.models import samples as unpack
from dbnet_mm.models.building import build
from dbnet_mm.models.head import DynamicClassifierHead, classify
from dbnet_mm.models.interfaces import RegionPathway, TextEncoder
from dbnet_mm.models.phrases.cache import PhraseCache
from dbnet_mm.models.postprocessing import Selection, select_boxes
from dbnet_mm.models.preprocessing import ImagePreprocessor
from dbnet_mm.models.regions.backbones import ResNetBackbone
from dbnet_mm.models.runtime.precision import PRECISIONS, autocast, store_in_bfloat16, uses_bfloat16
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.boxes import Boxes, clip_boxes, pad_boxes
from dbnet_mm.utils.errors import InputError

_TEST_DEFAULTS = {"nms_iou": 0.3, "score_thr": 0.0, "max_per_phrase": None}
_REHEARSED = 32  # known phrases in each step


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
        train_cfg: configs of the ``assigner`` and the ``sampler``.
        test_cfg: ``nms_iou``, ``score_thr`` and ``max_per_phrase``. By default every box that
            survives NMS at 0.3 is kept, as in the paper.
    """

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
    ) -> None:
        super().__init__()
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}.")
        self.precision = precision
        self.preprocessing: ImagePreprocessor = build(preprocessing)
        self.region_pathway: RegionPathway = build(region_pathway)
        self.text_encoder: TextEncoder = build(text_encoder)
        self.head: DynamicClassifierHead = build(
            head,
            text_channels=self.text_encoder.out_channels,
            region_channels=self.region_pathway.out_channels,
        )
        train_cfg = train_cfg or {}
        self.assigner = build(train_cfg.get("assigner", {"type": "RegionTextAssigner"}), TASK_UTILS)
        self.sampler = build(train_cfg.get("sampler", {"type": "RegionTextSampler"}), TASK_UTILS)
        self.test_cfg: dict[str, Any] = _TEST_DEFAULTS | (test_cfg or {})
        self.frozen = tuple(frozen)
        for name in self.frozen:
            self.get_submodule(name).requires_grad_(False)
        self._classifiers, self._frozen_text = PhraseCache(), PhraseCache()
        self._readable: set[str] = set()
        self.register_load_state_dict_pre_hook(DBNetDetector._forget_phrases)

    def init_weights(self) -> None:
        self.region_pathway.init_weights()
        self.text_encoder.init_weights()

    @property
    def device(self) -> torch.device:
        return self.preprocessing.mean.device

    @cached_property
    def _known_phrases(self) -> Sequence[str]:
        return self.text_encoder.known_phrases() if self.head.retention else ()

    def _autocast(self) -> AbstractContextManager:
        return autocast(self.precision, self.device)

    def _forget_phrases(self, *_: object) -> None:
        self._classifiers.clear()
        self._frozen_text.clear()

    def _apply(self, *args: Any, **kwargs: Any) -> "DBNetDetector":
        self._forget_phrases()  # they would stay on the old device
        return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> "DBNetDetector":
        self._classifiers.clear()
        return super().train(mode)

    def for_inference(self) -> "DBNetDetector":
        """Trade the ability to train or be saved for speed. Call it on the final device."""
        self.eval().requires_grad_(False)
        for module in list(self.modules()):
            if isinstance(module, ResNetBackbone):
                module.fold_norms()
        if uses_bfloat16(self.precision, self.device):
            store_in_bfloat16(self)
        return self

    def encode_regions(
        self, images: Sequence[Tensor], boxes: Sequence[Tensor] | None = None
    ) -> Regions:
        """Step 1, from (3, H, W) uint8 RGB images. Boxes are in each image's own pixels."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, image in enumerate(images):  # padding to a larger image would change features
            groups.setdefault(self.preprocessing.padded_shape(image), []).append(index)
        parts: dict[int, tuple[Tensor, ...]] = {}
        for members in groups.values():
            batch = self.preprocessing([images[i].to(self.device) for i in members])
            given = pad_boxes([boxes[i].to(self.device) for i in members]) if boxes else None
            scaled = Boxes(given.xyxy * batch.scales, given.valid) if given else None
            with self._autocast():
                regions = self.region_pathway(batch, scaled)
            own = clip_boxes(regions.boxes, batch.sizes) / batch.scales
            regions = regions._replace(boxes=given.xyxy if given else own)
            parts.update(zip(members, zip(*regions, strict=True), strict=True))
        if len(groups) == 1:
            return regions
        columns = zip(*(parts[index] for index in range(len(images))), strict=True)
        return Regions(*(pad_sequence(list(column), batch_first=True) for column in columns))

    def _text_vectors(self, phrases: Sequence[str]) -> tuple[Tensor]:
        tokens = self.text_encoder.tokenize(phrases).to(self.device, non_blocking=True)
        return (self.text_encoder(tokens),)

    def _encode_text(self, phrases: Sequence[str]) -> Tensor:
        if self.training and "text_encoder" in self.frozen:
            return self._frozen_text.get(phrases, self._text_vectors)[0]
        return self._text_vectors(phrases)[0]

    def _generate(self, phrases: Sequence[str]) -> Classifiers:
        with self._autocast():
            return self.head(self._encode_text(phrases))

    def encode_phrases(self, phrases: Sequence[str]) -> Classifiers:
        """Step 2. In evaluation mode each distinct phrase is encoded once, and remembered."""
        if not phrases:
            weights = torch.zeros(0, self.region_pathway.out_channels, device=self.device)
            return Classifiers(weights, weights[:, 0])
        if self.training:
            return self._generate(phrases)
        return Classifiers(*self._classifiers.get(phrases, self._generate))

    def score(self, regions: Regions, classifiers: Classifiers) -> Tensor:
        """Step 3: logits (B, T, R), with minus infinity at padding."""
        logits = classify(classifiers, regions.features)
        return logits.masked_fill(~regions.valid[:, None], -torch.inf)

    def select(
        self,
        regions: Regions,
        classifiers: Classifiers,
        nms_iou: float,
        threshold: float = 0.0,
        top_k: int | None = None,
    ) -> list[Selection]:
        """Step 3, then NMS and the cut for each phrase on its own: one selection an image."""
        return select_boxes(regions, classifiers, nms_iou, threshold, top_k)

    def forward(
        self, inputs: Sequence[Tensor], data_samples: unpack.Samples, mode: str = "tensor"
    ) -> Any:
        """mmdet's entry point, with (3, H, W) uint8 BGR images."""
        if mode == "loss":
            return self.loss(inputs, data_samples)
        if mode == "predict":
            return self.predict(inputs, data_samples)
        return self.score(
            self._regions_of(inputs, data_samples), self._classifiers_of(data_samples)
        )

    def loss(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> dict[str, Tensor]:
        phrases = self.sampler.sample_phrases([unpack.phrases_of(sample) for sample in samples])
        truths = unpack.truths_of(samples, phrases)
        losses: dict[str, Tensor] = {}
        if stored := unpack.stored_regions_of(samples):
            regions = self.sampler.sample_encoded_regions(stored, truths.objects)
        else:
            images = self.preprocessing(unpack.to_rgb(inputs))
            truths = truths._replace(boxes=truths.boxes * images.scales)
            proposals = None
            if given := unpack.proposals_of(samples):
                boxes, valid = pad_boxes(given)
                proposals = Boxes(boxes * images.scales, valid)
            with self._autocast():
                regions, losses = self.region_pathway.training_regions(
                    images, proposals, truths.objects, self.sampler
                )
        if self._known_phrases:
            drawn = torch.randint(len(self._known_phrases), (_REHEARSED,)).tolist()
            with self._autocast():
                text = self._encode_text([self._known_phrases[i] for i in drawn])
                losses["loss_retention"] = self.head.retention_loss(text, regions)
        classifiers = self._generate(phrases.texts)
        # METEOR runs on the CPU, and by now a GPU has its work queued.
        labels = self.assigner.assign(Boxes(regions.boxes, regions.valid), truths, phrases)
        return self.head.losses(classifiers, regions, labels, phrases) | losses

    def _regions_of(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> Regions:
        stored = unpack.stored_regions_of(samples)
        return stored or self.encode_regions(unpack.to_rgb(inputs), unpack.proposals_of(samples))

    def _classifiers_of(self, samples: unpack.Samples) -> Classifiers:
        """Each image's own phrases, padded with classifiers that accept nothing."""
        texts = [unpack.phrases_of(sample) for sample in samples]
        for sample, phrases in zip(samples, texts, strict=True):
            if "queries" not in sample:  # a dataset counts such phrases in its report instead
                self.require_readable(phrases)
        weights, biases = self.encode_phrases([phrase for phrases in texts for phrase in phrases])
        counts = list(map(len, texts))
        return Classifiers(
            pad_sequence(list(weights.split(counts)), batch_first=True),
            pad_sequence(list(biases.split(counts)), batch_first=True, padding_value=-torch.inf),
        )

    def require_readable(self, phrases: Sequence[str]) -> None:
        """Refuse phrases whose score would stand for only a part of them."""
        if new := [phrase for phrase in phrases if phrase not in self._readable]:
            self.text_encoder.refuse_unreadable(new)
            self._readable = set(phrases)

    @torch.no_grad()
    def predict(self, inputs: Sequence[Tensor], samples: unpack.Samples) -> unpack.Samples:
        """Sets ``pred_instances``: ``bboxes``, ``scores``, ``labels`` and ``label_names``."""
        regions, cfg = self._regions_of(inputs, samples), self.test_cfg
        scales = [list(sample.get("scale_factor", (1, 1))) * 2 for sample in samples]
        boxes = regions.boxes / regions.boxes.new_tensor(scales)[:, None]
        if "proposals" not in samples[0]:
            boxes = clip_boxes(boxes, boxes.new_tensor([s.ori_shape[1::-1] for s in samples]))
        selections = select_boxes(
            regions._replace(boxes=boxes),
            self._classifiers_of(samples),
            cfg["nms_iou"],
            cfg["score_thr"],
            cfg["max_per_phrase"],
        )
        for sample, image_boxes, found in zip(samples, boxes, selections, strict=True):
            names = np.array(unpack.phrases_of(sample), object)[found.phrases.cpu().numpy()]
            sample.pred_instances = InstanceData(
                bboxes=image_boxes[found.regions],
                scores=found.scores,
                labels=found.phrases,
                label_names=names.tolist(),
            )
        return samples
