"""The fine-tuning figures of docs/accuracy.md, on Flickr30k Entities in Visual Genome's layout.

python benchmarks/fine_tuning.py --data FOLDER

1,000 training photos train, 250 others validate, and the official val split only tests.
`--only descriptions` gives the figures of docs/teach.md for the default model instead.
"""

import argparse
import json
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common import machine

from dbnet_mm.apis.config import config_without_model, load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.fine_tuning import fine_tuning_config
from dbnet_mm.apis.testing import run_test
from dbnet_mm.apis.training import train
from dbnet_mm.engine.validation import scores_of
from dbnet_mm.evaluation.calibration import calibrate_scores, calibration_curve
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.utils.files import read_json, write_json

CONFIG = "dbnet_owlvit_b32_frozen"
KINDS = {"a dog": r"(?i)\b(dogs?|puppy|puppies)\b", "a bicycle": r"(?i)\b(bikes?|bicycles?)\b"}


@dataclass
class Study:
    source: Path
    folder: Path

    def __post_init__(self) -> None:
        official = read_json(self.source / "splits.json")
        ids = sorted(official["train"])
        random.Random(0).shuffle(ids)
        self.splits = {"train": ids[:1000], "val": ids[1000:1250], "test": official["val"]}
        write_json(self.folder / "slices.json", self.splits)
        self.data = DataOptions(str(self.source), split_file=str(self.folder / "slices.json"))

    def config(self, name: str, options: dict | None = None) -> object:
        quiet = {"work_dir": str(self.folder / name), "log_level": "ERROR"}
        return load_config(CONFIG, quiet | (options or {}))

    def test(self, model: object, data: DataOptions | None = None, **options: object) -> Scores:
        settings = {key.replace("__", "."): value for key, value in options.items()}
        return run_test(self.config("test", settings), model, data or self.data)

    def odvg(self, name: str, split: str, two_kinds: bool, count: int) -> DataOptions:
        """The split's dogs and bicycles under two phrases, or everything else in it."""
        lines = []
        entries = {e["id"]: e for e in read_json(self.source / "region_descriptions.json")}
        for image in self.splits[split]:
            regions = []
            for r in entries[image]["regions"]:
                kind = next(
                    (k for k, words in KINDS.items() if re.search(words, r["phrase"])), None
                )
                if bool(kind) == two_kinds:
                    box = [r["x"], r["y"], r["x"] + r["width"], r["y"] + r["height"]]
                    regions.append({"phrase": kind or r["phrase"], "bbox": box})
            if regions:
                lines.append(
                    json.dumps({"filename": f"{image}.jpg", "grounding": {"regions": regions}})
                )
        (self.folder / name).write_text("\n".join(lines[:count]))
        return DataOptions(str(self.folder / name), images=str(self.source / "images"))


def figures(title: str, scores: Scores) -> str:
    names = "recall@0.5", "level2_mAP@0.5", "level2_gAP@0.5"
    flat = headline(scores)
    return f"{title}: " + ", ".join(f"{name} {flat[name]:.2%}" for name in names if name in flat)


def thresholds(validation: Scores, test: Scores) -> Iterator[str]:
    curve = calibration_curve(test)
    for goal in (None, 0.4, 0.5):
        chosen = calibrate_scores(validation, goal)
        last = np.count_nonzero(curve.scores >= chosen.threshold) - 1
        unseen = f"precision {curve.precision[last]:.1%}, recall {curve.recall[last]:.1%}"
        yield f"  {chosen}\n    On the test photos: {unseen}"


def frozen(study: Study) -> Iterator[str]:
    start = time.perf_counter()
    runner = train(study.config("frozen"), study.data)
    minutes, history = (
        (time.perf_counter() - start) / 60,
        read_json(study.folder / "frozen/validation.json"),
    )
    test = study.test(study.folder / "frozen")
    yield figures(f"Frozen towers, {minutes:.1f} minutes, iteration {history['kept']} kept", test)
    if history["kept"] == str(runner.iter):
        yield from thresholds(scores_of(runner.val_loop), test)


def two_kinds(study: Study) -> Iterator[str]:
    # The last model is tested, since keeping the starting one would forget nothing by definition.
    config = study.config("two_kinds", {"default_hooks.model_folder.keep_best": False})
    train(config, study.odvg("two_kinds.jsonl", "train", True, 200))
    others = study.odvg("others.jsonl", "test", False, 1000)
    for title, model in (("before", OWLVIT_B32), ("after", study.folder / "two_kinds")):
        scores = study.test(model, others, test_dataloader__dataset__level=0)
        yield figures(f"Other phrases {title} tuning on two", scores)


def descriptions(study: Study) -> Iterator[str]:
    """The default model. Each photo and phrase is costly, so only 100 photos validate."""
    split_file, folder = study.folder / "fewer.json", study.folder / "descriptions"
    write_json(split_file, study.splits | {"val": study.splits["val"][:100]})
    data = DataOptions(str(study.source), split_file=str(split_file))
    options = {"work_dir": str(folder), "log_level": "ERROR"}
    train(fine_tuning_config(data, options), data)
    settings = config_without_model(options | {"work_dir": str(study.folder / "test")})
    for title, model in (("Fine-tuned on descriptions", folder), ("The default model", None)):
        yield figures(title, run_test(settings, model, data))


PARTS = {part.__name__: part for part in (frozen, two_kinds, descriptions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work-dir", type=Path, default="work_dirs/fine_tuning")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=["frozen", "two_kinds"])
    args = parser.parse_args()
    print(machine())
    study = Study(args.data.resolve(), args.work_dir.resolve())
    for name in args.only:
        for line in PARTS[name](study):
            print(line, flush=True)


if __name__ == "__main__":
    main()
