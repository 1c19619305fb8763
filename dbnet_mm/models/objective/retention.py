"""Rehearsing what a pretrained model knows, so that fine-tuning does not undo it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import ScoringHead, TextEncoder
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.tensors import masked_mean

if TYPE_CHECKING:
    from dbnet_mm.models.detector import DBNetDetector

# A threshold that was chosen on more phrases than this is not particular to them.
MOST_LEVELLED = 256
_REHEARSED = 32  # known phrases in each step
_REFITTED = 500  # known phrases that are levelled, and stand for all others
_RIDGE = 0.01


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


def fit_sparing(known: Tensor, wanted: Tensor, taught: Tensor) -> Tensor:
    """A map (C, E) that takes the rows ``known`` near to ``wanted``, and those ``taught`` to 0."""
    known, wanted, taught = known.cpu().double(), wanted.cpu().double(), taught.cpu().double()
    free = known - known @ torch.linalg.pinv(taught) @ taught  # the part that ``taught`` lacks
    gram = free @ free.T
    ridge = _RIDGE * gram.diagonal().mean().clamp(min=1e-12) * torch.eye(len(gram))
    return free.T @ torch.linalg.solve(gram + ridge, wanted)


class Rehearsal(nn.Module):
    """Applies :func:`retention_loss` to a few of the text encoder's known phrases at each step."""

    def __init__(self, loss_weight: float) -> None:
        super().__init__()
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

    @torch.no_grad()
    def raise_untaught(self, model: "DBNetDetector", phrases: Sequence[str], rise: float) -> None:
        """Give known phrases their published classifiers with ``rise`` more bias.

        The data's own ``phrases`` keep theirs.
        """
        head: Any = model.head
        known = model.text_encoder.known_phrases()
        if not known or head.bias_map is None or len(phrases) > MOST_LEVELLED:
            return
        known = known[:: max(1, len(known) // _REFITTED)]
        text = model.text_encoder.encode_phrases([*known, *phrases], model.device).float()
        weights, biases = head(text[: len(known)])
        given = Classifiers.from_vectors(text[: len(known)], weights.shape[1])
        wanted = torch.column_stack([given.weights - weights, given.biases + rise - biases])
        # A last input of 1 stands for the layers' own biases.
        inputs = F.pad(head.hidden_features(text), (0, 1), value=1.0)
        change = fit_sparing(inputs[: len(known)], wanted, inputs[len(known) :]).T.to(text)
        for layer, rows in ((head.weight_map, change[:-1]), (head.bias_map, change[-1:])):
            layer.weight += rows[:, :-1]
            layer.bias += rows[:, -1]
