import pytest
import torch

from dbnet_mm.models import DynamicClassifierHead
from dbnet_mm.models.objective.retention import retention_loss
from dbnet_mm.models.structures import Regions

TEXT = torch.tensor([[1.0, 0], [0, 1]])
FEATURES = torch.tensor([[[1.0, 0], [3, 0], [100, 100]]], requires_grad=True)
REGIONS = Regions(torch.zeros(1, 3, 4), FEATURES, torch.tensor([[True, True, False]]))


def test_retention_by_hand():
    head = DynamicClassifierHead(2, 2, hidden_channels=(), residual=True)
    assert retention_loss(head, TEXT, REGIONS) == 0
    head.bias_map.bias.data.fill_(5)
    assert retention_loss(head, TEXT, REGIONS) == 0  # a shift common to all is free

    # The first phrase's weights gain (2, 0), so the four logits move by 2, 6, 0 and 0 more.
    head.weight_map.weight.data[0, 0] = 2
    loss = retention_loss(head, TEXT, REGIONS)
    assert loss.item() == pytest.approx((0**2 + 4**2 + 2**2 + 2**2) / 4)
    loss.backward()
    assert FEATURES.grad is None and head.weight_map.weight.grad.any()
