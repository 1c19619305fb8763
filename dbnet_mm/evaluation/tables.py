"""The figures as text, laid out like the paper's Tables 1 and 3."""

from collections.abc import Iterable

from dbnet_mm.evaluation.matching import DETECTION_IOUS
from dbnet_mm.evaluation.scoring import LOCALIZATION_IOUS, Scores


def _row(title: str, cells: Iterable[str], width: int) -> str:
    return f"  {title:<10}" + "".join(cell.rjust(width) for cell in cells)


def format_scores(scores: Scores) -> str:
    lines = []
    if figures := scores.localization:
        lines.append(f"Localization: recall / % of {figures['num_queries']:,} queries")
        lines.append(_row("IoU@", map(str, LOCALIZATION_IOUS), 7))
        for rank in (1, 5, 10):
            lines.append(
                _row(f"top {rank}", (f"{r[rank - 1] * 100:.1f}" for r in figures["recall"]), 7)
            )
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
        cells = [f"{value * 100:.1f}" for pair in pairs for value in pair]
        lines.append(_row(f"level {level}", [*cells, f"{figures['num_queries']:,}"], 10))
    lines += [f"Note: {case}: {count:,}" for case, count in scores.notes.items()]
    return "\n".join(lines)


def headline(scores: Scores) -> dict[str, float]:
    """Flat figures for mmengine's logs, such as ``recall@0.5`` and ``level2_gAP@0.5``."""
    flat = {}
    if figures := scores.localization:
        for iou in DETECTION_IOUS:
            flat[f"recall@{iou}"] = figures["recall"][LOCALIZATION_IOUS.index(iou)][0]
        flat |= {name: figures[name] for name in ("median_iou", "mean_iou")}
    for level in scores.levels:
        for name in ("mAP", "gAP"):
            value = scores.detection[f"level_{level}"][name][DETECTION_IOUS.index(0.5)]
            flat[f"level{level}_{name}@0.5"] = value
    return flat
