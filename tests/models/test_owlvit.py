import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_detections, noise, options, plain_iou, reference_file, run, write
from PIL import Image, ImageDraw
from torchvision.ops import box_convert

from dbnet_mm import PhraseInferencer
from dbnet_mm.models import OwlViTRegionPathway, OwlViTTextEncoder
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.models.regions.owlvit import word_logits, word_objectness
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import locate


def assert_equals_transformers(name, image, size):
    from transformers import AutoTokenizer, OwlViTForObjectDetection, OwlViTImageProcessor

    texts = ["a dog", "A Red ball, on grass."]
    ours = PhraseInferencer(name, precision="fp32")
    regions = ours.model.encode_regions([torch.from_numpy(image).permute(2, 0, 1)])
    logits = ours.score(regions, ours.encode_phrases(texts))[0]

    folder = locate(str(name), ["config.json"])
    pixels = OwlViTImageProcessor(size={"height": size, "width": size})(image, return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        theirs = OwlViTForObjectDetection.from_pretrained(folder)(**pixels, **tokens)
    boxes = box_convert(theirs.pred_boxes[0], "cxcywh", "xyxy") * torch.tensor(
        image.shape[1::-1] * 2
    )
    boxes = boxes.clamp(min=0).minimum(torch.tensor(image.shape[1::-1] * 2))
    order = torch.cdist(regions.boxes[0], boxes, p=1).argmin(1)
    assert len(set(order.tolist())) == len(boxes)
    torch.testing.assert_close(regions.boxes[0], boxes[order], atol=0.01, rtol=0)
    torch.testing.assert_close(logits.T, theirs.logits[0, order], atol=2e-3, rtol=0)


def test_a_small_owlvit_equals_transformers(tiny_owlvit):
    assert_equals_transformers(tiny_owlvit, noise(130, 70), 96)


@pytest.mark.pretrained
def test_the_published_owlvit_equals_transformers(two_shapes):
    assert_equals_transformers(OWLVIT_B32, np.array(two_shapes), 768)
    with pytest.raises(InputError, match="20 tokens and the model reads 14"):
        PhraseInferencer(OWLVIT_B32)(noise(), "dog " * 20)


@pytest.mark.parametrize("size", [(96, 96), (50, 80), (130, 70), (301, 777)])
@torch.no_grad()
def test_a_small_owlv2_equals_transformers(tiny_owlv2, size):
    from transformers import AutoTokenizer, Owlv2ForObjectDetection, Owlv2ImageProcessor

    image, texts = noise(*size), ["a dog", "A Red ball, on grass."]
    ours = PhraseInferencer(tiny_owlv2, precision="fp32")
    regions = ours.model.encode_regions([torch.from_numpy(image).permute(2, 0, 1)])
    logits, valid = ours.score(regions, ours.encode_phrases(texts))[0], regions.valid[0]

    pixels = Owlv2ImageProcessor(size={"height": 96, "width": 96})(image, return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(tiny_owlv2)(texts, padding=True, return_tensors="pt")
    theirs = Owlv2ForObjectDetection.from_pretrained(tiny_owlv2)(**pixels, **tokens)
    order = theirs.objectness_logits[0].argsort(descending=True)
    centred = theirs.pred_boxes[0, order] * max(size)
    in_photo = (centred[:, :2] <= torch.tensor(size)).all(1)
    assert in_photo.all() == (size[0] == size[1])
    boxes = box_convert(centred, "cxcywh", "xyxy").clamp(min=0).minimum(torch.tensor(size * 2))
    torch.testing.assert_close(regions.boxes[0, valid], boxes[in_photo], atol=0.05, rtol=0)
    torch.testing.assert_close(
        logits.T[valid], theirs.logits[0, order][in_photo], atol=2e-3, rtol=0
    )


def test_a_faint_thing_of_its_own_kind_comes_before_a_second_clear_one():
    # Logits for (person, spoon): two people, a spoon, and a silenced twin with a high shift.
    features = torch.tensor([[[6.0, 0, -5], [3.5, 0, -5], [0, 3, -5], [-3, -3, -1]]])
    expected = torch.tensor([[1 - 0.7, -1.5 - 0.7, -2 + 1.4, -4 + 1.4]])
    torch.testing.assert_close(word_objectness(word_logits(features, torch.eye(2))), expected)


def test_another_owlvit_asks_its_own_text_tower_for_words_once(tiny_owlvit, monkeypatch):
    words = OwlViTRegionPathway(str(tiny_owlvit)).words()
    expected = PhraseInferencer(tiny_owlvit, precision="fp32").encode_phrases("a thing")
    torch.testing.assert_close(words, expected.weights[:, :-1], atol=0.005, rtol=0)
    monkeypatch.setattr(OwlViTTextEncoder, "embed", lambda *_: pytest.fail("ran the text tower"))
    assert torch.equal(OwlViTRegionPathway(str(tiny_owlvit)).words(), words)


@pytest.mark.pretrained
@pytest.mark.parametrize("model", [OWLVIT_B32, None])
def test_a_given_box_and_the_first_regions_score_as_the_object_does(model):
    photo, finder = reference_file("data/coco/images/000000080949.jpg"), PhraseInferencer(model)
    regions, cat = finder.encode_regions(photo), finder.encode_phrases("a cat")
    scores = finder.score(regions, cat)[0, 0].sigmoid()
    best = scores.max().item()
    assert best > 0.7 and scores.argmax() < 32
    given = finder.encode_regions(photo, [[26, 130, 625, 365]])
    assert finder.score(given, cat).sigmoid().item() == pytest.approx(best, abs=0.05)


def fine_tune(config, pretrained, data, **settings):
    settings = {
        "model__region_pathway__pretrained": pretrained,
        "model__text_encoder__pretrained": pretrained,
        "model__preprocessing__short_side": 96,
        "train_dataloader__batch_size": 8,
        "train_dataloader__num_workers": 0,
        "log_level": "WARNING",
    } | settings
    assert run("train", config, "--data", data, "--work-dir", "run", *options(**settings)) == 0
    return json.loads(Path("run/validation.json").read_text())


def test_the_frozen_config_encodes_each_photo_once(tiny_owlvit, scenes, two_shapes, monkeypatch):
    encoded, predict = [], OwlViTRegionPathway._predict

    def counting(self, images):
        encoded.append(len(images.pixels))
        return predict(self, images)

    monkeypatch.setattr(OwlViTRegionPathway, "_predict", counting)
    copy = shutil.copytree(tiny_owlvit, Path("pretrained").resolve())
    fine_tune("dbnet_owlvit_b32_frozen", copy, scenes, train_cfg__max_iters=20)
    assert sum(encoded) == 24 + 5

    before = PhraseInferencer(copy, precision="fp32").encode_regions(two_shapes)
    shutil.rmtree(copy)  # the model folder stands alone
    after = PhraseInferencer(shutil.move("run/model", "moved"), precision="fp32")
    torch.testing.assert_close(after.encode_regions(two_shapes), before)
    twice = after([two_shapes] * 2, [["a"], ["a much longer phrase", "a"]], top_k=1)
    assert_same_detections(twice[0]["detections"], twice[1]["detections"][1:])


@pytest.mark.pretrained
def test_phrases_that_differ_by_one_word_are_learned(tmp_path):
    rng, lines, boxes = random.Random(0), [], []
    texts = "worker with a helmet", "worker without a helmet"
    for number in range(24):
        image, pair = Image.new("RGB", (192, 192), "white"), []
        draw = ImageDraw.Draw(image)
        for head, left in zip(("gold", "sienna"), rng.sample([10, 110], 2), strict=True):
            x, y = left + rng.randint(0, 25), rng.randint(5, 90)
            draw.rectangle((x, y + 30, x + 39, y + 89), rng.choice(["navy", "teal", "grey"]))
            draw.ellipse((x + 5, y, x + 35, y + 30), "tan")
            draw.pieslice((x + 5, y, x + 35, y + 30), 180, 360, head)
            pair.append([x, y, x + 40, y + 90])
        image.save(f"{number}.png")
        regions = [{"phrase": t, "bbox": box} for t, box in zip(texts, pair, strict=True)]
        lines.append(json.dumps({"filename": f"{number}.png", "grounding": {"regions": regions}}))
        boxes.append(pair)
    data = write(tmp_path / "workers.jsonl", "\n".join(lines[:18]))
    fine_tune("dbnet_owlvit_b32_frozen", OWLVIT_B32, data, model__preprocessing__short_side=768)

    unseen = [f"{number}.png" for number in range(18, 24)]
    for result, pair in zip(
        PhraseInferencer("run")(unseen, texts, top_k=1), boxes[18:], strict=True
    ):
        for detection, box in zip(result["detections"], pair, strict=True):
            assert plain_iou(detection["box"], box) > 0.5
