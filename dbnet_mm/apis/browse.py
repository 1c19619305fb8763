"""Pictures of the labels that training sees."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from mmdet.registry import DATASETS, TASK_UTILS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from dbnet_mm.apis.config import import_components, with_data
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.runners import config_faults
from dbnet_mm.models import samples as unpack
from dbnet_mm.models.building import build
from dbnet_mm.models.detector import TRAIN_DEFAULTS
from dbnet_mm.models.structures import IGNORED, NEGATIVE, POSITIVE
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.utils.outputs import check_output_folder
from dbnet_mm.utils.progress import progress
from dbnet_mm.visualization.drawing import Mark, draw_marks, save_picture, with_text
from dbnet_mm.visualization.results import pixels_of_inputs

_PHRASES_PER_GROUP = 10


def _label_lines(texts: Sequence[str], labels: torch.Tensor) -> list[tuple[str, int | None]]:
    lines: list[tuple[str, int | None]] = []
    groups = ("Positive", POSITIVE, 2), ("Ambiguous", IGNORED, 4), ("Negative", NEGATIVE, 0)
    for title, label, colour in groups:
        members = [text for text, given in zip(texts, labels, strict=True) if given == label]
        lines.append((f"{title} ({len(members)})", None))
        lines += [(text, colour) for text in members[:_PHRASES_PER_GROUP]] + [("", None)]
    return lines


def browse(cfg: Config, data: DataOptions, folder: Path, count: int, seed: int = 0) -> list[Path]:
    """Draw one annotated region of each of ``count`` training images, with its labelled phrases."""
    init_default_scope("mmdet")
    import_components(cfg)
    check_output_folder(folder)
    with config_faults(cfg):
        dataset = DATASETS.build(with_data(cfg, data).train_dataloader.dataset)
        objective = TRAIN_DEFAULTS | cfg.model.get("train_cfg", {})
        assigner, sampler = (build(objective[name], TASK_UTILS) for name in ("assigner", "sampler"))
    sampler.set_phrase_pool(dataset.table.phrases.take, dataset.phrase_counts())
    torch.manual_seed(seed)
    annotated = np.unique(dataset.table.object_rows(dataset.images)[1])
    paths = []
    for index in progress(np.random.default_rng(seed).permutation(annotated)[:count], "Drawing"):
        item = dataset[int(index), seed]
        sample = item["data_samples"]
        if not len(boxes := sample.gt_instances.bboxes):
            continue
        region = boxes[torch.randint(len(boxes), ())]
        phrases = sampler.sample_phrases([sample.text])
        regions = Boxes(region[None, None], torch.ones(1, 1, dtype=torch.bool))
        truths = unpack.truths_of([sample], phrases, regions.xyxy.device)
        labels = assigner.assign(regions, truths, phrases)[0, :, 0]
        picture = draw_marks(pixels_of_inputs(item["inputs"]), [Mark(region.tolist(), "region", 1)])
        picture = with_text(picture, _label_lines(phrases.texts, labels))
        paths.append(save_picture(picture, folder / f"{sample.img_id}_labels.jpg"))
    return paths
