"""Readying a run that teaches classes on top of published towers."""

import tempfile
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.engine.feature_cache import RegionCacheHook
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.provenance import model_config
from dbnet_mm.models import DBNetDetector, RegionAdapter
from dbnet_mm.models import samples as unpack
from dbnet_mm.models.regions.refiner import PixelRefiner
from dbnet_mm.storage.model_folder import ModelCard, StoredModel
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress

_MEASURED_PHOTOS = 50


def _standardize(
    adapter: RegionAdapter, detector: DBNetDetector, dataset: VisualGenomePhraseDataset
) -> None:
    rows = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _MEASURED_PHOTOS).astype(int)):
        item = dataset[int(index), 0]
        batch: Any = {key: [value] for key, value in item.items()}
        inputs, samples = detector.data_preprocessor(batch).values()
        regions = detector.unadapted_regions(inputs, samples)
        sizes = unpack.sizes_of(inputs, samples).to(detector.device)
        rows.append(adapter.inputs(regions, sizes)[regions.valid])
    adapter.standardize(torch.cat(rows))


def _store_pixels(refiner: PixelRefiner, dataset: VisualGenomePhraseDataset, folder: str) -> None:
    """Shrink the photos once, into a temporary file, so that no step has to decode any."""
    side, indices = refiner.photo_side, range(len(dataset))
    images = progress(prefetch(dataset.load_image, indices), "Shrinking photos", len(indices))
    with tempfile.TemporaryFile(dir=folder) as file:
        for image in images:
            if isinstance(image, ImageError):  # encoding it will report that
                image = np.zeros((side, side, 3), np.uint8)
            shrunk = refiner.shrink(torch.from_numpy(image).permute(2, 0, 1)).byte()
            file.write(shrunk.flip(0).permute(1, 2, 0).numpy().tobytes())  # BGR, as mmdet has it
        file.flush()
        pixels = np.memmap(file, np.uint8, "r+", shape=(len(indices), side, side, 3))
    dataset.stored_pixels = list(pixels)


@HOOKS.register_module()
class TeachingHook(Hook):
    """Prepares ``model.taught`` and ``model.adapter``.

    It also has the borrowed parts keep what they encode in the user's cache.
    """

    priority = "HIGH"  # before any photo is encoded

    def before_train(self, runner: Runner) -> None:
        detector = detector_of(runner).eval()
        StoredModel("", ModelCard(model_config(runner)), None).attach_disk_caches(detector)
        if detector.taught:
            if not detector.text_encoder.is_frozen:
                raise InputError("model.taught needs 'text_encoder' in model.frozen or borrowed.")
            detector.taught.read_names(detector.text_encoder)
        is_cached = any(isinstance(hook, RegionCacheHook) for hook in runner.hooks)
        if is_cached and detector.adapter and detector.adapter.refiner:
            loops: list[Any] = [loop for loop in (runner.train_loop, runner.val_loop) if loop]
            for loop in loops:
                _store_pixels(detector.adapter.refiner, loop.dataloader.dataset, runner.work_dir)

    @torch.no_grad()
    def before_train_epoch(self, runner: Runner) -> None:
        detector = detector_of(runner).eval()
        if detector.adapter and not detector.adapter.gain.any():  # loaded weights have theirs
            dataset: Any = runner.train_dataloader.dataset
            _standardize(detector.adapter, detector, dataset)
