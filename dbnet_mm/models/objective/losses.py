"""Losses over region-phrase pairs: the paper's (Eq. 10-13), and a focal one."""

from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.structures import NEGATIVE, POSITIVE


@MODELS.register_module()
class WeightedPairLoss(nn.Module):
    """Per image: mean over positives + l_neg x mean over own negatives + l_rest x mean over rest.

    l_neg + l_rest = 1, split by the numbers of own and outside phrases. An empty group adds
    nothing. Outside phrases are drawn by frequency, which stands for the weight of Eq. 13.
    """

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(
        self, logits: Tensor, labels: Tensor, own: Tensor, outside: Tensor
    ) -> dict[str, Tensor]:
        """``logits`` and ``labels`` are (B, T, R); the masks ``own`` and ``outside`` (B, T)."""
        positive, negative = labels == POSITIVE, labels == NEGATIVE
        entropy = F.softplus(logits.where(negative, -logits))
        phrase_count = (own.sum(1) + outside.sum(1)).clamp(min=1)

        def group(pairs: Tensor, phrases: Tensor, weight: Tensor | float) -> Tensor:
            total = (entropy.where(pairs, 0).sum(2) * phrases).sum(1)
            count = (pairs.sum(2) * phrases).sum(1).clamp(min=1)
            return self.loss_weight * (weight * total / count).mean()

        return {
            "loss_pos": group(positive, own, 1.0),
            "loss_neg": group(negative, own, own.sum(1) / phrase_count),
            "loss_rest": group(negative, outside, outside.sum(1) / phrase_count),
        }


@MODELS.register_module()
class FocalPairLoss(nn.Module):
    """Focal loss (Lin et al., ICCV 2017) over all labelled pairs, by the number of positives.

    The paper's loss weighs a few positives as much as all negatives, which pushes every likely
    box to a score near 1. This one counts each pair once, so scores spread from 0 to 1.

    Args:
        gamma: how much easy pairs are discounted. More makes the scores too modest.
    """

    def __init__(self, gamma: float = 1.0, loss_weight: float = 2.0) -> None:
        super().__init__()
        self.gamma, self.loss_weight = gamma, loss_weight

    def forward(
        self, logits: Tensor, labels: Tensor, own: Tensor, outside: Tensor
    ) -> dict[str, Tensor]:
        """As :class:`WeightedPairLoss`. The labels already say which phrases count."""
        positive, negative = labels == POSITIVE, labels == NEGATIVE
        wrong = logits.where(negative, -logits)  # the logit of the wrong answer
        errors = F.softplus(wrong) * (self.gamma * F.logsigmoid(wrong)).exp()
        scale = self.loss_weight / positive.sum().clamp(min=1)
        return {
            "loss_pos": scale * errors.where(positive, 0).sum(),
            "loss_neg": scale * errors.where(negative, 0).sum(),
        }
