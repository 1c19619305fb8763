"""Fine-tuning the default model, with no config to choose."""

import math
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.runner import Runner

from dbnet_mm.apis.config import load_config, table_of, with_data, with_settings
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.testing import Queries, run_test
from dbnet_mm.engine.provenance import trained_mask
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.models.objective.retention import MOST_LEVELLED
from dbnet_mm.storage.model_folder import open_model

FOR_CLASSES, FOR_PHRASES = "dbnet_finetune", "dbnet_finetune_phrases"
WORK_DIR = "work_dirs/finetune"
_LEAST_EPOCHS, _VALIDATIONS = 8, 5
_SHARED_RATE = "optim_wrapper.optimizer.weights.lr"


def fine_tuning_config(data: DataOptions, options: dict[str, Any] | None = None) -> Config:
    """The shipped config that suits the data, lengthened so that it sees every photo often."""
    options = {"work_dir": WORK_DIR} | (options or {})
    # The other options may name parts that only one of the two configs has.
    of_data = {key: value for key, value in options.items() if key.startswith("train_dataloader")}
    table = table_of(with_data(load_config(FOR_CLASSES, of_data), data).train_dataloader.dataset)
    # A few descriptions say nothing of all others, so they are taught as classes are.
    has_classes = table.info.has_classes or len(table.phrases) <= MOST_LEVELLED
    cfg = load_config(FOR_CLASSES if has_classes else FOR_PHRASES, options)
    photos = len(table.split_images("train"))
    steps = math.ceil(_LEAST_EPOCHS * photos / cfg.train_dataloader.batch_size)
    if steps <= cfg.train_cfg.max_iters or "train_cfg.max_iters" in options:
        return cfg
    interval = options.get("train_cfg.val_interval", math.ceil(steps / _VALIDATIONS))
    longer = {"train_cfg.max_iters": steps, "train_cfg.val_interval": interval}
    if not has_classes and _SHARED_RATE not in options:
        # All phrases share these weights. Moving them further would cost the untaught ones.
        rate = cfg.optim_wrapper.optimizer.weights.lr
        longer[_SHARED_RATE] = rate * cfg.train_cfg.max_iters / steps
    return with_settings(cfg, longer)


def final_figures(runner: Runner, launcher: str = "none") -> Scores | None:
    """Test a run's model on the photos that chose neither it nor its threshold, if any are left."""
    barrier()  # the first rank writes the model
    dataset: Any = runner.train_dataloader.dataset
    model, table = open_model(runner.work_dir), dataset.table
    images = table.split_images("test")
    is_seen = trained_mask(table, model.card)[images] | (dataset.split == "all")
    if not len(table.object_rows(images[~is_seen])[0]):
        runner.logger.warning(
            "There are no test photos, so every figure above is from photos that also chose the "
            "model. For unbiased ones, run `dbnet-mm test` on others."
        )
        return None
    runner.logger.info("Final figures, on photos that chose neither the model nor its threshold")
    if seen := table.image_ids[images[is_seen]].tolist():
        runner.logger.warning(f"Test photos left out, as trained on: {len(seen):,}")
    cfg = with_settings(runner.cfg, {"test_dataloader.dataset.exclude": seen})
    cfg.experiment_name = None  # the test has a log of its own
    return run_test(cfg, model, launcher=launcher, queries=Queries("test"))
