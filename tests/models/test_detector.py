import pytest
import torch
from helpers import noise, tiny_model_config
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample

from dbnet_mm.models import DynamicClassifierHead
from dbnet_mm.models.building import build


@MODELS.register_module(force=True)
class WidestBoxHead(DynamicClassifierHead):
    def score(self, phrases, regions):
        widths = regions.boxes[..., 2] - regions.boxes[..., 0]
        return widths[:, None].expand(-1, len(phrases.biases), -1) / 100


def image(width=130, height=90):
    return torch.from_numpy(noise(width, height)).permute(2, 0, 1)


def predict(model, images, texts, **metainfo):
    samples = [DetDataSample(metainfo={"text": text} | metainfo) for text in texts]
    return [sample.pred_instances for sample in model(images, samples, mode="predict")]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return build(tiny_model_config()).for_inference()


def test_a_custom_head_decides_the_scores():
    model = build(tiny_model_config() | {"head": {"type": "WidestBoxHead"}}).for_inference()
    regions = model.encode_regions([image()])
    (selected,) = model.select(regions, model.encode_phrases(["a"]), nms_iou=0.3)
    (predicted,) = predict(model, [image()], [["a"]])
    for boxes, scores in (
        (regions.boxes[0, selected.regions], selected.scores),
        (predicted.bboxes, predicted.scores),
    ):
        assert len(boxes) > 1
        torch.testing.assert_close(scores, ((boxes[:, 2] - boxes[:, 0]) / 100).sigmoid())
    assert not model.head.is_linear and build(tiny_model_config()).head.is_linear


def test_each_image_is_asked_only_its_own_phrases(model, monkeypatch):
    monkeypatch.setattr("dbnet_mm.models.postprocessing._CPU_PAIRS", 1)
    monkeypatch.setattr("dbnet_mm.models.postprocessing._MIN_PHRASES", 2)
    images, texts = [image(), image(60, 100), image()], [["a"], list("bcdef"), []]
    for one, text, together in zip(images, texts, predict(model, images, texts), strict=True):
        (alone,) = predict(model, [one], [text])
        assert together.label_names == alone.label_names and set(alone.label_names) == set(text)
        torch.testing.assert_close(together.bboxes, alone.bboxes)
        torch.testing.assert_close(together.scores, alone.scores)


def test_the_size_that_a_pipeline_chose_is_kept(model):
    seen = []
    model.region_pathway.register_forward_pre_hook(lambda _, args: seen.append(args[0].sizes))
    (plain,) = predict(model, [image(192, 96)], [["a"]])
    (doubled,) = predict(model, [image(192, 96)], [["a"]], scale_factor=(2.0, 2.0))
    predict(model, [image(64, 32)], [["a"]], scale_factor=(0.5, 0.5))
    predict(model, [image(64, 32)], [["a"]])
    assert [sizes.tolist() for sizes in seen[2:]] == [[[64, 32]], [[192, 96]]]
    torch.testing.assert_close(doubled.bboxes, plain.bboxes / 2)


@pytest.mark.parametrize("size", [(131, 77), (33, 901), (1, 1)])
def test_boxes_end_inside_the_original_image(model, size):
    boxes = model.encode_regions([image(*size)]).boxes
    assert (boxes >= 0).all() and (boxes <= torch.tensor(size * 2)).all()


def test_classifiers_follow_newly_loaded_weights(model):
    model.encode_phrases(["a dog"])
    other = build(tiny_model_config()).eval()
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.encode_phrases(["a dog"]), other.encode_phrases(["a dog"]))
