"""Each kind of work beside its baseline, in one run, with their answers checked against each other.

python benchmarks/speed.py --photos FOLDER_IN_VISUAL_GENOME_LAYOUT --phrases FOLDER_OF_JSON

It uses the GPU if there is one. Counts are smaller on a CPU, and each row says what it used.
On a CPU the peers need the export extra, and `pip install openvino`.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import speed_commands
import speed_features
import speed_models
import torch
from common import machine, print_table, real_phrases
from speed_models import Setup

from dbnet_mm.inference.folders import images_in
from dbnet_mm.text import normalize_phrase

GROUPS = {
    "vgg": speed_models.vgg_rows,
    "owlvit": speed_models.owlvit_rows,
    "phrases": speed_models.phrase_rows,
    "test": speed_commands.test_rows,
    "train": speed_commands.train_rows,
    "detect": speed_commands.detect_rows,
    "features": speed_features.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--phrases", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    args = parser.parse_args()
    # Short enough for OWL-ViT's 14 tokens, and in the CharCNN's alphabet.
    distinct = sorted(set(map(normalize_phrase, real_phrases(args.phrases))))
    phrases = [p for p in distinct if p.isascii() and p.replace(" ", "").isalpha() and len(p) <= 45]
    random.Random(0).shuffle(phrases)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = f", {torch.cuda.get_device_name()}" if device.type == "cuda" else ""
    print(f"{machine()}{gpu}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DBNET_MM_CACHE"] = folder  # so that a new phrase is new
        setup = Setup(
            args.photos.resolve(), images_in(args.photos.resolve()), phrases, device, Path(folder)
        )
        rows = (row for name in args.only for row in GROUPS[name](setup))
        print_table(["Work", "dbnet_mm", "Baseline", "Gain", "Notes"], rows)


if __name__ == "__main__":
    main()
