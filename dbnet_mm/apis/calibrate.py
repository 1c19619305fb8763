"""Measuring a model's threshold on validation data, and storing it."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from dbnet_mm.apis.config import load_config, point_at_data, table_of
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.testing import held_out_split, run_test
from dbnet_mm.engine.validation import PLOT_FILE
from dbnet_mm.evaluation.calibration import Calibration, calibrate_scores
from dbnet_mm.storage.model_folder import open_model, save_model, write_card
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.outputs import require_new_folder
from dbnet_mm.visualization.plots import save_calibration_plot


def calibrate(
    model: str | None,
    data: DataOptions,
    precision: float | None = None,
    split: str | None = None,
    out: Path | None = None,
) -> tuple[Calibration, Path]:
    """Store the threshold in the model's folder, or in a copy at ``out``. Returns that folder too.

    The threshold gives ``precision`` on the validation data or, without one, the best F1.
    """
    if precision is not None and not 0 < precision <= 1:
        raise InputError(f"The precision is a fraction such as 0.8, not {precision}.")
    stored = open_model(model)
    folder = out or stored.folder
    if folder is None:
        raise InputError(f"{stored.name} is not a model folder. Name a new one for it with --out.")
    if out:
        require_new_folder(out)
    with tempfile.TemporaryDirectory() as work_dir:
        cfg = load_config("dbnet_owlvit_b32", {"work_dir": work_dir, "log_level": "WARNING"})
        cfg.model = {}  # only the config's data settings are wanted
        point_at_data(cfg, data)
        dataset = cfg.test_dataloader.dataset
        dataset.max_proposals = 500  # as in testing
        dataset.split = split or held_out_split(table_of(dataset), stored, preferred="val")
        scores = run_test(cfg, stored)
    calibration = calibrate_scores(scores, precision)
    card = msgspec.structs.replace(
        stored.card, threshold=calibration.threshold, calibration=asdict(calibration)
    )
    if out:
        save_model(out, replace(stored, card=card).build(), card)
    else:
        write_card(folder, card)
    save_calibration_plot(scores, calibration, folder / PLOT_FILE)
    return calibration, folder
