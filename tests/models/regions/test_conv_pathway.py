"""mmdet's backbones, necks and RoI extractors as parts of the pathway."""

import pytest
import torch
from helpers import MMDET_PATHWAYS, assert_same_detections, noise, tiny_model_config
from safetensors.torch import save_file

from dbnet_mm import PhraseInferencer
from dbnet_mm.models.building import build
from dbnet_mm.models.regions.levels import Level
from dbnet_mm.storage.model_folder import ModelCard, save_model
from dbnet_mm.utils.errors import InputError


def image(width, height):
    return torch.from_numpy(noise(width, height)).permute(2, 0, 1)


@pytest.mark.parametrize("name", MMDET_PATHWAYS)
def test_mmdets_parts_save_load_and_detect(name):
    config = tiny_model_config(**MMDET_PATHWAYS[name])
    torch.manual_seed(0)
    model = build(config).eval()
    save_model("model", model, ModelCard(config))
    finder = PhraseInferencer("model", precision="fp32", batch_size=3)

    with torch.no_grad():
        expected = model.encode_regions([image(130, 90)])
    torch.testing.assert_close(finder.encode_regions(noise(130, 90)), expected)
    together = finder([noise(70, 120), noise(130, 90), noise(128, 90)], "a dog", top_k=2)
    alone = finder(noise(130, 90), "a dog", top_k=2)
    assert len(alone[0]["detections"]) == 2
    assert_same_detections(together[1]["detections"], alone[0]["detections"])


def test_channels_and_strides_follow_from_the_parts():
    pathway = build(tiny_model_config(**MMDET_PATHWAYS["resnet_fpn"])).region_pathway
    assert pathway.levels == [Level(8, stride) for stride in (4, 8, 16, 32, 64)]
    assert pathway.rpn.strides == [4, 8, 16, 32, 64]
    assert pathway.roi_extractor.featmap_strides == [4, 8, 16, 32]

    pathway = build(tiny_model_config(**MMDET_PATHWAYS["resnet"])).region_pathway
    assert pathway.rpn.strides == pathway.roi_extractor.featmap_strides == [32]


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        ("neck", {"in_channels": [1, 2, 3, 4]}, r"backbone gives \[4, 8, 16, 32\] channels"),
        ("roi_extractor", {"featmap_strides": [2, 4]}, "There are: stride 4 with 8 channels"),
        ("roi_extractor", {"out_channels": 256}, "out_channels must be 8"),
    ],
)
def test_parts_that_do_not_fit_are_named(part, settings, message):
    parts = MMDET_PATHWAYS["resnet_fpn"]
    with pytest.raises(InputError, match=message):
        build(tiny_model_config(**parts | {part: parts[part] | settings}))


def test_init_cfg_is_honoured(tmp_path):
    parts = MMDET_PATHWAYS["resnet_fpn"]
    weights = {k: torch.full_like(v, 3) for k, v in build(parts["backbone"]).state_dict().items()}
    torch.save(weights, "backbone.pth")
    pretrained = {"init_cfg": {"type": "Pretrained", "checkpoint": "backbone.pth"}}
    constant = {"init_cfg": {"type": "Constant", "layer": "Linear", "val": 2}}
    config = tiny_model_config(**parts | {"backbone": parts["backbone"] | pretrained})
    config["head"] |= constant
    model = build(config)
    model.init_weights()
    torch.testing.assert_close(dict(model.region_pathway.backbone.state_dict()), weights)
    assert (model.head.weight_map.weight == 2).all()

    save_model("model", model, ModelCard(config))
    (tmp_path / "backbone.pth").unlink()  # a model folder stands alone
    assert (PhraseInferencer("model").model.region_pathway.backbone.bn1.weight == 3).all()


def test_our_backbones_load_a_file_by_name():
    config = tiny_model_config()
    weights = build(config).region_pathway.backbone.state_dict()
    save_file({name: value.contiguous() for name, value in weights.items()}, "start.safetensors")
    config["region_pathway"]["backbone"]["pretrained"] = "start.safetensors"
    model = build(config)
    model.init_weights()
    torch.testing.assert_close(model.region_pathway.backbone.state_dict(), weights)


@pytest.mark.parametrize("parts", [{}, MMDET_PATHWAYS["resnet_fpn"]], ids=["vgg", "fpn"])
def test_a_portrait_and_a_landscape_train_on_their_own_features(parts):
    model = build(tiny_model_config(**parts))
    model.preprocessing.size_divisor = 32 if parts else 8
    images, pathway = [image(60, 90), image(120, 80)], model.region_pathway
    together = pathway._training_maps(model.preprocessing(images))
    for index, one in enumerate(images):
        for ours, alone in zip(
            together, pathway.feature_maps(model.preprocessing([one]).pixels), strict=True
        ):
            torch.testing.assert_close(ours[index, :, : alone.shape[2], : alone.shape[3]], alone[0])
