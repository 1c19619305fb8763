"""The paper's Tables 1, 3 and 4 on Flickr30k Entities, and whether each of its claims holds there.

    python benchmarks/paper_claims.py --data FLICKR

Stop it at any time: the same command continues. docs/claims.md gives the method and our figures.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import machine, print_table
from paper_runs import DBNET, DENSECAP, KEEP_LAST, SCRC, Experiment, Sizes, remembered

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import sole_use_of

BASELINES = {"DenseCap": DENSECAP, "SCRC": SCRC}
RECALL = "recall@0.5"
MAP0, GAP0, MAP1, GAP1, MAP2, GAP2 = DETECTION = [
    f"level{level}_{figure}@0.5" for level in range(3) for figure in ("mAP", "gAP")
]
LOCALIZATION = ["recall@0.3", RECALL, "recall@0.7", "median_iou", "mean_iou"]

# The paper's figures on Visual Genome, in %, with VGG-16 and 500 EdgeBoxes.
_ = np.nan
PAPER_ROWS = {
    "DenseCap": [25.7, 10.1, 2.4, 9.2, 17.8, 15.7, 0.5, 10.0, 0.3, 1.7, 0.0],
    "SCRC": [27.8, 11.0, 2.5, 11.5, 18.9, 16.5, 0.5, 16.3, 0.4, _, _],
    "DBNet without bias": [36.3, 22.4, 9.4, 12.4, 24.6, _, _, _, _, _, _],
    "DBNet": [38.3, 23.7, 9.9, 15.2, 25.8, 30.0, 10.8, 28.8, 9.9, 17.7, 3.9],
    "None": [30.6, 17.5, 7.8, 6.6, 21.1, _, _, 22.0, 3.1, _, _],
    "Pruning": [34.5, 21.2, 9.0, 11.3, 23.7, _, _, 24.6, 7.4, _, _],
    "+ outside phrases": [34.7, 21.1, 8.8, 11.9, 23.8, _, _, 25.6, 7.9, _, _],
    "+ fine-tuning": [38.3, 23.7, 9.9, 15.2, 25.8, _, _, 28.8, 9.9, 17.7, 3.9],
}
PAPER_ROWS["+ as many steps, frozen"] = PAPER_ROWS["+ outside phrases"]
PAPER = {
    row: dict(zip(LOCALIZATION + DETECTION, values, strict=True))
    for row, values in PAPER_ROWS.items()
}
PAPER_TEST_SECONDS = {"DenseCap": "30 s", "SCRC": "600 s", "DBNet": "30 s"}  # on a Titan X

# A character network needs many steps to learn words, so ours is narrow enough to get them.
NARROW = {
    "model.text_encoder": {"length": 32, "channels": [64] * 4 + [128] * 2, "out_channels": 256},
    "model.head.hidden_channels": [256, 256],
}

# By row and figure, in %. Ours are arrays: the measured value, then its value in each resample.
Table = dict[str, dict[str, Any]]


class Claim(NamedTuple):
    text: str
    measure: str
    margin: Callable[[Table], Any]  # above zero if the claim is true


def gain(text: str, better: str, worse: str, figure: str, times: int = 1) -> Claim:
    measure = title_of(figure) + (f", less {times} x the baseline's" if times > 1 else "")
    return Claim(text, measure, lambda table: table[better][figure] - times * table[worse][figure])


def share_kept(table: Table, row: str) -> Any:
    """How much of its mAP a model keeps when one threshold must serve every phrase, in %."""
    return 100 * table[row][GAP1] / np.maximum(table[row][MAP1], 1e-9)


def claims() -> Iterator[Claim]:
    for baseline in BASELINES:
        yield gain(f"DBNet localizes better than {baseline}", "DBNet", baseline, RECALL)
        yield gain("... twice as well", "DBNet", baseline, RECALL, times=2)
        yield gain(f"DBNet detects a phrase better than {baseline}", "DBNet", baseline, MAP1)
        yield gain("... among many negative photos", "DBNet", baseline, MAP2)
        yield gain(f"With one threshold, DBNet beats {baseline}", "DBNet", baseline, GAP1)
        yield gain("... among many negative photos", "DBNet", baseline, GAP2)
        yield gain("... tenfold", "DBNet", baseline, GAP1, times=10)
        yield Claim(
            f"One threshold costs DBNet less than {baseline}",
            "level 1 gAP as % of mAP",
            lambda table, row=baseline: share_kept(table, "DBNet") - share_kept(table, row),
        )
        yield gain(f"Even the plainest DBNet beats {baseline}", "None", baseline, RECALL)
    yield gain("SCRC localizes better than DenseCap", "SCRC", "DenseCap", RECALL)
    yield gain("The bias term helps localization", "DBNet", "DBNet without bias", RECALL)
    yield gain("Pruning helps localization", "Pruning", "None", RECALL)
    for text, better, worse in (
        ("Pruning helps detection", "Pruning", "None"),
        ("Outside phrases help detection", "+ outside phrases", "Pruning"),
        ("Fine-tuning helps detection", "+ fine-tuning", "+ as many steps, frozen"),
    ):
        yield gain(text, better, worse, GAP1)
        yield gain("... among many negative photos", better, worse, GAP2)
    yield gain("Fine-tuning helps localization", "+ fine-tuning", "+ as many steps, frozen", RECALL)


def title_of(figure: str) -> str:
    """'level1_gAP@0.5' is 'level 1 gAP'."""
    title = figure.replace("level", "level ").replace("_", " ").replace("iou", "IoU")
    return title.removesuffix("@0.5") if figure in DETECTION else title


def half_width(values: np.ndarray) -> float:
    """Of the interval that holds the central 95% of the resamples."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return (high - low) / 2


