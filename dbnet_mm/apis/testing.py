"""Testing a stored model on annotated data."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process

from dbnet_mm.apis.config import point_at_data, table_of
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.ranks import join_ranks
from dbnet_mm.apis.runners import log_data, make_runner
from dbnet_mm.data.tables.queries import LEVELS
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.checkpoints import data_marks
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.validation import scores_of
from dbnet_mm.evaluation.protocol_files import ORIGIN_FILE, PROTOCOL_FOLDER, write_protocol
from dbnet_mm.evaluation.result_files import result_file
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.storage.model_folder import StoredModel, open_model
from dbnet_mm.utils.errors import InputError, import_modules
from dbnet_mm.utils.files import PathLike, atomic_file, write_json
from dbnet_mm.utils.outputs import FIGURES, PREDICTIONS, check_output
from dbnet_mm.visualization.plots import save_plots
from dbnet_mm.visualization.results import ResultPictureHook


@dataclass(frozen=True)
class Outputs:
    """What to write besides the log and the plots."""

    json: str | None = None  # the figures
    results: str | None = None  # a folder of official result files
    pictures: str | None = None  # a folder
    show: bool = False
    wait_time: float = 2
    pickle: str | None = None  # mmdet's --out


def held_out_split(table: PhraseTable, model: StoredModel, preferred: str | None = None) -> str:
    """An unsplit source is used whole, unless the model trained on it."""
    if not table.info.has_split and set(data_marks(table)).isdisjoint(model.card.trained_on):
        return "all"
    if preferred and len(table.split_images(preferred)):
        return preferred
    return table.default_test_split()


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


def _check_outputs(outputs: Outputs, table: PhraseTable, model: StoredModel) -> None:
    inputs = [*table.info.files, *model.files()]
    for output, kind in ((outputs.json, FIGURES), (outputs.pickle, PREDICTIONS)):
        if output:
            check_output(output, kind, inputs)
    if outputs.results and (protocol := Path(outputs.results) / PROTOCOL_FOLDER).exists():
        is_source = Path(table.info.source).is_relative_to(protocol.resolve())
        if is_source or not protocol.with_name(ORIGIN_FILE).is_file():
            raise InputError(f"Writing results would replace {protocol}. Choose another folder.")


def use_stored_architecture(cfg: Config, model: StoredModel, options: dict[str, Any]) -> None:
    """A stored model knows its own sizes. How it is tested stays as the config says."""
    import_modules(cfg.get("custom_imports", {}).get("imports", []))
    if model.card.model:
        kept = {k: cfg.model[k] for k in ("test_cfg", "precision") if k in cfg.get("model", {})}
        cfg.model = model.config() | kept
        cfg.merge_from_dict({k: v for k, v in options.items() if k.startswith("model.")})


def run_test(
    cfg: Config,
    model: StoredModel | PathLike,
    data: DataOptions | None = None,
    outputs: Outputs | None = None,
    launcher: str = "none",
    options: dict[str, Any] | None = None,
) -> Scores:
    """Test on ``cfg.test_dataloader``. ``options`` are the overrides that ``cfg`` was given."""
    outputs = outputs or Outputs()
    model = model if isinstance(model, StoredModel) else open_model(model)
    use_stored_architecture(cfg, model, options or {})
    point_at_data(cfg, data or DataOptions())
    for key in ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "load_from"):
        cfg[key] = None
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    cfg.resume = False
    dataset = cfg.test_dataloader.dataset
    table = table_of(dataset)
    dataset.split = dataset.get("split") or held_out_split(table, model)
    _check_outputs(outputs, table, model)
    join_ranks(cfg, launcher)

    with ExitStack() as stack:
        stage = outputs.results and stack.enter_context(_staged_results(Path(outputs.results)))
        if stage:
            cfg.test_evaluator.results_dir = str(stage)
        runner = make_runner(cfg)
        detector = runner.model = detector_of(runner)  # testing needs no gradient exchange
        model.load_into(detector)
        detector.for_inference()
        images = table.split_images(dataset.split)
        log_data(runner, table, images)
        runner.logger.info(f"Testing {model.name} on {len(images):,} images ({dataset.split})")
        loop: Any = runner.test_loop
        if outputs.pictures or outputs.show:
            hook = ResultPictureHook(outputs.pictures, outputs.show, outputs.wait_time)
            runner.register_hook(hook)
        if outputs.pickle:
            from mmdet.evaluation import DumpDetResults

            target = Path(outputs.pickle)
            draft = stack.enter_context(atomic_file(target)) if is_main_process() else target
            loop.evaluator.metrics.append(DumpDetResults(str(draft)))
        runner.test()
        if stage and is_main_process():
            write_protocol(stage, loop.dataloader.dataset.queries, dataset.split)

    scores = scores_of(loop)
    if is_main_process():
        if outputs.json:
            write_json(outputs.json, scores.as_json())
        save_plots(scores, Path(runner.log_dir))
        runner.logger.info(f"Plots are in {runner.log_dir}")
    return scores
