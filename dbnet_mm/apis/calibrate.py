"""Measuring a model's threshold on validation data, and storing it."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from dbnet_mm.apis.config import config_without_model
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.testing import Queries, run_test
from dbnet_mm.engine.work_folder import PLOT_FILE
from dbnet_mm.evaluation.calibration import Calibration, calibrate_scores, calibration_curve
from dbnet_mm.storage.model_folder import open_model, save_model, write_card
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.outputs import check_output_folder, require_new_folder
from dbnet_mm.visualization.plots import save_calibration_plot

_LEAST_TRUTHS = 10


def calibrate(
    model: str | None,
    data: DataOptions,
    target_precision: float | None = None,
    split: str | None = None,
    out: Path | None = None,
) -> tuple[Calibration, Path]:
    """Store the threshold in the model's folder, or in a copy at ``out``. Returns that folder too.

    The threshold gives ``target_precision`` on the validation data or, without one, the best F1.
    """
    if target_precision is not None and not 0 < target_precision <= 1:
        raise InputError(f"The precision is a fraction such as 0.8, not {target_precision}.")
    stored = open_model(model)
    folder = out or stored.folder
    if folder is None:
        raise InputError(f"{stored.name} is not a model folder. Name a new one for it with --out.")
    if out:
        require_new_folder(out)
    check_output_folder(folder)
    queries = Queries(split, prefer_val=True)
    with tempfile.TemporaryDirectory() as work_dir:
        settings: dict[str, Any] = {"work_dir": work_dir, "log_level": "WARNING"}
        settings["test_dataloader.dataset.max_proposals"] = 500  # as in the paper's tests
        cfg = config_without_model(settings)
        at_its_nms = {"model.test_cfg.nms_iou": stored.card.nms_iou}
        scores = run_test(cfg, stored, data, options=at_its_nms, queries=queries)
    if (truths := calibration_curve(scores).truths) < _LEAST_TRUTHS:
        raise InputError(
            f"A threshold needs at least {_LEAST_TRUTHS} annotated boxes, and the held-out photos "
            f"of {data.source} have {truths}. Name more photos that the model has not trained on."
        )
    calibration = calibrate_scores(scores, target_precision)
    card = msgspec.structs.replace(
        stored.card, threshold=calibration.threshold, calibration=asdict(calibration)
    )
    if out:
        save_model(out, replace(stored, card=card).build(), card)
    else:
        write_card(folder, card)
    save_calibration_plot(scores, calibration, folder / PLOT_FILE)
    return calibration, folder
