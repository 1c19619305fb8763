"""The discriminative pathway: a text vector becomes a linear classifier over region features."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.building import build
from dbnet_mm.models.interfaces import ScoringHead, TextEncoder
from dbnet_mm.models.objective.retention import Rehearsal
from dbnet_mm.models.runtime.precision import dot_products
from dbnet_mm.models.structures import Classifiers, PhraseBatch, Regions
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.errors import InputError

_STARTING_SLOPES = (0.1, 0.15)  # of the first PReLU and of the later ones


@MODELS.register_module()
class DynamicClassifierHead(ScoringHead):
    """Generates w(t) and b(t), and scores ``w(t) . feature(r) + b(t)`` (the paper's Eq. 1-3).

    Args:
        text_channels, region_channels: the detector supplies them.
        hidden_channels: PReLU layers before the linear map.
        with_bias: include b(t).
        residual: the text vector is a classifier already, and the head learns a correction. If
            it has one channel more than a region feature, that one is b(t).
        init_std: draw weights from this normal, as the authors do. None is Kaiming's rule.
        dropout: on region features and on w(t), in training.
        regularizer: the weight of |w(t)|^2 + b(t)^2, averaged over the batch's phrases.
        retention: for a residual head, the weight of a loss that keeps untaught phrases' scores.
        loss: config of the loss; by default ``WeightedPairLoss``.
        init_cfg: as in mmdet.
        shallow_start: in place of ``init_std``, the hidden layers start as the identity and the
            linear maps at zero.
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
        init_cfg: dict | list[dict] | None = None,
        shallow_start: bool = False,
    ) -> None:
        super().__init__(init_cfg)
        if residual and text_channels - region_channels not in (0, 1):
            raise InputError("A residual head needs text and region features of one size.")
        if retention and not residual:
            raise InputError("retention needs a residual head.")
        if shallow_start and init_std is not None:
            raise InputError("The head takes init_std or shallow_start=True, not both.")
        self.residual = residual
        self.rehearsal = Rehearsal(retention) if retention else None
        self.dropout, self.regularizer = dropout, regularizer
        self.pair_loss = build(loss or {"type": "WeightedPairLoss"})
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
                is_hidden = layer not in (self.weight_map, self.bias_map)
                if is_hidden and shallow_start:
                    nn.init.eye_(layer.weight)
                elif is_hidden and init_std is None:
                    nn.init.kaiming_normal_(layer.weight, _STARTING_SLOPES[0])
                elif residual or shallow_start:
                    nn.init.zeros_(layer.weight)
                else:
                    nn.init.normal_(layer.weight, std=init_std or 1e-3)

    @property
    def is_linear(self) -> bool:
        return type(self).score is DynamicClassifierHead.score

    def hidden_features(self, text: Tensor) -> Tensor:
        """What the linear maps read, from the text vectors (T, C)."""
        x = text
        for layer, slope in zip(self.hidden, self.slopes, strict=True):
            x = layer(x)
            x = F.prelu(x, slope.to(x.dtype))
        return x

    def forward(self, text: Tensor) -> Classifiers:
        """w(t) and b(t) from the text vectors (T, C)."""
        x = self.hidden_features(text)
        weights = self.weight_map(x)
        biases = (self.bias_map(x)[:, 0] if self.bias_map else torch.zeros_like(x[:, 0])).float()
        if not self.residual:
            return Classifiers(weights, biases)
        given = Classifiers.from_vectors(text, weights.shape[1])
        return Classifiers(weights + given.weights, biases + given.biases)

    def score(self, phrases: Classifiers, regions: Regions) -> Tensor:
        """Eq. 1: w(t) . feature(r) + b(t), as (B, T, R)."""
        return dot_products(phrases.weights, regions.features) + phrases.biases[:, None]

    def losses(
        self, phrases: Classifiers, regions: Regions, labels: Tensor, batch: PhraseBatch
    ) -> dict[str, Tensor]:
        # The authors draw masks for every pair. Sharing them gives each pair the same odds.
        weights = F.dropout(phrases.weights, self.dropout, self.training)
        features = F.dropout(regions.features, self.dropout, self.training)
        logits = self.score(phrases._replace(weights=weights), regions._replace(features=features))
        own, outside = to_device(batch.own, logits.device), to_device(batch.outside, logits.device)
        norms = phrases.weights.float().square().sum(1) + phrases.biases.square()
        losses = self.pair_loss(logits, labels, own, outside)
        return losses | {"loss_classifier": self.regularizer * norms.mean()}

    def auxiliary_losses(self, text_encoder: TextEncoder, regions: Regions) -> dict[str, Tensor]:
        return self.rehearsal.losses(self, text_encoder, regions) if self.rehearsal else {}
