import json
import shutil
import socket
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_detections, limited, plain_iou, run, write
from PIL import Image

from dbnet_mm import PhraseInferencer
from dbnet_mm.utils.errors import InputError

SQUARE, CIRCLE = [10, 12, 44, 46], [80, 50, 116, 86]


def found(finder, *arguments, **settings):
    return finder(*arguments, **settings)[0]["detections"]


def test_finds_what_is_there_and_nothing_else(finder, two_shapes):
    result = finder(two_shapes, ["a blue circle", "a green triangle", "a red square"])[0]
    assert (result["image"], result["width"], result["height"]) == (None, 128, 96)
    assert [d["phrase"] for d in result["detections"]] == ["a blue circle", "a red square"]
    for detection, box in zip(result["detections"], (CIRCLE, SQUARE), strict=True):
        assert plain_iou(detection["box"], box) > 0.7
    assert found(finder, Image.new("RGB", (96, 96), "white"), "a red square") == []
    assert found(finder, two_shapes, []) == []
    assert len(found(finder, two_shapes, "a green triangle", top_k=2)) == 2


def test_ten_thousand_phrases_do_not_change_a_result(finder, two_shapes):
    alone = found(finder, two_shapes, "a red square", top_k=3)
    many = [f"thing {n}" for n in range(9999)] + ["a red square"]
    assert_same_detections(found(finder, two_shapes, many, top_k=3)[-3:], alone)


def test_results_do_not_depend_on_the_batch(model, finder, two_shapes):
    images = [two_shapes.resize((70, 130)), two_shapes, two_shapes.resize((126, 96)), two_shapes]
    texts = [["a red square"], *[[f"a {c} circle" for c in ("red", "blue", "green")]] * 3]
    batched = PhraseInferencer(model, precision="fp32", batch_size=4)
    for asked in (texts, [texts[1]] * 4):
        for result, image, phrases in zip(
            batched(images, asked, top_k=2), images, asked, strict=True
        ):
            assert_same_detections(result["detections"], found(finder, image, phrases, top_k=2))


def test_phrases_come_back_as_typed(finder, two_shapes):
    texts = ["car", "taxi", "St. Bernard", " Red  Bag", "café", "car"]
    assert [d["phrase"] for d in found(finder, two_shapes, texts, top_k=1)] == texts


@pytest.mark.parametrize("phrase", ["x" * 40 + " red", "猫", "red 猫", "", "..."])
def test_a_phrase_that_cannot_be_read_whole_is_refused_by_name(finder, two_shapes, phrase):
    with pytest.raises(InputError, match="cannot read") as error:
        finder(two_shapes, ["a dog", phrase])
    assert repr(phrase) in str(error.value) and "a dog" not in str(error.value)


def test_own_boxes_and_the_three_steps(finder, two_shapes):
    boxes = [[80.25, 50, 116, 86], SQUARE]
    detections = found(finder, np.array(two_shapes), "a blue circle", top_k=1, boxes=boxes)
    regions = finder.encode_regions(two_shapes, boxes)
    scores = finder.score(regions, finder.encode_phrases(["a blue circle"])).sigmoid()
    assert detections == [
        {"phrase": "a blue circle", "box": boxes[0], "score": pytest.approx(scores[0, 0, 0])}
    ]
    assert found(finder, two_shapes, "a blue circle", top_k=1, boxes=[]) == []
    with pytest.raises(InputError, match="Box 1 of image 0"):
        finder(two_shapes, "a", boxes=[SQUARE, [50, 50, 20, 20]])


@pytest.mark.parametrize("kind", ["exif", "alpha", "palette", "cmyk", "sixteen"])
def test_image_kinds_give_the_right_boxes(finder, two_shapes, kind):
    import cv2

    path, pixels = Path("x.jpg" if kind in ("exif", "cmyk") else "x.png"), np.array(two_shapes)
    if kind == "exif":
        exif = Image.Exif()
        exif[0x0112] = 6
        two_shapes.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)
    elif kind == "alpha":  # black is hidden under the transparent background
        opaque = (pixels != 230).any(-1, keepdims=True)
        Image.fromarray(np.dstack([pixels * opaque, opaque * np.uint8(255)])).save(path)
    elif kind == "sixteen":
        cv2.imwrite(str(path), pixels[..., ::-1].astype(np.uint16) * 257)
    else:
        two_shapes.convert("P" if kind == "palette" else "CMYK").save(path, quality=95)
    for image in (path, Image.open(path)):
        result = finder(image, "a blue circle", top_k=1)[0]
        assert (result["width"], result["height"]) == (128, 96)
        assert plain_iou(result["detections"][0]["box"], CIRCLE) > 0.7


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_extreme_shapes(finder, size):
    for detection in found(finder, Image.new("RGB", size), "a", top_k=1):
        assert 0 <= detection["box"][0] <= detection["box"][2] <= size[0]


