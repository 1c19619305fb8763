"""The figures as text: the classes' if there are any, then the paper's Tables 1 and 3."""

from collections.abc import Iterable

from dbnet_mm.evaluation.classes import COUNTING_IOU, ClassScores
from dbnet_mm.evaluation.matching import DETECTION_IOUS
from dbnet_mm.evaluation.scoring import LOCALIZATION_IOUS, Scores
from dbnet_mm.utils.progress import printable


def _row(title: str, cells: Iterable[str], width: int) -> str:
    return f"  {title:<10}" + "".join(cell.rjust(width) for cell in cells)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value * 100:.1f}"


def format_classes(scores: ClassScores, threshold: float | None) -> str:
    """COCO's figures and, given a threshold, a row for each class that has truths or boxes."""
    figures = scores.as_json(threshold)
    means = ", ".join(f"{name} {_percent(figures[name])}" for name in ("AP", "AP50", "AP75"))
    lines = [f"COCO {means} on {scores.photos:,} photos"]
    if threshold is None:
        return lines[0]
    rows = {printable(k): v for k, v in figures["per_class"].items() if v["truths"] or v["boxes"]}
    width = max(map(len, ["class", *rows]))
    counts, shares = ("truths", "boxes"), ("AP", "AP50", "precision", "recall")
    lines.append(
        f"Each class / %, with the boxes from score {threshold:.4g}, at IoU {COUNTING_IOU}"
    )
    lines.append(_row("class".ljust(width), [*counts, *shares], 10))
    for name, row in rows.items():
        cells = [f"{row[key]:,}" for key in counts] + [_percent(row[key]) for key in shares]
        lines.append(_row(name.ljust(width), cells, 10))
    return "\n".join(lines)


def format_scores(scores: Scores) -> str:
    lines = [format_classes(scores.coco, scores.threshold)] if scores.coco else []
    if figures := scores.localization:
        lines.append(f"Localization: recall / % of {figures['num_queries']:,} queries")
        lines.append(_row("IoU@", map(str, LOCALIZATION_IOUS), 7))
        for rank in (1, 5, 10):
            lines.append(_row(f"top {rank}", (_percent(r[rank - 1]) for r in figures["recall"]), 7))
        lines.append(
            f"  median IoU {figures['median_iou']:.3f}, mean IoU {figures['mean_iou']:.3f}"
        )
    origin = "the official" if scores.official_queries else "built, not the official,"
    lines.append(f"Detection: average precision / % on {origin} query sets")
    names = [f"{name}@{iou}" for iou in DETECTION_IOUS for name in ("mAP", "gAP")]
    lines.append(_row("", [*names, "queries"], 10))
    for level in scores.levels:
        figures = scores.detection[f"level_{level}"]
        pairs = zip(figures["mAP"], figures["gAP"], strict=True)
        cells = [_percent(value) for pair in pairs for value in pair]
        lines.append(_row(f"level {level}", [*cells, f"{figures['num_queries']:,}"], 10))
    lines += [f"Note: {case}: {count:,}" for case, count in scores.notes.items()]
    return "\n".join(lines)


def headline(scores: Scores) -> dict[str, float]:
    """Flat figures for mmengine's logs, such as ``recall@0.5`` and ``level2_gAP@0.5``."""
    flat: dict[str, float] = {}
    if scores.coco and (means := scores.coco.as_json(None))["AP"] is not None:
        flat |= {f"coco_{name}": means[name] for name in ("AP", "AP50", "AP75")}
    if figures := scores.localization:
        for iou in DETECTION_IOUS:
            flat[f"recall@{iou}"] = figures["recall"][LOCALIZATION_IOUS.index(iou)][0]
        flat |= {name: figures[name] for name in ("median_iou", "mean_iou")}
    for level in scores.levels:
        for name in ("mAP", "gAP"):
            value = scores.detection[f"level_{level}"][name][DETECTION_IOUS.index(0.5)]
            flat[f"level{level}_{name}@0.5"] = value
    return flat
