"""Testing photos of one shape together. Only those share a pass through the network."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.evaluation.metric import PhraseMetric


@HOOKS.register_module()
class ShapeOrderHook(Hook):
    """On a GPU, has each rank take its test and validation photos from narrowest to widest.

    The figures and result files stay as they were. Another metric may rely on the dataset's order,
    as ``--out`` does, so with one nothing is changed.
    """

    def _reorder(self, runner: Runner, loop: Any) -> None:
        detector, dataset = detector_of(runner), loop.dataloader.dataset
        batches = loop.dataloader.batch_sampler
        if (
            detector.device.type != "cpu"
            and not detector.preprocessing.square
            and isinstance(dataset, VisualGenomePhraseDataset)
            and dataset.stored_regions is None
            and type(getattr(batches, "sampler", None)) is DefaultSampler
            and all(isinstance(metric, PhraseMetric) for metric in loop.evaluator.metrics)
        ):
            batches.sampler = sorted(batches.sampler, key=dataset.aspect_ratio)

    def before_val_epoch(self, runner: Runner) -> None:
        self._reorder(runner, runner.val_loop)

    def before_test_epoch(self, runner: Runner) -> None:
        self._reorder(runner, runner.test_loop)