def test_detect_does_the_rest_of_a_folder(model, two_shapes, capsys):
    for name in ("in/é 1.JPG", "in/sub/é 1.png"):
        Path(name).parent.mkdir(parents=True)
        two_shapes.save(name)
    write(Path("in/bad.jpg"), "no")
    texts = write(Path("texts.txt"), "\ufeffa red square\r\n\r\n  a green cross \r\n")
    flags = "--texts-file", texts, "--model", model, "--json", "r.jsonl", "--out-dir", "out"
    assert run("detect", "in", *flags) == 1
    printed = capsys.readouterr()
    assert "in/bad.jpg: empty, or not an image" in printed.err and "a red square" in printed.out
    lines = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    assert [(r["image"], [d["phrase"] for d in r["detections"]]) for r in lines] == [
        ("in/é 1.JPG", ["a red square"]),
        ("in/sub/é 1.png", ["a red square"]),
    ]
    assert len(list(Path("out").iterdir())) == 2
    assert run("detect", "in", *flags, "--json", "in/sub/é 1.png") == 1
    assert Image.open("in/sub/é 1.png").size == (128, 96)


def test_detect_does_not_overwrite_its_checkpoint(model, two_shapes, capsys):
    two_shapes.save("x.png")
    checkpoint = shutil.copy(next(model.parent.glob("iter_*.pth")), "c.pth")
    assert run("detect", "x.png", "--text", "a", "--model", checkpoint, "--json", checkpoint) == 1
    assert "does not hold detections" in capsys.readouterr().err


def test_unreadable_images_from_python(finder, two_shapes):
    with pytest.raises(InputError, match="gone.jpg: no such file"):
        finder("gone.jpg", "a")
    with pytest.warns(UserWarning, match="gone.jpg"):
        results = finder(["gone.jpg", two_shapes], "a red square")
    assert results[0]["error"] == "no such file" and len(results[1]["detections"]) == 1


def test_limits_refuse_quickly_in_little_memory(model, two_shapes):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0))
    Path("huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"0"))
    )
    write(Path("huge.jsonl"), {"filename": "huge.png"})
    write(Path("many.txt"), "a\n" * 200_001)
    regions = [{"phrase": "a", "bbox": [[1, 1, 5, 5]] * 5001}]
    write(Path("crowded.jsonl"), {"filename": "x.png", "grounding": {"regions": regions}})
    capped = limited("RLIMIT_DATA", 600 << 20)
    for arguments, message in (
        (["prepare", "huge.jsonl"], "limit of 250,000,000 pixels"),
        (["prepare", "crowded.jsonl"], "limit of 5,000 regions"),
        (["detect", "x.png", "--texts-file", "many.txt"], "limit of 200,000"),
    ):
        environment = {"OPENBLAS_NUM_THREADS": "1", "DBNET_MM_CACHE": "cache"}
        command = [*capped, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_stored_model_needs_no_network(model, two_shapes, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    for name in (model, model.parent, next(model.parent.glob("iter_*.pth"))):
        assert found(PhraseInferencer(name), two_shapes, "a red square", threshold=0.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"CharCNN"', '"os.mkdir"', "'os.mkdir', which is not registered"),
        ('"format_version": ', '"format_version": 9', "newer dbnet_mm"),
        ('"length": 32', '"length": 64', "does not fit this model"),
    ],
)
def test_altered_model_folders_are_refused(model, old, new, message):
    card = shutil.copytree(model, Path("copy")) / "model.json"
    write(card, card.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        PhraseInferencer("copy")


def test_mmdets_own_inferencer(model, finder, two_shapes):
    from mmdet.apis import DetInferencer

    two_shapes.save("x.png")
    checkpoint = str(next(model.parent.glob("iter_*.pth")))
    inferencer = DetInferencer(str(ROOT / "configs/dbnet_demo.py"), checkpoint, show_progress=False)
    inferencer.model.precision = "fp32"
    texts = ["a blue circle", "a red square"]
    for arguments in (
        {"texts": [texts]},
        {"texts": ". ".join(texts) + ".", "custom_entities": True},
    ):
        output = inferencer("x.png", return_datasamples=True, out_dir="out", **arguments)
        theirs = output["predictions"][0].pred_instances
        rows = zip(theirs.label_names, theirs.bboxes.tolist(), theirs.scores.tolist(), strict=True)
        detections = [dict(zip(("phrase", "box", "score"), row, strict=True)) for row in rows]
        assert_same_detections(detections, found(finder, "x.png", texts, threshold=0))


def test_mmcv_nms_runs_and_other_ops_explain():
    from mmcv.ops import box_iou_rotated, nms

    if type(sys.modules["mmcv._ext"]).__name__ != "_StandIn":
        pytest.skip("mmcv is compiled")
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5)[1].tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="compiled mmcv"):
        box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
