"""Pipeline steps. Resizing and normalizing belong to the model, so every interface shares them."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dbnet_mm.text.normalize import words_of

_SIDED = frozenset(("left", "right", "leftmost", "rightmost", "lefthand", "righthand"))


@TRANSFORMS.register_module()
class PhraseSafeFlip(BaseTransform):
    """Mirror an image with probability ``prob``, unless a phrase of it says left or right."""

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = prob

    def transform(self, results: dict) -> dict:
        if np.random.default_rng(results.get("seed")).random() >= self.prob:
            return results
        if not _SIDED.isdisjoint(words_of(" ".join(results["text"]))):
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
        *("img_id", "img_path", "ori_shape", "scale_factor", "text", "custom_entities"),
        *("queries", "image_error"),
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
