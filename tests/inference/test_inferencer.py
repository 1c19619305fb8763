import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_detections, noise, plain_iou, save_image
from PIL import Image, ImageSequence

from dbnet_mm import PhraseInferencer
from dbnet_mm.inference import encoding
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.utils.errors import InputError

FRAMES = [noise(seed=seed) for seed in range(5)]


def found(results):
    return [result["detections"] for result in results]


def test_threads_get_the_answers_of_one(untrained):
    shared = PhraseInferencer(untrained.stored.name, precision="fp32")
    asked = [[f"{n} {'x' * (k % 9)} {k}" for k in range(n, n + 20)] for n in range(24)]

    def ask(finder, n):
        return finder(FRAMES[n % 5], asked[n], top_k=1)[0]["detections"]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: ask(shared, n), range(24)))
    for n, answer in enumerate(answers):
        assert_same_detections(answer, ask(untrained, n))


def test_frames_that_share_one_buffer(untrained):
    def video():
        buffer = np.empty_like(FRAMES[0])
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    first, *others = map(Image.fromarray, FRAMES)
    first.save("x.tif", save_all=True, append_images=others)
    expected = found(untrained(FRAMES, "a", top_k=1))
    assert len({str(detections) for detections in expected}) == 5
    for frames in (video(), ImageSequence.Iterator(Image.open("x.tif"))):
        assert found(untrained(frames, "a", top_k=1)) == expected
    with pytest.warns(UserWarning, match=r"further TIFF pages \(4\)"):
        assert found(untrained("x.tif", "a", top_k=1)) == expected[:1]


def test_an_endless_stream_is_read_as_needed(untrained):
    counter = itertools.count()
    result, pixels = next(untrained.stream((FRAMES[0] for _ in counter), "a"))
    assert result["width"] == 64 and (pixels == FRAMES[0]).all()
    assert next(counter) <= 3 * untrained.batch_size


def test_lists_of_phrases_and_boxes_must_match_the_images(untrained):
    with pytest.raises(InputError, match="2 images but 3 lists of phrases"):
        untrained(iter(FRAMES[:2]), [["a"]] * 3)
    with pytest.raises(InputError, match="more images than the 1 lists of boxes"):
        untrained(FRAMES, "a", boxes=[[1, 1, 9, 9]])
    with pytest.raises(InputError, match="Pass a list"):
        untrained(FRAMES, "cat . dog .")


def test_bad_and_oversized_images_leave_their_batch_alone(untrained, monkeypatch):
    expected, encode = found(untrained(FRAMES[:2], "a", top_k=2)), untrained.model.encode_regions

    def short_of_memory(images, boxes):
        if any(image.shape[1] == 50 for image in images):
            torch.empty(1 << 60, dtype=torch.uint8)
        return encode(images, boxes)

    monkeypatch.setattr(untrained.model, "encode_regions", short_of_memory)
    monkeypatch.setattr(untrained, "batch_size", 4)
    images = ["gone.jpg", FRAMES[0], save_image(Path("big.png"), 50, 50), FRAMES[1]]
    with pytest.warns(UserWarning):
        results = untrained(images, "a", top_k=2)
    errors = [result.get("error") for result in results]
    assert errors == ["no such file", None, "there is not enough memory for it", None]
    for ours, theirs in zip(found(results)[1::2], expected, strict=True):
        assert_same_detections(ours, theirs)


def test_a_reduced_jpeg_has_boxes_in_its_full_size(untrained, two_shapes, monkeypatch):
    monkeypatch.setattr(encoding, "_LEAST_DECODED_SIDE", 190)
    two_shapes.resize((1024, 768)).save("x.jpg", quality=95)
    assert untrained.decode("x.jpg").pixels.shape == (192, 256, 3)
    for boxes in (None, [[80.5, 96, 352, 368]]):
        reduced = untrained("x.jpg", "a", top_k=1, boxes=boxes)[0]
        full, pixels = next(untrained.stream("x.jpg", "a", top_k=1, boxes=boxes))
        assert (reduced["height"], reduced["width"]) == pixels.shape[:2] == (768, 1024)
        assert_same_detections(reduced["detections"], full["detections"], score=0.02, box=8)
    assert reduced["detections"][0]["box"] == boxes[0]


# A cow, its calf in front (IoU 0.4), a second box on the cow (IoU 0.9), and a horse.
BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 4], [0, 1, 10, 10], [20, 0, 30, 10]])
SCORES = {
    "cow": [0.9, 0.7, 0.8, 0.55],
    "horse": [0.1, 0.1, 0.6, 0.95],
    "white cow": [0.1, 0.1, 0.92, 0.1],
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(0, 0), (0, 1), (0, 3), (1, 3), (1, 2)]),
        ({"nms_iou": None}, [(0, 0), (0, 3), (1, 3), (1, 2)]),  # this model's own 0.3
        ({"one_label": True}, [(0, 0), (0, 1), (1, 3)]),
        ({"not_": "white cow"}, [(0, 1), (0, 3), (1, 3)]),
        ({"not_": ["white cow"], "top_k": 1}, [(0, 1), (1, 3)]),
        ({"not_": "white cow", "one_label": True, "threshold": 0.99}, []),
    ],
)
def test_phrases_compete_only_on_request(untrained, monkeypatch, options, expected):
    def classifiers(phrases):
        weights = torch.tensor([SCORES[phrase] for phrase in phrases]).logit()
        return Classifiers(weights, torch.zeros(len(phrases)))

    monkeypatch.setattr(untrained, "encode_phrases", classifiers)
    regions, options = (
        Regions.of_one(BOXES, torch.eye(4)),
        {"threshold": 0.5, "nms_iou": 0.5} | options,
    )
    [kept] = untrained.select(regions, classifiers(["cow", "horse"]), **options)
    assert list(zip(kept.phrases.tolist(), kept.regions.tolist(), strict=True)) == expected


def test_one_label_leaves_no_object_twice_and_options_can_be_defaults(untrained):
    finder = PhraseInferencer(untrained.stored.name, one_label=True, nms_iou=0.2, threshold=0)
    for detections in found(finder(FRAMES, ["a", "b", "c"])):
        pairs = itertools.combinations([d["box"] for d in detections], 2)
        assert max(plain_iou(*pair) for pair in pairs) <= 0.2
    assert len(finder(FRAMES[0], ["a", "b"], one_label=False, nms_iou=1)[0]["detections"]) == 72
