"""Fit the tables of ``dbnet_mm/models/shipped`` from text alone. No photo is involved.

pip install emoji==2.16.0
python tools/fit_text_tables.py words --out owlvit-words.safetensors
python tools/fit_text_tables.py bridge --out owlvit-siglip2.safetensors [--model towers.json]

The text is the class names that mmdet lists for LVIS, Objects365 and ADE20K, Unicode's names of
emoji in 14 languages, and descriptions put together from those names.
"""

import argparse
import random
import re
from pathlib import Path

import emoji
import torch
from torch import Tensor

from dbnet_mm.models import ComposedTextEncoder
from dbnet_mm.models.building import build
from dbnet_mm.models.phrases.bridge import fit_bridge
from dbnet_mm.models.regions.owlvit import pack_words
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.progress import progress

LANGUAGES = ("ar", "de", "es", "fa", "fr", "id", "it", "ja", "ko", "pt", "ru", "tr", "zh")
TRANSLATIONS = 2  # of each emoji's name; the languages take turns
DESCRIPTIONS = 200
PAIRS = 2048  # drawn from twice as many: more gain little
COMMON_WORDS = 1000
NOT_THINGS = re.compile(
    r"\b(face|button|arrows?|o\u2019clock|thirty|circle|square|diamond|triangle|symbols?|hearts?"
    r"|hands?|fingers?|fist|index|moon|input|no|sign|bubble|speaker|globe|chart|cat with"
    r"|\w+ing cat)\b"
)
COLOURS = "black white red green blue yellow orange pink purple brown grey".split()
PEOPLE = ["man", "woman", "boy", "girl", "child", "person", "young man", "old woman"]
CLOTHES = "shirt jacket hat dress coat helmet sweater uniform".split()
RELATIONS = ["on", "next to", "under", "behind", "in front of", "near"]


def emoji_names() -> list[dict[str, str]]:
    """For each emoji that shows a thing, its name by language."""
    emoji.config.load_language(list(LANGUAGES))
    things = []
    for symbol, entry in sorted(emoji.EMOJI_DATA.items()):
        languages = [language for language in ("en", *LANGUAGES) if language in entry]
        names = {key: entry[key].strip(":").replace("_", " ").lower() for key in languages}
        is_picture = len(symbol) == 1 and ord(symbol) >= 0x1F300
        if is_picture and len(names) > len(LANGUAGES) and not NOT_THINGS.search(names["en"]):
            things.append(names)
    return things


def english_names() -> list[str]:
    from mmdet.datasets import ADE20KSegDataset, LVISV1Dataset, Objects365V1Dataset

    names = {thing["en"] for thing in emoji_names()}
    for dataset in (LVISV1Dataset, Objects365V1Dataset, ADE20KSegDataset):
        for name in dataset.METAINFO["classes"]:
            names.add(re.split(r"[(/]", name)[0].replace("_", " ").strip().lower())
    return sorted(names)


def description(names: list[str], rng: random.Random) -> str:
    colour, person, garment = map(rng.choice, (COLOURS, PEOPLE, CLOTHES))
    thing, other = rng.sample(names, 2)
    forms = [
        f"{colour} {thing}",
        f"{colour} {garment}",
        f"{person} in a {colour} {garment}",
        f"{person} holding a {thing}",
        f"{thing} {rng.choice(RELATIONS)} a {other}",
        f"{colour} {thing} {rng.choice(RELATIONS)} the {other}",
    ]
    return rng.choice(forms)


def phrase_pairs() -> list[tuple[str, str]]:
    """Phrases in any language, each with its English."""
    names, rng = english_names(), random.Random(0)
    english = names + [description(names, rng) for _ in range(DESCRIPTIONS)]
    translated = [
        (thing[LANGUAGES[(TRANSLATIONS * number + turn) % len(LANGUAGES)]], thing["en"])
        for number, thing in enumerate(emoji_names())
        for turn in range(TRANSLATIONS)
    ]
    pairs = [(phrase, phrase) for phrase in english] + translated
    random.Random(0).shuffle(pairs)
    return pairs[:PAIRS]


def embed(encoder: ComposedTextEncoder, tower: int, phrases: list[str]) -> Tensor:
    batches = encoder.tokenize(phrases).split(32)
    return torch.cat([encoder.embed(tower, tokens) for tokens in progress(batches, "Encoding")])


def bridge(encoder: ComposedTextEncoder) -> bytes:
    phrases, english = map(list, zip(*phrase_pairs(), strict=True))
    is_english = torch.tensor([a == b for a, b in zip(phrases, english, strict=True)])
    targets, sources = embed(encoder, 0, english), embed(encoder, 1, phrases)
    return fit_bridge(targets, sources, is_english, encoder.towers[:2])


def words(encoder: ComposedTextEncoder) -> bytes:
    tower = encoder.towers[0]
    phrases = [f"a {name}" for name in english_names()] + tower.known_phrases()[:COMMON_WORDS]
    batches = tower.tokenize(list(dict.fromkeys(phrases))).split(256)
    return pack_words(torch.cat([tower.embed(tokens) for tokens in progress(batches, "Encoding")]))


@torch.no_grad()
def main() -> None:
    tables = {"bridge": bridge, "words": words}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", help="a composition's JSON file; by default the default model")
    args = parser.parse_args()
    encoder = build(open_model(args.model).config()["text_encoder"] | {"bridge": None}).eval()
    content = tables[args.table](encoder)
    with atomic_file(args.out) as draft:
        draft.write_bytes(content)


if __name__ == "__main__":
    main()
