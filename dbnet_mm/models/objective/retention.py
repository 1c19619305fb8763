"""Rehearsing what a pretrained model knows, so that fine-tuning does not undo it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dbnet_mm.models.interfaces import ScoringHead, TextEncoder
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.tensors import masked_mean

_REHEARSED = 32  # known phrases in each step


def retention_loss(head: ScoringHead, text: Tensor, regions: Regions) -> Tensor:
    """The variance of how far a residual head moves the logits of the text vectors (T, D).

    A shift common to all pairs is free, since the threshold is calibrated afterwards.
    """
    weights, biases = head(text)
    given = Classifiers.from_vectors(text, weights.shape[1])
    correction = Classifiers(weights - given.weights, biases - given.biases)
    change = head.score(correction, regions._replace(features=regions.features.detach()))
    valid = regions.valid[:, None].expand_as(change)
    return masked_mean((change - masked_mean(change, valid)) ** 2, valid)


class Rehearsal:
    """Applies :func:`retention_loss` to a few of the text encoder's known phrases at each step."""

    def __init__(self, loss_weight: float) -> None:
        self.loss_weight = loss_weight
        self._known: Sequence[str] | None = None

    def losses(
        self, head: ScoringHead, text_encoder: TextEncoder, regions: Regions
    ) -> dict[str, Tensor]:
        if self._known is None:
            self._known = text_encoder.known_phrases()
        if not self._known:
            return {}
        drawn = [self._known[i] for i in torch.randint(len(self._known), (_REHEARSED,)).tolist()]
        text = text_encoder.encode_phrases(drawn, regions.boxes.device)
        return {"loss_retention": self.loss_weight * retention_loss(head, text, regions)}
