"""The metric's figures on resampled photos, for bootstrap intervals.

A resample says how many times each photo counts. The ranking of the boxes is the same in all of
them, so it is worked out once: for each true box, how many boxes of each photo stand above it.

P photos, S resamples, H true boxes, T phrases.
"""

from collections.abc import Sequence

import numpy as np

from dbnet_mm.data.tables.queries import LEVELS, in_level
from dbnet_mm.evaluation.matching import DETECTION_IOUS, Matches
from dbnet_mm.evaluation.ranking import Hits, PhraseOrder, count_above, hits_of
from dbnet_mm.evaluation.scoring import LOCALIZATION_IOUS, average_precisions, localization_figures

Figures = dict[str, list[float]]  # each figure's value in every resample


def resamples(photos: int, count: int) -> np.ndarray:
    """(1 + count, P) weights: the photos as they are, then draws that are the same in each call."""
    draws = np.random.default_rng(0).multinomial(photos, np.full(photos, 1 / photos), count)
    return np.vstack([np.ones(photos, int), draws])


def _localization(images: Sequence[Matches], weights: np.ndarray) -> Figures:
    tops = np.concatenate([image.top_ious[:, :1] for image in images])
    photos = np.repeat(np.arange(len(images)), [len(image.top_ious) for image in images])
    found = [localization_figures(tops.repeat(row[photos], 0)) for row in weights]
    figures = {name: [one[name] for one in found] for name in ("median_iou", "mean_iou")}
    for iou in DETECTION_IOUS:
        figures[f"recall@{iou}"] = [one["recall"][LOCALIZATION_IOUS.index(iou)][0] for one in found]
    return figures


def _detection(images: Sequence[Matches], level: int, weights: np.ndarray) -> Figures:
    order = PhraseOrder(np.concatenate([image.phrase_ids for image in images]))
    hits = Hits.join([hits_of(image, level) for image in images])
    hits = Hits(*(column[hits.flags[:, DETECTION_IOUS.index(0.5)]] for column in hits))
    phrases = order(hits.phrase_ids)
    photos = np.searchsorted([image.order for image in images], hits.orders)
    above = np.stack([count_above([image], level, hits, order) for image in images], -1)
    above[:, np.arange(len(photos)), photos] += hits.ties  # (2, H, P): overall and in its phrase
    truths = np.zeros((len(order.ids), len(images)), int)  # (T, P)
    for photo, image in enumerate(images):
        truths[order(image.phrase_ids), photo] = image.positives * in_level(image.levels, level)

    mean_ap, global_ap = [], []
    for row in weights:
        # A true box of a photo that counts n times stands there n times in a row.
        copies = np.repeat(np.arange(len(photos)), row[photos])
        earlier_copies = np.arange(len(copies)) - np.searchsorted(copies, copies)
        overall, in_phrase = (above @ row)[:, copies] + earlier_copies
        positives = truths @ row
        per_phrase = average_precisions(phrases[copies], in_phrase, positives)
        mean_ap.append(float(per_phrase.sum() / max(np.count_nonzero(positives), 1)))
        pooled = average_precisions(np.zeros_like(copies), overall, positives.sum(keepdims=True))
        global_ap.append(float(pooled[0]))
    return {f"level{level}_mAP@0.5": mean_ap, f"level{level}_gAP@0.5": global_ap}


def resampled_figures(images: Sequence[Matches], weights: np.ndarray) -> Figures:
    """The figures of a test's log, for each row of ``weights`` (S, P). ``images`` are in order."""
    figures = _localization(images, weights)
    for level in LEVELS:
        figures |= _detection(images, level, weights)
    return figures
