"""Encoding each photo once, for training with a frozen region pathway."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object, get_dist_info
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

_GPU_BATCH = 16

# A photo's height and width, its boxes (R, 4) and their features (R, D); or why it has none.
_Encoded = tuple[tuple[int, int], Tensor, Tensor] | str


def _regions_of(
    detector: DBNetDetector, images: list[np.ndarray], boxes: list[Any]
) -> list[tuple[Tensor, Tensor]]:
    """Each image's boxes and features, on the CPU. Boxes that are None ask for its own."""
    pixels = [torch.from_numpy(image).permute(2, 0, 1) for image in images]
    given = None if boxes[0] is None else list(map(torch.tensor, boxes))
    regions = detector.pathway_regions(pixels, given)
    regions = regions._replace(features=regions.features.half()).to(torch.device("cpu"))
    return [(own[valid], features[valid]) for own, features, valid in zip(*regions, strict=True)]


def _encode_batch(
    detector: DBNetDetector,
    dataset: VisualGenomePhraseDataset,
    loaded: dict[int, np.ndarray | ImageError],
    adds_annotated: bool,
) -> dict[int, _Encoded]:
    images = {i: image for i, image in loaded.items() if not isinstance(image, ImageError)}
    encoded: dict[int, _Encoded] = {i: str(loaded[i]) for i in loaded if i not in images}
    if not images:
        return encoded
    shapes = {index: (image.shape[0], image.shape[1]) for index, image in images.items()}
    asked: list[list] = [list(map(dataset.load_proposals, images))]
    if adds_annotated:
        asked.append([dataset.annotations(*pair)["gt_bboxes"] for pair in shapes.items()])
    parts = [_regions_of(detector, list(images.values()), boxes) for boxes in asked]
    for index, *own in zip(images, *parts, strict=True):
        boxes, features = map(torch.cat, zip(*own, strict=True))
        encoded[index] = shapes[index], boxes, features
    return encoded


@torch.no_grad()
def store_regions(
    detector: DBNetDetector, dataset: VisualGenomePhraseDataset, folder: str
) -> RegionStore:
    """All ranks must call it. Each encodes its share of the photos, and stores everyone's."""
    pathway = detector.region_pathway
    # An annotated box takes a stored region's feature. A pathway that pools can store its own.
    is_sampled = not dataset.test_mode and detector.matcher is None
    adds_annotated = is_sampled and isinstance(pathway, ConvRegionPathway)
    store = RegionStore(pathway.out_channels, folder, adds_annotated)

    rank, ranks = get_dist_info()
    own, size = range(rank, len(dataset), ranks), 1 if detector.device.type == "cpu" else _GPU_BATCH
    images = progress(prefetch(dataset.load_image, own, 2 * size), "Encoding photos", len(own))
    loaded = zip(own, images, strict=True)
    for _ in range(0, len(dataset), size * ranks):
        batch = _encode_batch(detector, dataset, dict(islice(loaded, size)), adds_annotated)
        for theirs in all_gather_object(batch):
            for index, encoded in theirs.items():
                if isinstance(encoded, str):
                    store.put_error(index, encoded)
                else:
                    store.put(index, *encoded)
    next(loaded, None)  # ends the progress bar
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
