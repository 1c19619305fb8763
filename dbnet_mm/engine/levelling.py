"""Making a fine-tuned model's threshold suit the phrases that it was not taught.

Training raises the taught phrases' scores, and the threshold rises with them. Other phrases would
then find nothing, so their biases are raised to match.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor

from dbnet_mm.engine.judging import Judge
from dbnet_mm.models import DBNetDetector, DynamicClassifierHead
from dbnet_mm.models.objective.retention import logit_changes
from dbnet_mm.ops.tensors import masked_mean

# A threshold that was chosen on more phrases than this is not particular to them.
_MOST_TAUGHT = 256
_KNOWN_PHRASES, _PHOTOS = 300, 2
# With a looser fit, a phrase that resembles a taught one, and so has risen already, is raised less.
_RIDGE = 0.3


def fit_rises(known: Tensor, rises: Tensor, taught: Tensor) -> Tensor:
    """Weights (C,) that map the rows ``known`` near to ``rises``, and the rows ``taught`` to 0."""
    known, rises, taught = known.cpu().double(), rises.cpu().double(), taught.cpu().double()
    free = known - known @ torch.linalg.pinv(taught) @ taught  # the part that ``taught`` lacks
    gram = free @ free.T
    ridge = _RIDGE * gram.diagonal().mean().clamp(min=1e-12) * torch.eye(len(gram))
    return free.T @ torch.linalg.solve(gram + ridge, rises)


@torch.no_grad()
def _bias_change(model: DBNetDetector, judge: Judge, threshold_rise: float) -> Tensor | None:
    """What to add to the weights of the head's ``bias_map``, followed by its bias."""
    datasets = [dataset for dataset in (judge.training, judge.held_out) if dataset is not None]
    tables = [dataset.table for dataset in (judge.learnt_from, *datasets)]
    known = model.text_encoder.known_phrases()
    if not known or max(len(table.phrases) for table in tables) > _MOST_TAUGHT:
        return None
    taught = sorted({phrase for table in tables for phrase in table.phrases})
    known = known[:: max(1, len(known) // _KNOWN_PHRASES)]
    text = model.text_encoder.encode_phrases([*known, *taught], model.device).float()

    batch = pseudo_collate([datasets[0][i] for i in range(min(_PHOTOS, len(datasets[0])))])
    batch = model.data_preprocessor(batch)
    regions = model.regions_for_test(batch["inputs"], batch["data_samples"])
    regions = regions._replace(features=regions.features.float())
    changes = logit_changes(model.head, text[: len(known)], regions)  # (B, T, R)
    risen = torch.stack([masked_mean(change, regions.valid) for change in changes.unbind(1)])

    head: Any = model.head
    inputs = torch.nn.functional.pad(head.hidden_features(text), (0, 1), value=1.0)
    return fit_rises(inputs[: len(known)], threshold_rise - risen, inputs[len(known) :])


def _changes(model: DBNetDetector, judge: Judge, rise: float) -> list[tuple[Tensor, Tensor]]:
    """The tensors to change for a threshold that has risen by this logit, and what to add."""
    head = model.head
    if model.taught and "head" in model.frozen:  # no other phrase has moved at all
        return [(model.taught.others, rise - model.taught.others)]
    if not (isinstance(head, DynamicClassifierHead) and head.rehearsal and head.bias_map):
        return []
    was_training = model.training
    change = _bias_change(model.eval(), judge, rise)
    model.train(was_training)
    if change is None:
        return []
    return [(head.bias_map.weight.data, change[:-1]), (head.bias_map.bias.data, change[-1])]


@contextmanager
def levelled(
    model: DBNetDetector, judge: Judge, threshold: float | None, published: float | None
) -> Iterator[None]:
    """Inside, untaught phrases find at ``threshold`` about what they found at ``published``.

    The data's own phrases keep their scores. Only a head with ``retention``, or a frozen one
    under taught classes, is levelled.
    """
    changes = []
    if threshold and published:
        old, new = torch.tensor([published, threshold], dtype=torch.float64).logit().tolist()
        changes = _changes(model, judge, new - old)
    before = [values.clone() for values, _ in changes]
    for values, change in changes:
        values += change.to(values)
    try:
        yield
    finally:  # training goes on from its own weights
        for (values, _), own in zip(changes, before, strict=True):
            values.copy_(own)
