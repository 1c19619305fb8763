import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import noise, random_boxes, run, save_image, tiny_model_config, write
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.data.tables.columns import offsets_of
from dbnet_mm.data.tables.queries import ImageQueries
from dbnet_mm.evaluation.classes import match_objects, score_classes
from dbnet_mm.evaluation.matching import Detections
from dbnet_mm.evaluation.tables import format_classes
from dbnet_mm.models.building import build
from dbnet_mm.storage.model_folder import ModelCard, save_model

NAMES = {1: "cell", 2: "dust", 3: "hair"}


def photo(order, truths, found):
    """``truths`` are (class, box, crowd), and ``found`` (class, box, score)."""
    ids, boxes, crowd = (np.array([t[n] for t in truths]) for n in range(3))
    asked = np.array(list(NAMES))
    queries = ImageQueries(order, order, asked, asked * 0, boxes.reshape(-1, 4), ids, crowd > 0)
    found = sorted(found, key=lambda f: (f[0], -f[2]))
    offsets = offsets_of(sum(f[0] == id for f in found) for id in NAMES)
    boxes, scores = (np.array([f[n] for f in found], "f4") for n in (1, 2))
    return match_objects(queries, Detections(offsets, boxes.reshape(-1, 4), scores))


def whole_coco_evaluation(photos):
    """AP, AP50 and AP75 by pycocotools' usual route, from each photo's truths and best boxes."""

    def entry(image, id, box):
        x1, y1, x2, y2 = map(float, box)
        return {"image_id": image, "category_id": int(id), "bbox": [x1, y1, x2 - x1, y2 - y1]}

    truths, results = [], []
    for image, (own, found) in enumerate(photos):
        truths += [entry(image, id, box) | {"iscrowd": crowd, "area": 1} for id, box, crowd in own]
        best = sorted(found, key=lambda f: -f[2])[:100]
        results += [entry(image, id, box) | {"score": score} for id, box, score in best]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(photos))],
        "categories": [{"id": id} for id in NAMES],
        "annotations": [truth | {"id": id} for id, truth in enumerate(truths, 1)],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:3]


def test_precision_and_recall_by_hand():
    a, b, far = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
    photos = [
        photo(0, [(1, a, 0), (1, b, 0)], [(1, a, 0.9), (1, far, 0.6), (1, b, 0.2), (2, a, 0.5)]),
        photo(1, [(1, [40, 40, 90, 90], 1)], [(1, far, 0.95)]),
        photo(2, [], [(1, a, 0.7)]),
    ]
    scores = score_classes(photos, NAMES)
    figures = scores.as_json(0.5)
    cell, dust, _ = figures["per_class"].values()
    assert [cell[key] for key in ("truths", "boxes", "precision", "recall")] == [2, 3, 1 / 3, 0.5]
    # Precision is 1 at COCO's 51 recalls up to a half, and 2 of 4 at the other 50.
    assert figures["AP"] == cell["AP"] == pytest.approx((51 + 50 / 2) / 101)
    assert [dust[key] for key in ("AP", "precision", "recall")] == [None, 0, None]
    lines = format_classes(scores, 0.5).splitlines()
    assert lines[3].split() == "cell 2 3 75.2 75.2 33.3 50.0".split() and len(lines) == 5


def test_recall_is_not_capped_by_cocos_hundred_boxes():
    boxes = [[10 * n, 0, 10 * n + 9, 9] for n in range(200)]
    crowded = photo(0, [(1, box, 0) for box in boxes], [(1, box, 0.9) for box in boxes])
    cell = score_classes([crowded], NAMES).as_json(0.5)["per_class"]["cell"]
    assert cell["recall"] == 1 and cell["AP"] == pytest.approx(51 / 101)


@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_one_evaluation_of_all_classes(seed):
    rng, photos = np.random.default_rng(seed), []
    for count in (0, 3, 9, 20):
        truths = [
            (rng.integers(1, 3), b, int(rng.random() < 0.2)) for b in random_boxes(rng, count)
        ]
        near = [(id, box + rng.integers(0, 4, 4) * [-1, -1, 1, 1]) for id, box, _ in truths * 2]
        stray = [(rng.integers(1, 4), box) for box in random_boxes(rng, 80)]
        photos.append((truths, [(*found, rng.random()) for found in near + stray]))
    figures = score_classes([photo(n, *p) for n, p in enumerate(photos)], NAMES).as_json(None)
    ours = [figures[name] for name in ("AP", "AP50", "AP75")]
    assert ours[0] > 0 and ours == pytest.approx(whole_coco_evaluation(photos), abs=1e-12)


def test_the_test_command_asks_every_class_at_detects_nms(tmp_path, capfd):
    config = tiny_model_config()
    config["region_pathway"]["rpn"] |= {"test_proposals": 30, "nms_iou": 0.7}
    torch.manual_seed(0)
    model, photos = build(config).eval().requires_grad_(False), []
    save_model(tmp_path / "model", model, ModelCard(config, threshold=0.0))
    classifiers = model.encode_phrases(list(NAMES.values()))
    # Enough photos that level 2 asks the rare class of only some.
    for n in range(24):
        save_image(tmp_path / f"set/images/{n}.png", 64 + n)
        regions = model.encode_regions([torch.from_numpy(noise(64 + n)).permute(2, 0, 1)])
        (kept,) = model.select(regions, classifiers, nms_iou=0.5)
        columns = kept.phrases + 1, regions.boxes[0, kept.regions], kept.scores
        found = list(zip(*(column.tolist() for column in columns), strict=True))
        label = 1 + (n == 0) + 2 * (n == 1)
        boxes = [np.round(box).tolist() for id, box, _ in found if id == label]
        photos.append(([(label, box, 0) for box in boxes[1:9:3]], found))
    lines = [
        {
            "filename": f"{n}.png",
            "detection": {"instances": [{"bbox": b, "category": NAMES[c]} for c, b, _ in truths]},
        }
        for n, (truths, _) in enumerate(photos)
    ]
    write(tmp_path / "set/a.jsonl", "\n".join(map(json.dumps, lines)))
    flags = "--data", "set", "--json", "test.json", "--results", "results"
    assert run("test", "dbnet_demo", "model", *flags) == 0
    output = capfd.readouterr().out
    assert 0 < output.index("COCO AP") < output.index("Localization")

    figures = json.loads(Path("test.json").read_text())
    coco = figures.pop("coco")
    assert coco["AP50"] == pytest.approx(whole_coco_evaluation(photos)[1], abs=2e-3)
    dust = coco["per_class"]["dust"]
    assert dust["boxes"] == sum(id == 2 for _, found in photos for id, _, _ in found)
    assert (dust["recall"], coco["threshold"]) == (1, 0)
    assert figures["detection"]["level_2"]["num_queries"] == 24 + 21 + 21
    assert run("evaluate", "results", "--data", "set", "--json", "files.json") == 0
    assert json.loads(Path("files.json").read_text()) == figures
