from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_model_config
from torch import nn

from dbnet_mm.models.building import build, parameters_on_meta
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import load_weights


class WithRandomConstant(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 3)
        constant = torch.empty(4).normal_(generator=torch.Generator().manual_seed(0))
        self.register_buffer("constant", constant, persistent=False)
        self.to(memory_format=torch.channels_last)


def test_a_model_built_on_meta_equals_the_saved_one_once_loaded():
    saved = WithRandomConstant()
    with parameters_on_meta():
        loaded = WithRandomConstant()
    assert loaded.weight.is_meta
    load_weights(loaded, {k: v.contiguous().double() for k, v in saved.state_dict().items()}, "")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), check_stride=True)
    assert torch.equal(loaded.constant, saved.constant)


def test_other_threads_build_real_modules_meanwhile():
    with parameters_on_meta(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(nn.Linear, 1, 1).result().weight.is_meta
    assert not nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_cfg": {"nms": 0.5}}, "model.test_cfg has no nms"),
        ({"frozen": ["backbone"]}, "no part 'backbone'"),
        ({"backbone": {"type": "ResNet"}}, "model.region_pathway.backbone"),
        ({"head": {"dropout": 0.1}}, "need a type"),
    ],
)
def test_mistyped_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        build(tiny_model_config() | settings)
