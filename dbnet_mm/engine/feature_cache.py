"""Encoding each photo once, for training with a frozen region pathway."""

from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.region_store import RegionStore
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.models import ConvRegionPathway, DBNetDetector
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress


def _encode(
    detector: DBNetDetector, image: np.ndarray, boxes: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """Boxes (R, 4) and features (R, D): of the given boxes, or of the pathway's own."""
    pixels = torch.from_numpy(image).permute(2, 0, 1)
    regions = detector.pathway_regions([pixels], None if boxes is None else [torch.tensor(boxes)])
    return regions.boxes[regions.valid], regions.features[regions.valid]


@torch.no_grad()
def store_regions(
    detector: DBNetDetector, dataset: VisualGenomePhraseDataset, folder: str
) -> RegionStore:
    pathway = detector.region_pathway
    # An annotated box takes a stored region's feature. A pathway that pools can store its own.
    is_sampled = not dataset.test_mode and detector.matcher is None
    adds_annotated = is_sampled and isinstance(pathway, ConvRegionPathway)
    store = RegionStore(pathway.out_channels, folder, adds_annotated)
    indices = range(len(dataset))
    images = progress(prefetch(dataset.load_image, indices), "Encoding photos", len(indices))
    for index, image in zip(indices, images, strict=True):
        if isinstance(image, ImageError):
            store.put_error(index, str(image))
            continue
        shape = image.shape[0], image.shape[1]
        parts = [_encode(detector, image, dataset.load_proposals(index))]
        if adds_annotated:
            parts.append(_encode(detector, image, dataset.annotations(index, shape)["gt_bboxes"]))
        boxes, features = (torch.cat(column) for column in zip(*parts, strict=True))
        store.put(index, shape, boxes, features)
    return store


@HOOKS.register_module()
class RegionCacheHook(Hook):
    """Encodes the training and validation photos into a temporary file in the work folder.

    It works with any region pathway that is wholly frozen. The photos are not augmented.
    """

    def before_train(self, runner: Runner) -> None:
        detector = detector_of(runner)
        if any(parameter.requires_grad for parameter in detector.region_pathway.parameters()):
            raise InputError("RegionCacheHook needs 'region_pathway' in model.frozen.")
        loops: list[Any] = [loop for loop in (runner.train_loop, runner.val_loop) if loop]
        datasets = [loop.dataloader.dataset for loop in loops]
        if any(len(dataset.pipeline) > 1 for dataset in datasets):
            raise InputError("Stored regions cannot be augmented: only pack the inputs.")
        detector.eval()
        for dataset in datasets:
            runner.logger.info(f"Encoding {len(dataset):,} photos once")
            dataset.stored_regions = store_regions(detector, dataset, runner.work_dir)
        # mmengine's own loop has started its workers already, on a dataset without the store.
        if batches := getattr(loops[0], "dataloader_iterator", None):
            loops[0].dataloader_iterator = type(batches)(loops[0].dataloader)
