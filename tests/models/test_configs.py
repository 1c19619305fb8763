"""Every shipped config builds and takes a step, at its real layer sizes."""

import numpy as np
import pytest
import torch
from helpers import ROOT, noise
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from dbnet_mm.apis.config import load_config
from dbnet_mm.data.transforms import PackPhraseInputs
from dbnet_mm.models import CharCNN, DynamicClassifierHead, ResNetBackbone, VGGBackbone
from dbnet_mm.storage.published import published_model

# The others need their data and hooks, and run whole in tests/apis/test_fine_tuning.py.
CONFIGS = [path for path in sorted(ROOT.glob("configs/*.py")) if "finetune" not in path.stem]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_config_takes_a_step(path, tiny_owlvit):
    cfg = Config.fromfile(path)
    init_default_scope("mmdet")
    cfg.model.preprocessing.short_side = 96
    cfg.model.train_cfg.sampler.update(num_top=2, num_random=1)
    if "owlvit" in path.stem:
        cfg.model.region_pathway.pretrained = cfg.model.text_encoder.pretrained = str(tiny_owlvit)
    torch.manual_seed(0)
    model = MODELS.build(cfg.model).train()
    model.sampler.set_phrase_pool(lambda rows: ["a tree"] * len(rows), np.ones(1, int))
    boxes = np.array([[2, 2, 30, 30], [34, 10, 60, 40]], "f4")
    sample = {"img": noise(), "text": ["a dog", "the ball"], "gt_bboxes": boxes}
    sample |= {"gt_bboxes_labels": np.arange(2), "gt_ignore_flags": np.zeros(2, bool)}
    if cfg.train_dataloader.dataset.get("proposals"):
        sample["proposals"] = boxes + 1
    batch = {key: [value] for key, value in PackPhraseInputs()(sample).items()}

    if cfg.model.text_encoder.type == "WordVocabulary":
        model.text_encoder.choose_words([("a dog", 99)])
    layer = model.head.weight_map if model.head.is_linear else model.head.region
    before = layer.weight.clone()
    losses = model.train_step(batch, build_optim_wrapper(model, cfg.optim_wrapper))
    assert losses["loss"].isfinite() and not torch.equal(before, layer.weight)


def test_the_text_pathway_has_the_released_number_of_weights():
    with torch.device("meta"):
        parts = CharCNN(), DynamicClassifierHead(2048, 4096)
    assert sum(p.numel() for part in parts for p in part.parameters()) == 52_514_305


def test_table_4_is_cumulative():
    rows = []
    for name in ("ablation1-none_", "ablation2-pruning_", "ablation3-outside_", ""):
        model = load_config(f"dbnet_vgg16_edgebox_{name}vg").model
        prunes, outside = (
            model.train_cfg.assigner.get("prune", True),
            model.train_cfg.sampler.num_outside,
        )
        rows.append((prunes, outside > 0, not model.get("frozen")))
    assert rows == [(False, False, False), (True, False, False), (True, True, False), (True,) * 3]


def test_the_fine_tuning_config_sees_what_the_published_model_sees(tiny_owlvit):
    ours = load_config("dbnet_owlvit_b32").model.preprocessing
    for key, value in published_model(str(tiny_owlvit))["preprocessing"].items():
        assert key == "short_side" or ours[key] == pytest.approx(value)


def test_resnet_loads_a_torchvision_file_and_agrees_with_it(tmp_path):
    from torchvision.models import resnet18

    theirs = resnet18().eval()
    torch.save(theirs.state_dict(), tmp_path / "r.pth")
    ours = ResNetBackbone(18, pretrained=str(tmp_path / "r.pth")).eval()
    ours.init_weights()
    ours.prepare_for_inference()
    pixels = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(
        theirs.fc(ours.top(ours(pixels)[0])), theirs(pixels), atol=1e-4, rtol=0
    )


@pytest.mark.pretrained
def test_vgg_loads_fc6_and_fc7_from_the_hub():
    from dbnet_mm.utils.weights import pretrained_weights

    backbone, weights = (
        VGGBackbone(pretrained="timm/vgg16.tv_in1k").eval(),
        pretrained_weights("timm/vgg16.tv_in1k"),
    )
    backbone.init_weights()
    x = pooled = torch.rand(1, 512, 7, 7)
    for name in ("pre_logits.fc1", "pre_logits.fc2"):
        x = torch.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"]).relu()
    torch.testing.assert_close(backbone.top(pooled), x.flatten(1), atol=1e-4, rtol=0)
