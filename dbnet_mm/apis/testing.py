"""Testing a stored model on annotated data."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.runner import Runner

from dbnet_mm.apis.config import import_components, table_of, with_data, with_settings
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.ranks import join_ranks
from dbnet_mm.apis.runners import config_faults, experiment_name, fit_to_machine, log_data
from dbnet_mm.data.tables.queries import LEVELS
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.provenance import trained_mask
from dbnet_mm.engine.runner import DBNetRunner
from dbnet_mm.engine.validation import metric_of, scores_of
from dbnet_mm.evaluation.protocol_files import ORIGIN_FILE, PROTOCOL_FOLDER, write_protocol
from dbnet_mm.evaluation.result_files import result_file
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.borrowing import BORROWABLE
from dbnet_mm.storage.model_folder import StoredModel, open_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, atomic_file, write_json
from dbnet_mm.utils.outputs import (
    FIGURES,
    PREDICTIONS,
    Kind,
    check_output,
    check_output_folder,
)
from dbnet_mm.visualization.plots import save_plots
from dbnet_mm.visualization.results import ResultPictureHook

_ORIGIN = Kind("the origin of results", rb'(?s)\A\{\s*"format_version": .*"official_queries": ')
_ENCODING_SETTINGS = ("model.preprocessing", "model.region_pathway", "model.text_encoder")
# The config's settings that apply to a test as they do to training.
_SHARED_SETTINGS = (
    "env_cfg",
    "log_processor",
    "log_level",
    "visualizer",
    "default_scope",
    "randomness",
)


@dataclass(frozen=True)
class Queries:
    """What to ask, and of which photos. None keeps the config's value."""

    split: str | None = None  # a named split is used whole, even where the model trained on it
    level: int | None = None
    shuffle_phrases: bool | None = None
    prefer_val: bool = False  # without a named split, take val before test


@dataclass(frozen=True)
class Outputs:
    """What to write besides the log and the plots."""

    json: str | None = None  # the figures
    results: str | None = None  # a folder of official result files
    pictures: str | None = None  # a folder
    show: bool = False
    wait_time: float = 2
    pickle: str | None = None  # mmdet's --out


def held_out_split(table: PhraseTable, trained: np.ndarray, prefer_val: bool = False) -> str:
    """The split to test on. ``trained`` (N,) marks the photos that the model was trained on.

    An unsplit source is used whole, unless it is the model's training data: then the seeded
    split tells the test photos from those that chose the model and its threshold.
    """
    in_training = trained[table.split_images("train")]
    if not table.info.has_split and 2 * in_training.sum() <= len(in_training):
        return "all"
    for split in ("val", "test") if prefer_val else ("test", "val"):
        images = table.split_images(split)
        if len(images) and (table.info.has_split or not trained[images].all()):
            return split
    return "test" if table.info.has_split else "all"


def _choose_photos(
    table: PhraseTable, model: StoredModel, dataset: dict, queries: Queries
) -> tuple[dict[str, Any], dict[str, int]]:
    """The dataset's ``split`` and ``exclude``, and a note on photos that were trained on."""
    trained = trained_mask(table, model.card)
    named_split = queries.split or dataset.get("split")
    split = named_split or held_out_split(table, trained, queries.prefer_val)
    images = table.split_images(split)
    seen = table.image_ids[images[trained[images]]].tolist()
    if not seen:
        return {"split": split}, {}
    if named_split:
        return {"split": split}, {"photos that the model was trained on, scored too": len(seen)}
    if len(seen) == len(images):
        raise InputError(
            f"{model.name} was trained on all {len(seen):,} photos of {table.info.source} that "
            f"could be tested. Name other data or, to score them anyway, add --split {split}."
        )
    note = {"photos that the model was trained on, left out": len(seen)}
    return {"split": split, "exclude": [*dataset.get("exclude", ()), *seen]}, note


@contextmanager
def _staged_results(folder: Path) -> Iterator[Path]:
    """A hidden folder for all ranks to write to. Its files replace the earlier results at once."""
    names: list[Any] = [None]
    if is_main_process():
        folder.mkdir(parents=True, exist_ok=True)
        names[0] = tempfile.mkdtemp(prefix=".draft-", dir=folder)
    broadcast_object_list(names)
    stage = Path(names[0])
    try:
        yield stage
        if is_main_process():
            for stale in (*(result_file(folder, n) for n in LEVELS), folder / ORIGIN_FILE):
                stale.unlink(missing_ok=True)
            shutil.rmtree(folder / PROTOCOL_FOLDER, ignore_errors=True)
            # The level files come last, so that they never stand without their phrase table.
            for path in sorted(stage.iterdir(), key=lambda path: path.name.startswith("level")):
                path.rename(folder / path.name)
    finally:
        if is_main_process():
            shutil.rmtree(stage, ignore_errors=True)


def _check_results_folder(folder: Path, table: PhraseTable) -> None:
    """Result files are replaced only where ``results.json`` shows that a test wrote them."""
    origin, protocol = folder / ORIGIN_FILE, folder / PROTOCOL_FOLDER
    check_output(origin, _ORIGIN, table.info.files)
    is_source = Path(table.info.source).is_relative_to(protocol.resolve())
    for path in (protocol, *(result_file(folder, level) for level in LEVELS)):
        if path.exists() and (is_source or not origin.is_file()):
            raise InputError(f"Writing results would replace {path}. Choose another folder.")


