import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import noise, save_image, write
from PIL import Image

from dbnet_mm.inference import inputs
from dbnet_mm.inference.folders import describe_skipped, images_in
from dbnet_mm.utils.errors import InputError
from dbnet_mm.visualization.drawing import save_picture


def decoded(images):
    return [inputs.decode(source).pixels for source in inputs.expand_images(images)]


def test_every_form_of_one_image(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    content, tensor = save_image(Path("in/x.png")).read_bytes(), torch.from_numpy(noise())
    first = tensor.permute(2, 0, 1)
    forms = ["~/in/x.png", "~/in", content, bytearray(content), io.BytesIO(content), noise() / 255]
    forms += [tensor, first, first[None], (first / 255).requires_grad_(), noise().astype(int)]
    for form in forms:
        np.testing.assert_array_equal(decoded(form), [noise()])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.randn(3, 9, 9), "not normalized"),
        (np.full((9, 9), np.nan), "NaN"),
        (np.zeros((9, 9, 5), np.uint8), "expected the shape"),
        (b"text", "4 bytes: empty, or not an image"),
        (io.StringIO("text"), "StringIO: expected a path"),
        (None, "NoneType: expected a path"),
    ],
)
def test_what_is_no_image_gets_one_error(image, message):
    assert len(sources := list(inputs.expand_images(image))) == 1
    with pytest.raises(InputError, match=message):
        inputs.decode(sources[0])


def test_a_folder_counts_what_it_skips():
    kept = ["a.HEIC", "b.jp2", "c.mpo", "no suffix", "x_detections.jpg", "sub/d.jpg_large"]
    skipped = [
        "@eaDir/a.jpg/thumb.jpg",
        "sub/#recycle/e.jpg",
        ".hidden.jpg",
        "f.CR2",
        "private/g.jpg",
    ]
    for name in (*kept, *skipped, "sub/h_small.jpg", "sub/deep/i.jpg"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        save_image(Path("x.jpg")).rename(Path("in", name))
    write(Path("in/notes.txt"), "text"), write(Path("in/README"), "text")
    save_picture(Image.new("RGB", (9, 9)), "in/out/a_detections.jpg", "in/a.HEIC")
    counts = Counter()
    found = images_in(Path("in"), ["private/", "*_small.*", "in/sub/deep", "*in"], counts)
    assert found == [Path("in", name) for name in kept]
    assert describe_skipped(counts).startswith("Skipped excluded folders (2), files that are not")
    assert counts == {
        "@eaDir folders": 1,
        "#recycle folders": 1,
        "hidden files": 1,
        "camera raw files": 1,
        "excluded folders": 2,
        "excluded files": 1,
        "files that are not images": 2,
        "earlier drawings": 1,
    }


@pytest.mark.parametrize(
    "phrase",
    ["cat . laptop . zebra .", "cat . dog", "a cat. a remote control.", "tv. cat", "кот. собака."],
)
def test_a_list_typed_as_one_phrase(phrase):
    with pytest.raises(InputError, match="is a list .* Repeat it"):
        inputs.refuse_list(phrase, "Repeat it.")


def test_full_stops_that_make_no_list():
    phrases = "St. Bernard|a tall, thin man|a dog.|cat .|Mt. Fuji vs. the sky|a 2.5 in nail|no. 7"
    phrases += "|a U.S. flag|John F. Kennedy|example.com|wait... what|A man. He wears a red hat."
    assert [phrase for phrase in phrases.split("|") if inputs._listed_names(phrase)] == []


def test_boxes_bare_or_for_each_image():
    box = [1, 2, 3, 4]
    for given, lengths in (
        ([box], [1]),
        (torch.tensor([box, box]), [2]),
        ([], [0]),
        ([[], [box]], [0, 1]),
        (np.array([[box], [box]]), [1, 1]),
    ):
        assert list(map(len, inputs.boxes_per_image(given))) == lengths
