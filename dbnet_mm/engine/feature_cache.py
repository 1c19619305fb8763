"""Encoding each photo once, for training with a frozen region pathway."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.region_store import RegionStore
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.models import DBNetDetector, OwlViTRegionPathway
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress


@torch.no_grad()
def store_regions(
    detector: DBNetDetector, dataset: VisualGenomePhraseDataset, folder: str
) -> RegionStore | None:
    store = None
    indices = range(len(dataset))
    images = progress(prefetch(dataset.load_image, indices), "Encoding photos", len(indices))
    for index, image in zip(indices, images, strict=True):
        if isinstance(image, ImageError):
            continue  # the dataset reports it when the image's turn comes
        regions = detector.encode_regions([torch.from_numpy(image).permute(2, 0, 1)])
        boxes, features = regions.boxes[0], regions.features[0]
        store = store or RegionStore(len(indices), len(features), features.shape[1], folder)
        store.put(index, (image.shape[0], image.shape[1]), boxes, features)
    return store


@HOOKS.register_module()
class RegionCacheHook(Hook):
    """Encodes the training and validation photos into a temporary file in the work folder."""

    def before_train(self, runner: Runner) -> None:
        detector = detector_of(runner)
        pathway = detector.region_pathway
        if "region_pathway" not in detector.frozen or not isinstance(pathway, OwlViTRegionPathway):
            raise InputError("RegionCacheHook needs a frozen OwlViTRegionPathway.")
        detector.eval()
        loops: list[Any] = [runner.train_loop, runner.val_loop]
        for dataset in (loop.dataloader.dataset for loop in loops if loop is not None):
            if len(dataset.pipeline) > 1:
                raise InputError("Stored regions cannot be augmented: only pack the inputs.")
            runner.logger.info(f"Encoding {len(dataset):,} photos once")
            dataset.stored_regions = store_regions(detector, dataset, runner.work_dir)
