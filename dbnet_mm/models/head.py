"""The discriminative pathway: a text vector becomes a linear classifier over region features."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.building import build
from dbnet_mm.models.runtime.precision import full_precision, is_fast_cpu
from dbnet_mm.models.structures import Classifiers, PhraseBatch, Regions
from dbnet_mm.ops.reduce import masked_mean
from dbnet_mm.utils.errors import InputError

_STARTING_SLOPES = (0.1, 0.15)


def classify(classifiers: Classifiers, features: Tensor) -> Tensor:
    """Logits (B, T, R) in float32: bfloat16 could not tell close scores apart."""
    weights = classifiers.weights
    with full_precision(features.device):
        is_bfloat16 = weights.dtype == features.dtype == torch.bfloat16
        if is_bfloat16 and is_fast_cpu(features.device) and not torch.is_grad_enabled():
            # The product sums in float32 and rounds once, so a second one recovers what was
            # rounded off. The two take half the time of one in float32.
            weights = weights.expand(len(features), -1, -1)
            rounded = torch.bmm(weights, features.mT)
            logits = rounded.float().add_(torch.baddbmm(rounded, weights, features.mT, beta=-1))
        else:
            logits = weights.float() @ features.float().mT
        return logits.add_(classifiers.biases[..., None])


@MODELS.register_module()
class DynamicClassifierHead(nn.Module):
    """Generates w(t) and b(t), and scores ``w(t) . feature(r) + b(t)`` (the paper's Eq. 1-3).

    Args:
        text_channels, region_channels: the detector supplies them.
        hidden_channels: PReLU layers before the linear map.
        with_bias: include b(t).
        residual: the text vector is a classifier already, and the head learns a correction.
        init_std: draw weights from this normal, as the authors do. None is Kaiming's rule.
        dropout: on region features and on w(t), in training.
        regularizer: the weight of |w(t)|^2 + b(t)^2, averaged over the batch's phrases.
        retention: the weight of :meth:`retention_loss`, for a residual head.
        loss: config of the loss; by default ``WeightedPairLoss``.
    """

    def __init__(
        self,
        text_channels: int,
        region_channels: int,
        hidden_channels: Sequence[int] = (2048, 2048),
        with_bias: bool = True,
        residual: bool = False,
        init_std: float | None = None,
        dropout: float = 0.3,
        regularizer: float = 1e-8,
        retention: float = 0.0,
        loss: dict | None = None,
    ) -> None:
        super().__init__()
        if residual and text_channels != region_channels:
            raise InputError("A residual head needs text and region features of one size.")
        self.residual, self.retention = residual, retention
        self.dropout, self.regularizer = dropout, regularizer
        self.pair_loss = build(loss or {"type": "WeightedPairLoss"})
        if retention and not residual:
            raise InputError("retention needs a residual head.")
        widths = (text_channels, *hidden_channels)
        self.hidden = nn.ModuleList(map(nn.Linear, widths, hidden_channels))
        self.slopes = nn.ParameterList(
            torch.full((width,), _STARTING_SLOPES[min(i, 1)])
            for i, width in enumerate(hidden_channels)
        )
        self.weight_map = nn.Linear(widths[-1], region_channels)
        self.bias_map = nn.Linear(widths[-1], 1) if with_bias else None
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
                if layer not in (self.weight_map, self.bias_map) and init_std is None:
                    nn.init.kaiming_normal_(layer.weight, _STARTING_SLOPES[0])
                elif residual:
                    nn.init.zeros_(layer.weight)
                else:
                    nn.init.normal_(layer.weight, std=init_std or 1e-3)

    def forward(self, text: Tensor) -> Classifiers:
        x = text
        for layer, slope in zip(self.hidden, self.slopes, strict=True):
            x = layer(x)
            x = F.prelu(x, slope.to(x.dtype))
        weights = self.weight_map(x) + text if self.residual else self.weight_map(x)
        biases = self.bias_map(x)[:, 0] if self.bias_map else torch.zeros_like(x[:, 0])
        return Classifiers(weights, biases.float())

    def retention_loss(self, text: Tensor, regions: Regions) -> Tensor:
        """How far the head moves the scores of phrases that the data does not teach.

        A shift common to all is free, since the threshold is calibrated afterwards.
        """
        weights, biases = self(text)
        change = classify(Classifiers(weights - text, biases), regions.features.detach())
        valid = regions.valid[:, None].expand_as(change)
        return self.retention * masked_mean((change - masked_mean(change, valid)) ** 2, valid)

    def losses(
        self, classifiers: Classifiers, regions: Regions, labels: Tensor, phrases: PhraseBatch
    ) -> dict[str, Tensor]:
        # The authors draw masks for every pair. Sharing them gives each pair the same odds.
        weights = F.dropout(classifiers.weights, self.dropout, self.training)
        features = F.dropout(regions.features, self.dropout, self.training)
        logits = classify(classifiers._replace(weights=weights), features)
        own, outside = (m.to(logits.device, non_blocking=True) for m in phrases[1:])
        norms = classifiers.weights.float().square().sum(1) + classifiers.biases.square()
        losses = self.pair_loss(logits, labels, own, outside)
        return losses | {"loss_classifier": self.regularizer * norms.mean()}
