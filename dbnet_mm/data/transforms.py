"""Pipeline steps, and running them beside mmdet's.

The model normalizes, and resizes whatever the pipeline has not, so every interface shares that.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dbnet_mm.text.normalize import words_of

SIDED_WORDS = frozenset(("left", "right", "leftmost", "rightmost", "lefthand", "righthand"))
_DONE_BY_THE_DATASET = ("LoadImageFromFile", "LoadAnnotations", "LoadProposals")
_BOX_KEYS = ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags")
_PROPOSAL_LABEL = -1


@TRANSFORMS.register_module()
class PhraseSafeFlip(BaseTransform):
    """Mirror an image with probability ``prob``, unless a phrase of it says left or right."""

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = prob

    def transform(self, results: dict) -> dict:
        if np.random.default_rng(results.get("seed")).random() >= self.prob:
            return results
        if not SIDED_WORDS.isdisjoint(words_of(" ".join(results["text"]))):
            return results
        results["img"] = results["img"][:, ::-1]
        width = results["img"].shape[1]
        for key in ("gt_bboxes", "proposals"):
            if key in results:
                mirrored = results[key][:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
                results[key] = mirrored.astype(np.float32)
        return results


@TRANSFORMS.register_module()
class PackPhraseInputs(BaseTransform):
    """Like mmdet's ``PackDetInputs``, with the phrases and without reordering the pixels."""

    META_KEYS = (
        *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
        *("text", "custom_entities", "queries", "image_error"),
    )

    def transform(self, results: dict) -> dict:
        sample = DetDataSample(metainfo={k: results[k] for k in self.META_KEYS if k in results})
        if "gt_bboxes" in results:
            truths = InstanceData(
                bboxes=torch.as_tensor(results["gt_bboxes"]),
                labels=torch.as_tensor(results["gt_bboxes_labels"]),
            )
            crowd = torch.as_tensor(results["gt_ignore_flags"])
            sample.gt_instances, sample.ignored_instances = truths[~crowd], truths[crowd]
        if "proposals" in results:
            sample.proposals = InstanceData(bboxes=torch.as_tensor(results["proposals"]))
        if "regions" in results:
            boxes, features = results["regions"]
            sample.regions = InstanceData(bboxes=boxes, features=features)
        image = torch.from_numpy(np.ascontiguousarray(results["img"]))
        return {"inputs": image.permute(2, 0, 1), "data_samples": sample}


def build_pipeline(steps: Sequence[dict | Callable]) -> list[Callable]:
    return [
        step if callable(step) else TRANSFORMS.build(step)
        for step in steps
        if callable(step) or not any(name in str(step["type"]) for name in _DONE_BY_THE_DATASET)
    ]


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """mmdet's steps draw from the global generators. Seed those for one sample."""
    states = random.getstate(), np.random.get_state()
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _with_proposals(step: Callable, results: dict) -> dict | None:
    """Run a step that moves only annotated boxes, with the proposals among them."""
    proposals, is_annotated = results.pop("proposals"), "gt_bboxes" in results
    count = len(proposals)
    columns = proposals, np.full(count, _PROPOSAL_LABEL), np.zeros(count, bool)
    for key, column in zip(_BOX_KEYS, columns, strict=True):
        results[key] = np.concatenate([results.get(key, column[:0]), column])
    if (results := step(results)) is None:
        return None
    is_proposal = results["gt_bboxes_labels"] == _PROPOSAL_LABEL
    results["proposals"] = results["gt_bboxes"][is_proposal]
    for key in _BOX_KEYS:
        column = results.pop(key)
        if is_annotated:
            results[key] = column[~is_proposal]
    return results


def run_pipeline(steps: Sequence[Callable], results: dict, seed: int | None) -> Any:
    """The same seed gives the same sample in any worker. Returns None if a step drops it."""
    knows_proposals = "PhraseSafeFlip", "PackPhraseInputs", "PackDetInputs", "ProposalBroadcaster"
    sample: Any = results | {"seed": seed}
    with _seeded(seed):
        for step in steps:
            if "proposals" in sample and type(step).__name__ not in knows_proposals:
                sample = _with_proposals(step, sample)
            else:
                sample = step(sample)
            if sample is None:
                break
    return sample
