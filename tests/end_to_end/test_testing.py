"""The test, evaluate and calibrate commands on a trained model."""

import shutil

import numpy as np
from helpers import run, write
from scipy.io import savemat
from short_runs import measure

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.storage.model_folder import open_model


def test_official_queries_and_edgeboxes(model, scenes, tmp_path):
    """The files written beside results are in the authors' formats, so they serve as a source."""
    built = measure(model, scenes, "--results", "out")
    table = open_table(scenes)
    for image, image_id in enumerate(table.image_ids):
        x1, y1, x2, y2 = table.boxes[table.regions_of(image)].T
        savemat(
            tmp_path / f"{image_id}.mat", {"bbs": np.stack([x1 + 1, y1 + 1, x2 - x1, y2 - y1], 1)}
        )
    official = measure(model, "out/protocol", "--images", scenes, "--proposals", tmp_path)
    assert official["query_sets"] == "official" and official["localization"]["median_iou"] == 1
    assert (
        official["detection"]["level_2"]["num_queries"]
        == built["detection"]["level_2"]["num_queries"]
    )


def test_an_unreadable_image_is_a_miss(model, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    whole = measure(model, data)["localization"]
    write(data / "images/36.png", "")
    damaged = measure(model, data)
    assert damaged["notes"] == {"unreadable images, counted as misses": 1}
    assert damaged["localization"]["num_queries"] == whole["num_queries"]
    assert damaged["localization"]["recall"][4][0] < whole["recall"][4][0] - 0.1


def test_a_calibrated_threshold_holds_on_unseen_scenes(model, demo_dir, tmp_path):
    from dbnet_mm.apis.config import load_config
    from dbnet_mm.apis.data_options import DataOptions
    from dbnet_mm.apis.testing import run_test

    data = demo_dir / "generated_scenes"
    assert (
        run("calibrate", "--model", model, "--data", data, "--precision", 0.8, "--out", "new") == 0
    )
    card = open_model("new").card
    assert card.calibration["precision"] >= 0.8 and card.calibration["absent_queries"] > 0
    assert (tmp_path / "new/calibration.png").is_file()
    cfg = load_config("dbnet_demo", {"log_level": "ERROR"})
    curve = run_test(cfg, "new", DataOptions(str(data))).curves[2, 0.5]
    assert curve.precision[curve.scores >= card.threshold][-1] >= 0.75
    assert run("calibrate", "--model", model, "--data", data, "--out", "new") == 1
    assert run("calibrate", "--model", "new", "--data", data) == 0
    assert open_model("new").card.calibration["goal"] == "best F1"
