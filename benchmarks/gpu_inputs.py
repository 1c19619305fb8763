"""Made-up photos, phrases and weights for ``gpu_check.py``, which downloads nothing."""

import json
import random
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from PIL import Image

from dbnet_mm.data.scenes import COLOURS, SHAPES, make_scene

# Like Visual Genome's: most photos have one of a few shapes.
_SIZES = [(800, 600)] * 4 + [(500, 375)] * 4 + [(500, 333)] * 4 + [(375, 500), (333, 500)]
_SIZES += [(500, 500), (1024, 576)]
_OWN_PHRASES, _NEW_PHRASES = 43, 35  # of an image, as in Visual Genome


def write_photos(folder: Path, count: int) -> list[Path]:
    """JPEGs of enlarged scenes, with grain that makes them as slow to decode as photos are."""
    folder.mkdir(parents=True)
    rng, paths = random.Random(0), [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        if number >= 2 * len(_SIZES):
            path.symlink_to(paths[number % (2 * len(_SIZES))].resolve())
            continue
        pixels = np.array(make_scene(rng)[0].resize(_SIZES[number % len(_SIZES)]))
        grain = np.random.default_rng(number).normal(0, 8, pixels.shape)
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def descriptions(count: int) -> list[str]:
    """Distinct phrases of about five words, from some thousands of made-up ones."""
    rng, phrases = random.Random(0), {}
    words = ["".join(rng.choices(ascii_lowercase, k=rng.randint(3, 7))) for _ in range(3000)]
    while len(phrases) < count:
        colour, place = rng.choice(list(COLOURS)), rng.choice(("on", "in", "near", "with"))
        phrases[f"{colour} {rng.choice(words)} {place} the {rng.choice([*SHAPES, *words])}"] = None
    return list(phrases)


def short_phrases(count: int) -> list[str]:
    """The made-up OWL-ViT reads 14 letters."""
    return [f"a {''.join(letters)}" for letters in product(ascii_lowercase, repeat=3)][:count]


def write_genome(folder: Path, count: int, split: str) -> Path:
    rng, phrases = random.Random(0), descriptions(_NEW_PHRASES * count + _OWN_PHRASES)
    entries = []
    for number, _ in enumerate(write_photos(folder / "images", count)):
        regions = [
            {"phrase": phrase, "x": rng.randrange(150), "y": rng.randrange(150)}
            | {"width": rng.randint(20, 180), "height": rng.randint(20, 180)}
            for phrase in phrases[_NEW_PHRASES * number :][:_OWN_PHRASES]
        ]
        entries.append({"id": number, "regions": regions})
    (folder / "region_descriptions.json").write_text(json.dumps(entries))
    (folder / "splits.json").write_text(json.dumps({split: list(range(count))}))
    return folder


def write_owlvit(folder: Path, is_small: bool) -> str:
    """OWL-ViT B/32, or a small one, with random weights and a tokenizer of single letters."""
    import transformers

    letters = ["!", *ascii_lowercase]
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab=dict(zip(tokens, range(len(tokens)), strict=True)),
        merges=[],
        pad_token="!",
        model_max_length=16,
    )
    text = {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2}
    text |= {"eos_token_id": len(tokens) - 1}
    config = transformers.OwlViTConfig(text_config=text)
    if is_small:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2}
        vision = sizes | {"image_size": 96}
        config = transformers.OwlViTConfig(
            text_config=sizes | text, vision_config=vision, projection_dim=32
        )
    torch.manual_seed(0)
    model = transformers.OwlViTForObjectDetection(config)
    for parameter in (*model.box_head.parameters(), *model.class_head.parameters()):
        torch.nn.init.normal_(parameter, std=0.5 / config.vision_config.hidden_size**0.5)
    side = config.vision_config.image_size
    resizer = transformers.OwlViTImageProcessor(size={"height": side, "width": side})
    transformers.OwlViTProcessor(resizer, tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder.resolve())
