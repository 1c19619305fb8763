"""Judging a model during training: which of two is better, and what its threshold is.

Held-out photos decide. Where they are too few, a fine-tuned model is judged on its training photos
as well. Those flatter it, but they do show a model that training has damaged, and the scale of its
scores, which fine-tuning moves far from 0.5.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.dist import get_dist_info
from mmengine.runner import Runner

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.evaluation.calibration import Calibration, calibrate_scores, for_probabilities
from dbnet_mm.evaluation.metric import PhraseMetric
from dbnet_mm.evaluation.probabilities import Lines, fit_lines, rescaled
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.models import DBNetDetector
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.progress import progress

# Held-out data is enough to judge by from so many annotated photos and boxes.
ENOUGH_PHOTOS, ENOUGH_BOXES = 5, 20
_MOST_TRAINING_PHOTOS = 200
_TRAINING = "training "  # the prefix of figures on the training photos


@torch.no_grad()
def score_photos(
    model: DBNetDetector, dataset: VisualGenomePhraseDataset, nms_iou: float
) -> Scores:
    """Test, without hooks or a log. All ranks must call it, and all get the figures."""
    metric, (rank, ranks) = PhraseMetric(), get_dist_info()
    metric.dataset_meta = dataset.metainfo
    was_training, test_cfg = model.training, model.test_cfg
    model.eval().test_cfg = test_cfg | {"nms_iou": nms_iou}
    try:
        for index in progress(range(rank, len(dataset), ranks), "Scoring photos"):
            batch = pseudo_collate([dataset[index]])
            metric.process(batch, [sample.to_dict() for sample in model.val_step(batch)])
    finally:
        model.train(was_training).test_cfg = test_cfg
    metric.compute_metrics(metric.results)
    return metric.scores


def _figures(scores: Scores) -> dict[str, float]:
    flat, level = headline(scores), scores.levels[-1]
    names = "coco_AP", "recall@0.5", f"level{level}_mAP@0.5", f"level{level}_gAP@0.5"
    return {name: flat[name] for name in names if name in flat}


def _of_classes(scores: Scores, names: list[str]) -> Scores:
    """Without other classes, if these are there. Their scores will follow the threshold."""
    known = scores.coco.classes if scores.coco else {}
    classes = {name: known[name] for name in names if name in known}
    if not (scores.coco and classes):
        return scores
    return replace(scores, coco=replace(scores.coco, classes=classes))


@dataclass(frozen=True)
class Verdict:
    """One model's scores. Either may be missing."""

    held_out: Scores | None
    training: Scores | None

    @cached_property
    def figures(self) -> dict[str, float]:
        training = _figures(self.training) if self.training else {}
        held_out = _figures(self.held_out) if self.held_out else {}
        return held_out | {_TRAINING + name: value for name, value in training.items()}

    def as_probabilities(self, names: list[str]) -> tuple["Verdict", Lines]:
        """The scores once the classes ``names`` give probabilities, and the lines that do it.

        Only held-out photos tell: a model is rightly sure of those that it was trained on.
        """
        if not (self.held_out and self.held_out.coco):
            return self, {}
        lines = fit_lines(self.held_out.coco, names)
        both = (
            replace(own, coco=rescaled(own.coco, lines)) if own and own.coco else own
            for own in (self.held_out, self.training)
        )
        return Verdict(*both), lines


class Judge:
    """The photos that a run can be judged on.

    Args:
        nms_iou: the NMS that the stored model will use, and so its threshold too.
        may_use_training_photos: the run fine-tunes, so there is something to lose.
    """

    def __init__(self, runner: Runner, nms_iou: float, may_use_training_photos: bool) -> None:
        self.nms_iou = nms_iou
        self.held_out: Any = runner.val_loop and runner.val_loop.dataloader.dataset
        owners = np.zeros(0)
        if self.held_out is not None:
            table, images = self.held_out.table, self.held_out.images
            owners = table.object_rows(images[table.image_readable[images]])[1]
        self.photos, self.boxes = len(np.unique(owners)), len(owners)
        # From 0 to 1: how much the held-out figures count.
        self.trust = min(self.photos / ENOUGH_PHOTOS, self.boxes / ENOUGH_BOXES, 1)
        self.learnt_from: Any = runner.train_dataloader.dataset
        self.training = None
        if self.trust < 1 and may_use_training_photos:
            self.training = self.learnt_from.as_test_set(_MOST_TRAINING_PHOTOS)

    @property
    def has_photos(self) -> bool:
        return self.held_out is not None or self.training is not None

    @property
    def caveat(self) -> str | None:
        """What the user must know when the held-out data is too little."""
        if self.trust == 1 or not self.has_photos:
            return None
        text = (
            f"There is too little data to judge the model. Held out for validation: photos "
            f"{self.photos}, boxes {self.boxes}; it takes {ENOUGH_PHOTOS} and {ENOUGH_BOXES}."
        )
        if self.training is not None:
            text += " The training photos stand in, so expect lower figures on new photos."
        return text

    def verdict(self, model: DBNetDetector, validation: Scores | None = None) -> Verdict:
        """``validation`` holds the validation loop's scores, if it has just run on this model."""
        if validation is None and self.held_out is not None:
            validation = score_photos(model, self.held_out, model.test_cfg["nms_iou"])
        if self.training is None:
            return Verdict(validation, None)
        return Verdict(validation, score_photos(model, self.training, self.nms_iou))

    def advantage(self, new: dict[str, float], old: dict[str, float]) -> float:
        """How much better the ``new`` figures are, as a weighted mean of their gains."""
        # For classes, COCO's AP decides alone: only it rewards boxes that fit more closely.
        names = [name for name in new if name.endswith("coco_AP")] or list(new)
        gains = {name: new[name] - old[name] for name in names if name in old}
        training = [gain for name, gain in gains.items() if name.startswith(_TRAINING)]
        held_out = [gain for name, gain in gains.items() if not name.startswith(_TRAINING)]
        if not (training and held_out):
            return fmean(training or held_out or [0])
        return self.trust * fmean(held_out) + (1 - self.trust) * fmean(training)

    def calibrate(
        self, model: DBNetDetector, verdict: Verdict, target_precision: float | None
    ) -> tuple[Calibration, Scores]:
        """The threshold, and the scores that it was chosen on. Raises if it would be unsound."""
        scores = verdict.training or verdict.held_out
        if scores is None:
            raise InputError("There was no validation.")
        if verdict.training is None and self.trust < 1:
            raise InputError("Run `dbnet-mm calibrate` on more photos.")
        # Figures for classes are at the stored NMS already; the others are at the paper's.
        if not (verdict.training or scores.coco or model.test_cfg["nms_iou"] == self.nms_iou):
            scores = score_photos(model, self.held_out, self.nms_iou)
        if model.taught:
            scores = _of_classes(scores, model.taught.names)
        calibration = calibrate_scores(scores, target_precision)
        if model.taught and scores.coco and target_precision is None:
            calibration = for_probabilities(calibration, scores.coco)
        if verdict.training:
            calibration = replace(calibration, goal=f"{calibration.goal} on the training photos")
        return calibration, scores
