"""Generated files in the layout of the authors' release, against a forward pass in NumPy."""

import math
import os

import numpy as np
import pytest
from helpers import noise, options, run
from numpy.lib.stride_tricks import sliding_window_view

from dbnet_mm import PhraseInferencer

SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyz!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~ \t\n\r\v\f"
VGG_CHANNELS, TEXT_CHANNELS, HIDDEN = (4, 6, 8, 8, 8), (8, 8, 8, 8, 12, 12), 16
TEXT_LAYERS = (
    ("conv1", 7),
    ("conv2_1", 7),
    ("conv2_2", 3),
    ("conv2_3", 3),
    ("conv3_1", 3),
    ("conv3_2", 3),
)
BLOCKS = {
    2: "abc",
    3: ["a", "b1", "b2", "b3"],
    4: ["a", *(f"b{i}" for i in range(1, 23))],
    5: "abc",
}


class Layers(dict):
    """Makes each layer's weights when the forward pass first asks for it."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def of(self, name, *shape, bias=True):
        if name not in self:
            weights = self.rng.standard_normal(shape, "f4") / math.prod(shape[:-1]) ** 0.5
            self[name] = {"weights": weights}
            if bias:
                self[name]["biases"] = self.rng.standard_normal(shape[-1], "f4") / 10
        return self[name]["weights"], self[name].get("biases", 0)

    def conv(self, x, name, rows, columns, outputs, stride=1, bias=True):
        weights, biases = self.of(name, rows, columns, x.shape[2], outputs, bias=bias)
        x = np.pad(x, [(rows // 2,) * 2, (columns // 2,) * 2, (0, 0)])
        windows = sliding_window_view(x, (rows, columns), (0, 1))[::stride, ::stride]
        return np.tensordot(windows, weights, [(3, 4, 2), (0, 1, 2)]) + biases

    def linear(self, x, name, outputs):
        weights, biases = self.of(name, len(x), outputs)
        return x @ weights + biases

    def normed(self, x, conv, norm, size, outputs, stride=1):
        x = self.conv(x, conv, size, size, outputs, stride, bias=False)
        ranges = {
            "scale": (0.3, 0.9),
            "offset": (-0.1, 0.1),
            "mean": (-0.1, 0.1),
            "variance": (0.5, 2),
        }
        n = self.setdefault(
            norm, {k: self.rng.uniform(*r, outputs).astype("f4") for k, r in ranges.items()}
        )
        return (x - n["mean"]) / np.sqrt(n["variance"] + 1e-6) * n["scale"] + n["offset"]


def pool(x, size, padding):
    x = np.pad(x, [(0, padding[0]), (0, padding[1]), (0, 0)])
    return sliding_window_view(x, (size, size), (0, 1))[::2, ::2].max((3, 4))


def roi_pool(x, box, size):
    x1, y1, x2, y2 = (int(v / 16 + 0.5) for v in (box[0], box[1], box[2] - 1, box[3] - 1))
    out = np.zeros((size, size, x.shape[2]), "f4")
    for i, j in np.ndindex(size, size):
        height, width = (y2 - y1 + 1) / size, (x2 - x1 + 1) / size
        cells = x[y1 + int(i * height) : y1 + math.ceil((i + 1) * height)]
        cells = cells[:, x1 + int(j * width) : x1 + math.ceil((j + 1) * width)]
        out[i, j] = cells.max((0, 1)) if cells.size else 0
    return out


def vgg(layers, x, box):
    for stage, (depth, channels) in enumerate(zip((2, 2, 3, 3, 3), VGG_CHANNELS, strict=True), 1):
        for index in range(1, depth + 1):
            x = layers.conv(x, f"conv{stage}_{index}", 3, 3, channels).clip(0)
        x = pool(x, 2, np.array(x.shape) % 2) if stage < 5 else x
    x = roi_pool(x, box, 7).transpose(2, 0, 1).ravel()
    return layers.linear(layers.linear(x, "fc6", 24).clip(0), "fc7", 24).clip(0)


def resnet(layers, x, box):
    x = pool(layers.normed(x, "conv1", "bn_conv1", 7, 64, 2).clip(0), 3, (1, 1))
    for stage, blocks in BLOCKS.items():
        x, width = roi_pool(x, box, 14) if stage == 5 else x, 16 << stage
        for block in blocks:

            def branch(x, name, *sizes, prefix=f"{stage}{block}_branch"):
                return layers.normed(x, f"res{prefix}{name}", f"bn{prefix}{name}", *sizes)

            stride = 2 if block == "a" and stage > 2 else 1
            y = branch(branch(x, "2a", 1, width, stride).clip(0), "2b", 3, width).clip(0)
            x = branch(x, "1", 1, 4 * width, stride) if block == "a" else x
            x = (x + branch(y, "2c", 1, 4 * width)).clip(0)
    return x.mean((0, 1))


def classifier(layers, phrase, channels):
    x = np.eye(74, dtype="f4")[[SYMBOLS.index(c) for c in (f"{phrase} . " * 256)[:256]]][None]
    for (name, size), outputs in zip(TEXT_LAYERS, TEXT_CHANNELS, strict=True):
        x = layers.conv(x, name, 1, size, outputs)
        x = np.maximum(x, 0.1 * x)
        x = np.maximum(x[:, ::2], x[:, 1::2]) if name in ("conv1", "conv2_3", "conv3_2") else x
    x = layers.linear(x[0].T.ravel(), "fc4", HIDDEN)
    x = layers.linear(np.maximum(x, 0.1 * x), "pre_dy_fc1", HIDDEN)
    slopes = layers.setdefault("pre_dy_fc1_relu", np.linspace(0, 0.5, HIDDEN, dtype="f4")[None])
    x = layers.linear(np.where(x > 0, x, slopes[0] * x), "pre_dy_fc2", HIDDEN)
    return layers.linear(np.maximum(x, 0.15 * x), "dy_param", channels + 1)  # no slopes in the file


@pytest.mark.parametrize("network", [vgg, resnet])
def test_converted_weights_give_the_same_scores(network, capsys):
    image, boxes, phrases = noise(85, 70), [[0, 0, 85, 70], [20, 10, 66, 50]], ["a cat", "gate 7 !"]
    visual, text = Layers(), Layers()
    pixels = (image[..., ::-1] - np.array([103.939, 116.779, 123.68])).astype("f4")
    features = np.array([network(visual, pixels, box) for box in boxes])
    parameters = np.array([classifier(text, phrase, features.shape[1]) for phrase in phrases])
    expected = 2 * (parameters[:, :-1] @ features.T + parameters[:, -1:])
    np.save("visual.npy", dict(visual))
    np.save("text.npy", dict(text))

    sizes = {
        "model__preprocessing__short_side": 70,
        "model__text_encoder__channels": list(TEXT_CHANNELS),
        "model__text_encoder__out_channels": HIDDEN,
        "model__head__hidden_channels": [HIDDEN, HIDDEN],
    }
    if network is vgg:
        sizes["model__region_pathway__backbone__channels"] = list(VGG_CHANNELS)
        sizes["model__region_pathway__backbone__out_channels"] = 24
    flags = "convert", "--visual", "visual.npy", *options(**sizes)
    assert run(*flags, "--text", "text.npy", "--out", "model") == 0
    model = PhraseInferencer("model", precision="fp32")
    logits = model.score(model.encode_regions(image, boxes), model.encode_phrases(phrases))
    np.testing.assert_allclose(logits[0], expected, rtol=1e-3, atol=1e-4 * abs(expected).max())

    assert run(*flags, "--text", "visual.npy", "--out", "other") == 1
    assert "visual.npy" in capsys.readouterr().err
    assert run(*flags, "--out", "start") == 0
    fresh = model.stored.build()
    for parameter in fresh.parameters():
        parameter.data.zero_()
    fresh.region_pathway.backbone.pretrained = "start"
    fresh.init_weights()
    np.testing.assert_array_equal(
        next(fresh.region_pathway.parameters()).detach().permute(2, 3, 1, 0),
        next(iter(visual.values()))["weights"],
    )


def test_a_weights_file_runs_no_code(capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    np.save("bad.npy", {"fc6": Payload()})
    assert run("convert", "--visual", "bad.npy", "--out", "model") == 1
    assert "could run code" in capsys.readouterr().err and os.listdir() == ["bad.npy"]
