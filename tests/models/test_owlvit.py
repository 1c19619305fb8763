import json
import random
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_detections, noise, options, plain_iou, reference_file, run, write
from PIL import Image, ImageDraw
from torchvision.ops import box_convert

from dbnet_mm import PhraseInferencer
from dbnet_mm.models import OwlViTRegionPathway
from dbnet_mm.models.owlvit import DEFAULT_MODEL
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
def test_the_default_model_equals_transformers(two_shapes):
    assert_equals_transformers(DEFAULT_MODEL, np.array(two_shapes), 768)


@pytest.mark.pretrained
def test_the_default_model_says_when_a_thing_is_absent(monkeypatch):
    PhraseInferencer()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    finder = PhraseInferencer()
    assert finder(Image.new("RGB", (640, 480), "white"), "excavator")[0]["detections"] == []
    with pytest.raises(InputError, match="20 tokens and the model reads 14"):
        finder(noise(), "dog " * 20)

    data = reference_file("data/flickr_fullsize")
    entries = json.loads((data / "region_descriptions.json").read_text())
    dog = next(r for entry in entries for r in entry["regions"] if r["phrase"] == "A dog")
    found = finder(data / f"images/{dog['image_id']}.jpg", ["excavator", "a dog"])[0]["detections"]
    assert {d["phrase"] for d in found} == {"a dog"}
    box = dog["x"], dog["y"], dog["x"] + dog["width"], dog["y"] + dog["height"]
    assert plain_iou(found[0]["box"], box) > 0.5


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
    fine_tune("dbnet_owlvit_b32_frozen", DEFAULT_MODEL, data, model__preprocessing__short_side=768)

    unseen = [f"{number}.png" for number in range(18, 24)]
    for result, pair in zip(
        PhraseInferencer("run")(unseen, texts, top_k=1), boxes[18:], strict=True
    ):
        for detection, box in zip(result["detections"], pair, strict=True):
            assert plain_iou(detection["box"], box) > 0.5