def _check_outputs(outputs: Outputs, work_dir: str, table: PhraseTable, model: StoredModel) -> None:
    inputs: list[PathLike] = [*table.info.files, *model.files()]
    for output, kind in ((outputs.json, FIGURES), (outputs.pickle, PREDICTIONS)):
        if output:
            check_output(output, kind, inputs)
    for folder in filter(None, (work_dir, outputs.pictures)):
        check_output_folder(folder)
    if outputs.results:
        _check_results_folder(Path(outputs.results), table)


def _build_detector(cfg: Config, model: StoredModel, options: dict[str, Any]) -> DBNetDetector:
    """A stored model knows its own sizes. How it is tested stays as the config says."""
    if not model.card.model:  # bare weights
        card = msgspec.structs.replace(model.card, model=cfg.model.to_dict())
        return replace(model, card=card).build()
    kept = {k: v for k, v in cfg.get("model", {}).items() if k in ("test_cfg", "precision")}
    if model.weights_file is None and "type" not in cfg.get("model", {}):
        kept["borrowed"] = BORROWABLE  # their towers need not even open, for photos met before
    asked = {key: value for key, value in options.items() if key.startswith("model.")}
    return model.build(**with_settings(Config({"model": model.config() | kept}), asked).model)


def _build_runner(
    cfg: Config, detector: DBNetDetector, dataset: dict, results: Path | None, launcher: str
) -> Runner:
    # A stored model has its averaged weights already.
    hooks = [hook for hook in cfg.get("custom_hooks") or () if "EMAHook" not in str(hook["type"])]
    return DBNetRunner(
        model=detector,
        work_dir=cfg.work_dir,
        test_dataloader=fit_to_machine({**cfg.test_dataloader, "dataset": dataset}),
        test_evaluator={**cfg.test_evaluator, "results_dir": str(results)}
        if results
        else cfg.test_evaluator,
        test_cfg=cfg.test_cfg,
        default_hooks=cfg.get("default_hooks"),
        custom_hooks=hooks,
        launcher=launcher,
        experiment_name=experiment_name(cfg),
        cfg=cfg,
        **{name: cfg[name] for name in _SHARED_SETTINGS if name in cfg},
    )


def run_test(
    cfg: Config,
    model: StoredModel | PathLike | None,
    data: DataOptions | None = None,
    outputs: Outputs | None = None,
    launcher: str = "none",
    options: dict[str, Any] | None = None,
    queries: Queries | None = None,
) -> Scores:
    """Test on ``cfg.test_dataloader``, and leave ``cfg`` as it is.

    ``options`` are the overrides that ``cfg`` was given: those under ``model`` apply to the
    stored model too.
    """
    outputs, queries = outputs or Outputs(), queries or Queries()
    import_components(cfg)
    model = model if isinstance(model, StoredModel) else open_model(model)
    cfg = with_data(cfg, data or DataOptions())
    if not cfg.get("test_dataloader"):
        raise InputError(f"{cfg.filename} has no test_dataloader. Name a shipped config instead.")
    dataset = cfg.test_dataloader.dataset
    table = table_of(dataset)
    photos, notes = _choose_photos(table, model, dataset, queries)
    asked = {"level": queries.level, "shuffle_phrases": queries.shuffle_phrases}
    dataset = {**dataset, **photos} | {k: v for k, v in asked.items() if v is not None}
    _check_outputs(outputs, cfg.work_dir, table, model)
    join_ranks(launcher, cfg.get("env_cfg", {}).get("dist_cfg", {}))

    with ExitStack() as stack:
        stage = None
        if outputs.results:
            stage = stack.enter_context(_staged_results(Path(outputs.results)))
        with config_faults(cfg):
            detector = _build_detector(cfg, model, options or {})
            runner = _build_runner(cfg, detector, dataset, stage, launcher)
            loop: Any = runner.test_loop
        detector.for_inference()
        if not any(key.startswith(_ENCODING_SETTINGS) for key in options or ()):
            model.attach_disk_caches(detector)
        detector.detect_nms_iou = model.card.nms_iou
        metric_of(loop).threshold = model.card.detect_threshold
        tested = loop.dataloader.dataset
        log_data(runner, table, tested.images)
        runner.logger.info(f"Testing {model.name} on {len(tested):,} images ({tested.split})")
        if outputs.pictures or outputs.show:
            threshold = model.card.detect_threshold
            hook = ResultPictureHook(outputs.pictures, threshold, outputs.show, outputs.wait_time)
            runner.register_hook(hook)
        if outputs.pickle:
            from mmdet.evaluation import DumpDetResults

            target = Path(outputs.pickle)
            draft = stack.enter_context(atomic_file(target)) if is_main_process() else target
            loop.evaluator.metrics.append(DumpDetResults(str(draft)))
        runner.test()
        if stage and is_main_process():
            write_protocol(stage, tested.queries, tested.split, tested.exclude)

    scores = scores_of(loop)
    scores.notes |= notes
    if is_main_process():
        for case, count in notes.items():
            runner.logger.warning(f"Note: {case}: {count:,}")
        if outputs.json:
            write_json(outputs.json, scores.as_json())
        save_plots(scores, Path(runner.log_dir))
        runner.logger.info(f"Plots are in {runner.log_dir}")
    return scores
