"""Training, testing, detection, examples and search on a device: as on the CPU, with few waits."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
from device_work import detect, detect_tuned, index_and_search, measure, train
from helpers import (
    MMDET_PATHWAYS,
    assert_same_detections,
    noise,
    options,
    tiny_model_config,
    write_tiles,
)
from short_runs import config

from dbnet_mm import PhraseInferencer

MOST_WAITS = 4
PHRASES = ["a red square", "a blue circle", "a cross"]
# A GPU draws other random numbers, so nothing here is drawn on it.
STEADY = {
    "model__head__dropout": 0.0,
    "model__precision": "fp32",
    "train_cfg__max_iters": 4,
    "default_hooks__logger__interval": 1,
}


def assert_few_waits(logs):
    assert logs and max(map(len, logs)) <= MOST_WAITS, max(logs, key=len)


def assert_same_results(found, expected):
    for own, theirs in zip(found, expected, strict=True):
        assert_same_detections(own, theirs, score=5e-4, box=0.2)


def conv_config(model=None, **pathway):
    model = tiny_model_config(**pathway) | (model or {})
    model["region_pathway"]["rpn"]["candidates"] = 100
    backbone = model["region_pathway"]["backbone"]
    backbone |= {"dropout": 0.0} if backbone["type"] == "VGGBackbone" else {}
    model["train_cfg"] = {"sampler": {"type": "RegionTextSampler", "num_top": 1000}}
    return f"model = dict(_delete_=True, **{model})\n"


# On a CPU, torch's backward pass crashes in a strided 1x1 convolution of only 4 channels.
PYRAMID = copy.deepcopy(MMDET_PATHWAYS["resnet_fpn"])
PYRAMID["backbone"]["base_channels"], PYRAMID["neck"]["in_channels"] = 8, [8, 16, 32, 64]
CAPTIONER = {
    "text_encoder": {"type": "WordVocabulary", "size": 20, "min_count": 1},
    "head": {"type": "DenseCapHead", "channels": 8},
}
CONFIGS = {
    "vgg": conv_config(context=True, refine=True) + "train_dataloader = dict(num_workers=1)",
    "fpn": conv_config(**PYRAMID),
    "cached": conv_config({"frozen": ["region_pathway"]})
    + "custom_hooks = [dict(type='RegionCacheHook')]",
    "captioner": conv_config(CAPTIONER) + "custom_hooks = [dict(type='VocabularyHook')]",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_photos_of_mixed_shapes_train_as_on_the_cpu(name, on_both, mixed_shapes, tiny_towers):
    flags = "--data", mixed_shapes, *options(**STEADY, train_dataloader__batch_size=6)
    (expected, _), (losses, waits) = on_both(
        train, tiny_towers, config(CONFIGS[name]).resolve(), *flags
    )
    assert len(losses) == 4
    assert losses == pytest.approx(expected, rel=0.02 if name == "captioner" else 2e-3)
    assert_few_waits(waits["train"][1:-1])  # the first sets up, and the last saves


def test_owlvit_trains_as_on_the_cpu(on_both, mixed_shapes, tiny_owlvit, tiny_towers):
    towers = {
        f"model__{part}__pretrained": tiny_owlvit for part in ("region_pathway", "text_encoder")
    }
    sizes = {"model__preprocessing__short_side": 96, "train_dataloader__batch_size": 4}
    flags = options(**STEADY, **towers, **sizes, train_dataloader__num_workers=0)
    (expected, _), (losses, waits) = on_both(
        train, tiny_towers, "dbnet_owlvit_b32", "--data", mixed_shapes, *flags
    )
    assert losses == pytest.approx(expected, rel=5e-3)
    assert_few_waits(waits["train"][1:-1])  # the first sets up, and the last saves


def test_the_default_model_fine_tunes_as_on_the_cpu(on_both, grid_towers):
    data = write_tiles(Path("tiles").resolve(), {"train": 6, "valid": 2, "test": 8})
    adapter = {"model__adapter__reads": "[(57,1.0)]", "model__adapter__dropout": 0.0}
    refiner = {"pretrained": None, "stages": 1, "photo_side": 96, "crop_side": 32, "regions": 6}
    adapter |= {f"model__adapter__refiner__{key}": value for key, value in refiner.items()}
    flags = "--data", data, *options(**STEADY, **adapter, test_dataloader__batch_size=4)
    (expected, _), (losses, waits) = on_both(train, grid_towers, *flags)
    assert losses == pytest.approx(expected, rel=0.02)
    assert_few_waits(waits["train"][1:-1])  # the first sets up, and the last saves
    assert_few_waits(waits["test"][1:])  # the first opens the towers


def test_bfloat16_trains_close_to_float32(on_device, mixed_shapes, tiny_towers):
    start = tiny_towers, config(CONFIGS["fpn"]).resolve(), "--data", mixed_shapes
    exact, fast = (
        on_device(train, *start, *options(**STEADY | {"model__precision": precision}))[0]
        for precision in ("fp32", "bf16")
    )
    assert fast != exact and fast == pytest.approx(exact, rel=0.1)


def numbers_in(text):
    return [float(number) for number in re.findall(r"[\d.]+", text)]


def test_test_batches_have_one_shape_and_the_cpus_results(on_both, conv_model, mixed_shapes):
    flags = config().resolve(), conv_model, "--data", mixed_shapes
    expected, found = on_both(measure, *flags, *options(test_dataloader__batch_size=4))
    assert found[0]["localization"]["recall"] == expected[0]["localization"]["recall"]
    np.testing.assert_allclose(numbers_in(found[1]), numbers_in(expected[1]), atol=0.1)
    assert_few_waits(found[2])
    assert (expected[3], found[3]) == ([3, 3, 3], [1, 1, 1])


def test_classes_are_tested_as_on_the_cpu(on_both, conv_model):
    data = write_tiles(Path("tiles").resolve(), {"train": 1, "test": 9})
    expected, found = on_both(measure, config().resolve(), conv_model, "--data", data)
    assert found[0]["coco"]["AP50"] == pytest.approx(expected[0]["coco"]["AP50"], abs=0.01)
    assert_few_waits(found[2])


@pytest.mark.parametrize("kind", ["conv_model", "tiny_owlv2", "tiny_towers"])
def test_a_batch_of_any_shapes_gives_each_photo_its_own_result(kind, request, on_device):
    photos = [noise(60 + 9 * n, 100 - 4 * n, seed=n) for n in range(8)]
    requests = [
        {"texts": PHRASES, "top_k": 2},
        {"texts": [], "top_k": 2},
        {"texts": PHRASES, "threshold": 1e-9, "top_k": 20},
        {"texts": [PHRASES[n % 3 :] for n in range(8)], "top_k": 1},
        {"texts": PHRASES[:2], "top_k": 2, "one_label": True, "not_": PHRASES[2]},
        {"texts": PHRASES, "top_k": 1, "boxes": [[[5, 5, 30 + n, 40]] for n in range(8)]},
    ]
    model = request.getfixturevalue(kind)
    alone = PhraseInferencer(model, "cpu", "fp32", batch_size=1)
    for asked, (found, waits) in zip(
        requests, on_device(detect, model, photos, requests), strict=True
    ):
        assert_same_results(found, [result["detections"] for result in alone(photos, **asked)])
        assert_few_waits([waits])


def test_the_default_model_in_bfloat16_is_close_to_the_cpu(on_device, tiny_towers):
    photos, asked = [noise(90, 70)], {"texts": PHRASES, "top_k": 1}
    [([found], _)] = on_device(detect, tiny_towers, photos, [asked], "bf16")
    [expected] = PhraseInferencer(tiny_towers, "cpu", "fp32")(photos, **asked)
    scores = [[box["score"] for box in boxes] for boxes in (found, expected["detections"])]
    assert scores[0] != scores[1] and scores[0] == pytest.approx(scores[1], abs=0.05)


def test_a_tiled_photo_waits_as_one_batch_does(on_both, conv_model):
    requests = [{"texts": PHRASES, "top_k": 2, "tiles": 2}]
    [(expected, _)], [(found, waits)] = on_both(detect, conv_model, [noise(200, 150)], requests)
    assert_same_results(found, expected)
    assert_few_waits([waits])


def test_examples_teach_as_on_the_cpu(on_both, grid_towers):
    data = write_tiles(Path("tiles").resolve(), {"train": 3})
    photos, requests = sorted(data.glob("train/images/*")), [{"top_k": 1}]
    [(expected, _)], [(found, waits)] = on_both(detect, grid_towers, photos, requests, "fp32", data)
    assert [box["phrase"] for box in found[0]] == ["red box", "blue tile"]
    for own, theirs in zip(found, expected, strict=True):
        assert_same_detections(own, theirs, score=0.02)
    assert_few_waits([waits])


def test_an_index_finds_what_the_cpus_does(on_both, conv_model, mixed_shapes):
    (expected, _), (found, waits) = on_both(index_and_search, conv_model, mixed_shapes / "images")
    for hits, theirs in zip(found, expected, strict=True):
        assert [hit["image"] for hit in hits] == [hit["image"] for hit in theirs]
        assert [hit["score"] for hit in hits] == pytest.approx(
            [h["score"] for h in theirs], abs=2e-3
        )
    assert len(waits) <= 2 * MOST_WAITS, waits  # 24 photos are two batches


@pytest.mark.parametrize(("kind", "recordings"), [("conv_model", [2]), ("tiny_towers", [1, 1])])
def test_replayed_graphs_give_each_batch_its_own_result(kind, recordings, request, on_device):
    sizes = [(64, 48), (48, 64), (64, 64)] * 3  # three buckets, and room for two recordings
    batches = [[noise(*size, seed=2 * n + k) for k in (0, 1)] for n, size in enumerate(sizes)]
    plain, tuned, recorded = on_device(detect_tuned, request.getfixturevalue(kind), batches)
    assert recorded == recordings
    for found, expected in zip(tuned, plain, strict=True):
        assert_same_results(found, expected)