def verdict(margins: np.ndarray) -> str:
    if abs(margins[0]) <= half_width(margins):
        return "not shown"
    return "holds" if margins[0] > 0 else "does not hold"


def cell(ours: np.ndarray, papers: float) -> str:
    return f"{ours[0]:.1f} ±{half_width(ours):.1f}" + ("" if np.isnan(papers) else f" ({papers})")


def run_all(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Every row's result, by its name."""
    sizes, run = experiment.sizes, experiment.run
    rows = {"DBNet": run(DBNET, "dbnet", sizes.steps, NARROW)}
    for row, base in BASELINES.items():
        steps = experiment.steps_within(base, rows["DBNet"]["train_seconds"])
        rows[row] = run(base, row.lower(), steps, {"model.head.per_word": True})

    no_outside = {"model.train_cfg.sampler.num_outside": 0}
    for row, name, settings in (
        ("Pruning", "pruning", no_outside),
        ("None", "none", no_outside | {"model.train_cfg.assigner.prune": False}),
        ("DBNet without bias", "no-bias", {"model.head.with_bias": False}),
    ):
        rows[row] = run(DBNET, name, sizes.steps, NARROW | settings)
    rows["+ outside phrases"] = rows["DBNet"]

    further = KEEP_LAST | {  # too few steps to overfit
        "train_cfg.val_interval": sizes.finetune_steps,
        "load_from": str(experiment.folder / "dbnet" / "model"),
        "optim_wrapper.optimizer.rest.lr": 1e-4,
    }
    for row, name, settings in (
        ("+ as many steps, frozen", "continued", further),
        ("+ fine-tuning", "fine-tuned", further | {"model.frozen": []}),
    ):
        rows[row] = run(DBNET, name, sizes.finetune_steps, NARROW | settings)
    return rows


def table_of(results: dict[str, dict[str, Any]]) -> Table:
    """A baseline's row has, for each figure, the better of its two ways to score."""

    def percent(figures: dict[str, list[float]]) -> dict[str, np.ndarray]:
        return {name: 100 * np.array(values) for name, values in figures.items()}

    table = {row: percent(result["figures"]) for row, result in results.items()}
    for row in BASELINES:
        per_word = table[f"{row}, per word"] = table[row]
        summed = table[f"{row}, summed"] = percent(results[row]["summed_figures"])
        table[row] = {f: max(per_word[f], summed[f], key=lambda v: v[0]) for f in per_word}
    return table


def print_figures(title: str, table: Table, rows: list[str], figures: list[str]) -> None:
    print(f"\n{title}\n")
    cells = (
        [row, *(cell(table[row][f], PAPER.get(row, {}).get(f, np.nan)) for f in figures)]
        for row in rows
    )
    print_table(["", *map(title_of, figures)], cells)


def print_costs(results: dict[str, dict[str, Any]], encoding_seconds: float) -> None:
    print(f"\nCPU time. A test photo's regions take {encoding_seconds * 1000:.0f} ms more, except")
    print("after fine-tuning, where they are included.\n")
    cells = []
    for row, result in results.items():
        papers = PAPER_TEST_SECONDS.get(row)
        test = f"{result['test_seconds'] * 1000:.0f} ms" + (f" ({papers})" if papers else "")
        steps = f"{result['steps']:,}", f"{result['kept_step']:,}"
        if row != "+ outside phrases":  # the same run as DBNet
            cells.append([row, *steps, f"{result['train_seconds']:.0f} s", test])
    print_table(["", "steps", "best at", "training", "a photo at level 2"], cells)


def print_claims(table: Table) -> None:
    print("\nClaims. Each margin is resampled with the same photos for both models.\n")
    cells = []
    for text, measure, margin in claims():
        ours = margin(table)
        cells.append([text, measure, cell(ours, round(margin(PAPER), 1)), verdict(ours)])
    print_table(["claim", "measure", "margin", "here"], cells)


def report(experiment: Experiment) -> None:
    results = run_all(experiment)
    table, photos = table_of(results), {k: len(v) for k, v in experiment.splits.items()}
    print(f"\n{machine()}. Trained on {photos['train']:,} photos, tested on {photos['test']:,}.")
    print("Figures are in %, ± half a 95% interval. In brackets: the paper's, on Visual Genome.")
    models = ["DenseCap", "SCRC", "DBNet without bias", "DBNet"]
    print_figures("Table 1: localization", table, models, LOCALIZATION)
    print_figures("Table 3: detection at IoU 0.5", table, models, DETECTION)
    scorings = [f"{row}, {way}" for row in BASELINES for way in ("per word", "summed")]
    print_figures("The baselines' two ways to score", table, scorings, [GAP0, GAP1, GAP2])
    parts = ["None", "Pruning", "+ outside phrases", "+ as many steps, frozen", "+ fine-tuning"]
    print_figures("Table 4: ablation", table, parts, [RECALL, MAP1, GAP1, MAP2, GAP2])
    print_costs(results, experiment.encoding_seconds())
    print_claims(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="with train and val photos")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper_claims"))
    parser.add_argument("--photos", type=int, default=4000, help="to train on")
    parser.add_argument("--steps", type=int, default=1500, help="of each DBNet")
    parser.add_argument("--proposal-steps", type=int, default=200)
    parser.add_argument("--finetune-steps", type=int, default=100)
    args = parser.parse_args()
    sizes = Sizes(args.photos, args.steps, args.proposal_steps, args.finetune_steps)
    if min(asdict(sizes).values()) < 1:
        parser.error("photos and steps must be at least 1")
    asked = {"data": str(args.data.resolve()), **asdict(sizes)}
    with sole_use_of(args.work_dir):
        experiment = Experiment(args.data.resolve(), args.work_dir, sizes)
        if (begun := remembered(args.work_dir / "settings.json", lambda: asked)) != asked:
            raise InputError(f"{args.work_dir} was begun with {begun}. Name another --work-dir.")
        report(experiment)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
