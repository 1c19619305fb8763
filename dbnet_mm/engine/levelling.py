"""Making a fine-tuned model's threshold suit the phrases that it was not taught.

Training raises the taught phrases' scores, and the threshold rises with them. Other phrases would
then find nothing, so they get their published classifiers back, with biases raised to match.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.engine.judging import Judge
from dbnet_mm.models import DBNetDetector, DynamicClassifierHead
from dbnet_mm.models.structures import Classifiers

# A threshold that was chosen on more phrases than this is not particular to them.
_MOST_TAUGHT = 256
_KNOWN_PHRASES = 500
_RIDGE = 0.01

Changes = list[tuple[Tensor, Tensor]]  # tensors of the model, and what to add to each


def fit_sparing(known: Tensor, wanted: Tensor, taught: Tensor) -> Tensor:
    """A map (C, E) that takes the rows ``known`` near to ``wanted``, and those ``taught`` to 0."""
    known, wanted, taught = known.cpu().double(), wanted.cpu().double(), taught.cpu().double()
    free = known - known @ torch.linalg.pinv(taught) @ taught  # the part that ``taught`` lacks
    gram = free @ free.T
    ridge = _RIDGE * gram.diagonal().mean().clamp(min=1e-12) * torch.eye(len(gram))
    return free.T @ torch.linalg.solve(gram + ridge, wanted)


@torch.no_grad()
def _refit(head: DynamicClassifierHead, known: Tensor, taught: Tensor, rise: float) -> Changes:
    """Gives the text vectors ``known`` their published classifiers, with ``rise`` more bias."""
    weights, biases = head(known)
    given = Classifiers.from_vectors(known, weights.shape[1])
    wanted = torch.column_stack([given.weights - weights, given.biases + rise - biases])
    # A last input of 1 stands for the layers' own biases.
    inputs = [F.pad(head.hidden_features(text), (0, 1), value=1.0) for text in (known, taught)]
    change = fit_sparing(inputs[0], wanted, inputs[1]).T
    assert head.bias_map is not None
    changes = []
    for layer, rows in ((head.weight_map, change[:-1]), (head.bias_map, change[-1:])):
        changes += [(layer.weight.data, rows[:, :-1]), (layer.bias.data, rows[:, -1])]
    return changes


@torch.no_grad()
def _changes(model: DBNetDetector, judge: Judge, rise: float) -> Changes:
    """What to change for a threshold that has risen by this logit."""
    head = model.head
    if model.taught and "head" in model.frozen:  # no other phrase has moved at all
        return [(model.taught.others, rise - model.taught.others)]
    if not (isinstance(head, DynamicClassifierHead) and head.rehearsal and head.bias_map):
        return []
    tables = [data.table for data in (judge.learnt_from, judge.held_out) if data is not None]
    known = model.text_encoder.known_phrases()
    if not known or max(len(table.phrases) for table in tables) > _MOST_TAUGHT:
        return []
    taught = sorted({phrase for table in tables for phrase in table.phrases})
    known = known[:: max(1, len(known) // _KNOWN_PHRASES)]
    text = model.text_encoder.encode_phrases([*known, *taught], model.device).float()
    return _refit(head, text[: len(known)], text[len(known) :], rise)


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
