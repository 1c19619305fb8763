"""Small inputs that several test files build."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dbnet_mm.cli import main

ROOT = Path(__file__).parent.parent
# The suite hides any GPU. This is the setting that tests/gpu puts back for its own processes.
USERS_GPUS = {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}


def reference_file(name):
    """Real data that may not be redistributed, from $DBNET_MM_REFERENCE_DATA or ../shared."""
    path = Path(os.environ.get("DBNET_MM_REFERENCE_DATA", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not on this machine")
    return path


def run(*arguments):
    return main([str(argument) for argument in arguments])


def limited(limit, value):
    """The start of a ``dbnet-mm`` command line that runs under a resource limit."""
    code = f"import resource as r; r.setrlimit(r.{limit}, ({value},) * 2); import dbnet_mm.__main__"
    return [sys.executable, "-c", code]


def options(**values):
    """``--cfg-options`` from keywords, with __ for a dot."""
    return ["--cfg-options", *(f"{k.replace('__', '.')}={v}" for k, v in values.items())]


def noise(width=64, height=48, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_image(path, width=64, height=48, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.fromarray(noise(width, height)).save(path, exif=exif)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def write_genome(folder, images, splits=None):
    """``images`` maps an id to its regions, each (phrase, x, y, width, height)."""
    keys = "phrase", "x", "y", "width", "height"
    entries = [
        {
            "id": image_id,
            "regions": [
                dict(zip(keys, region, strict=True), region_id=image_id * 100 + n)
                for n, region in enumerate(regions)
            ],
        }
        for image_id, regions in images.items()
    ]
    write(folder / "region_descriptions.json", entries)
    write(folder / "image_data.json", [{"image_id": i, "width": 64, "height": 48} for i in images])
    for image_id in images:
        save_image(folder / "images" / f"{image_id}.jpg")
    if splits:
        write(folder / "splits.json", splits)
    return folder


def write_tiles(folder, counts):
    """YOLO's layout: a red box and a blue tile a photo, 2 pixels off ``grid_towers``' boxes."""
    write(folder / "data.yaml", "names: [red box, blue tile, ghost]")
    number = 0
    for split, count in counts.items():
        for _ in range(count):
            image, lines = Image.new("RGB", (96, 96), (200 + number,) * 3), []
            for label, colour in enumerate(("red", "blue")):
                x, y = 16 * ((number + 2 * label) % 5), 16 * (number // 2 % 5)
                ImageDraw.Draw(image).rectangle((x, y, x + 15, y + 15), colour)
                lines.append(f"{label} {(x + 14) / 96} {(y + 14) / 96} {1 / 6} {1 / 6}")
            (folder / split / "images").mkdir(parents=True, exist_ok=True)
            image.save(folder / split / f"images/{number}.png")
            write(folder / split / f"labels/{number}.txt", "\n".join(lines))
            number += 1
    return folder


def rows_of(table):
    """Each region as (image file name, phrase, box)."""
    return [
        (Path(table.image_paths[image]).name, table.phrases[phrase], box)
        for image in range(len(table.image_ids))
        for phrase, box in zip(
            table.region_phrases[table.regions_of(image)],
            table.boxes[table.regions_of(image)].tolist(),
            strict=True,
        )
    ]


def random_boxes(rng, *shape, side=100):
    corners = rng.integers(0, side, (*shape, 2))
    return np.concatenate([corners, corners + rng.integers(1, side, (*shape, 2))], -1).astype("f4")


def plain_iou(a, b):
    width = max(min(a[2], b[2]) - max(a[0], b[0]), 0)
    height = max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if width * height else 0.0


def assert_same_detections(first, second, score=1e-4, box=0.05):
    assert [d["phrase"] for d in first] == [d["phrase"] for d in second]
    for key, tolerance in (("score", score), ("box", box)):
        np.testing.assert_allclose(
            [d[key] for d in first], [d[key] for d in second], atol=tolerance
        )


def write_tiny_owlvit(folder, kind="OwlViT"):
    """A random OwlViT or Owlv2 of a few thousand weights, in the layout of the published ones."""
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    text = {"vocab_size": len(tokens), "max_position_embeddings": 32}
    text |= {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = getattr(transformers, f"{kind}Config")(
        text_config=sizes | text,
        vision_config=sizes | {"image_size": 96, "patch_size": 16},
        projection_dim=32,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForObjectDetection")(config)
    for head in (model.box_head, model.class_head):
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(folder)
    return folder


def write_tiny_siglip(folder):
    """A random SigLIP that reads 64 places, a byte each."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import SiglipConfig, SiglipModel

    tokens = ["<pad>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    tokenizer.enable_padding(length=64)
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    text = {"vocab_size": len(tokens), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    config = SiglipConfig(
        text_config=sizes | text, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    SiglipModel(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_tiny_composition(path, owlvit, siglip):
    """The default model's JSON file with tiny towers, and a bridge between those."""
    import torch

    from dbnet_mm.models import OwlViTTextEncoder, SiglipTextEncoder
    from dbnet_mm.models.phrases.bridge import fit_bridge
    from dbnet_mm.storage.published import DEFAULT_CARD, published_model

    card = json.loads(DEFAULT_CARD.read_text())
    model = card["model"]
    model["preprocessing"] = published_model(str(owlvit))["preprocessing"]
    for number, folder in enumerate((owlvit, siglip)):
        model["region_pathway"]["towers"][number]["pretrained"] = str(folder)
        model["text_encoder"]["towers"][number]["encoder"]["pretrained"] = str(folder)
    towers = OwlViTTextEncoder(str(owlvit)), SiglipTextEncoder(str(siglip))
    phrases = [f"{a}{b}{a}" for a in "aeiou" for b in "bcdfghjklm"]
    with torch.no_grad():
        vectors = [tower.embed(tower.tokenize(phrases)) for tower in towers]
        bridge = fit_bridge(*vectors, torch.arange(len(phrases)) < 25, towers)
    path.with_suffix(".safetensors").write_bytes(bridge)
    model["text_encoder"]["bridge"] = str(path.with_suffix(".safetensors"))
    return write(path, card)


def tiny_model_config(**pathway):
    """A detector of a few thousand weights. Keywords replace parts of its region pathway."""
    backbone = {"type": "VGGBackbone", "channels": [4, 8, 8, 8], "depths": [1] * 4}
    rpn = {"type": "RegionProposalNetwork", "channels": 8, "sizes": [16, 24, 32, 48, 64]}
    return {
        "type": "DBNetDetector",
        "precision": "fp32",
        "preprocessing": {"type": "ImagePreprocessor", "short_side": 96, "size_divisor": 32},
        "region_pathway": {
            "type": "ConvRegionPathway",
            "backbone": backbone | {"out_channels": 16, "pool_size": 2},
            "rpn": rpn | {"test_proposals": 12, "nms_iou": 0.3},
        }
        | pathway,
        "text_encoder": {"type": "CharCNN", "length": 32, "channels": [4] * 6, "out_channels": 8},
        "head": {"type": "DynamicClassifierHead", "hidden_channels": [8], "init_std": 0.3},
    }


_RESNET = {"type": "ResNet", "depth": 18, "base_channels": 4, "norm_cfg": {"type": "BN"}}
_SWIN = {"type": "SwinTransformer", "embed_dims": 4, "depths": [2, 1, 1, 1], "num_heads": [1] * 4}
_STANDARDIZED = {"conv_cfg": {"type": "ConvWS"}, "norm_cfg": {"type": "GN", "num_groups": 2}}
_TOP = {"top": {"type": "LinearTop", "channels": [16]}}
_PYRAMID = _TOP | {
    "neck": {"type": "FPN", "in_channels": [4, 8, 16, 32], "out_channels": 8, "num_outs": 5},
    "roi_extractor": {"type": "SingleRoIExtractor", "roi_layer": {"type": "RoIAlign"}},
}
MMDET_PATHWAYS = {
    "resnet": {"backbone": _RESNET | _STANDARDIZED} | _TOP,
    "resnet_fpn": {"backbone": _RESNET} | _PYRAMID,
    "swin_fpn": {"backbone": _SWIN | {"act_cfg": {"type": "GELU"}}} | _PYRAMID,
}
