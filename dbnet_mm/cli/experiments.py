"""Commands for annotated data: training, testing and what goes with them."""

import argparse
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dbnet_mm.cli import flags
from dbnet_mm.utils.errors import InputError, import_modules


def _demo(parser: ArgumentParser) -> None:
    """Train and test a small DBNet on generated scenes."""
    parser.add_argument("--work-dir", type=Path, default="work_dirs/demo", metavar="DIR")
    flags.add_options(parser)

    def run(args: Namespace) -> None:
        from dbnet_mm.apis.demo import demo

        demo(args.work_dir, flags.options(args))

    parser.set_defaults(run=run)


def _prepare(parser: ArgumentParser) -> None:
    """Build a dataset's cache and report on the data."""
    flags.add_data(parser, "data")
    parser.add_argument("--config", help="use this config's text settings")
    flags.add_options(parser)

    def run(args: Namespace) -> None:
        from dbnet_mm.apis.prepare import prepare

        print(prepare(flags.data_options(args), args.config, flags.options(args)))

    parser.set_defaults(run=run)


def _browse(parser: ArgumentParser) -> None:
    """Draw training regions with their positive, ambiguous and negative phrases."""
    flags.add_config(parser)
    flags.add_data(parser)
    parser.add_argument("--output-dir", type=Path, default="work_dirs/browse", metavar="DIR")
    parser.add_argument("--show-num", type=flags.positive_int, default=20, metavar="N")

    def run(args: Namespace) -> None:
        from dbnet_mm.apis.browse import browse

        paths = browse(flags.config(args), flags.data_options(args), args.output_dir, args.show_num)
        print(f"Drew {len(paths)} pictures in {args.output_dir}")

    parser.set_defaults(run=run)


def _train(parser: ArgumentParser) -> None:
    """Fine-tune the default model, or train by a config, and write WORK_DIR/model."""
    flags.add_config(parser, "fine-tune the default model, in work_dirs/finetune")
    flags.add_data(parser)
    parser.add_argument("--val-data", metavar="SOURCE", help="a separate validation set")
    parser.add_argument("--val-images", metavar="DIR", help="its image folder")
    flags.add_proposals(parser)
    flags.add_runner(parser)
    parser.add_argument(
        "--resume", nargs="?", const="auto", metavar="CHECKPOINT", help="default: the latest"
    )
    parser.add_argument("--amp", action="store_true", help="mixed precision, on older GPUs too")
    parser.add_argument("--auto-scale-lr", action="store_true", help="scale rates by batch size")

    def run(args: Namespace) -> None:
        if not (args.config or args.data):
            raise InputError("Name the data to fine-tune on with --data, or name a config.")
        from dbnet_mm.apis.fine_tuning import final_figures, fine_tuning_config
        from dbnet_mm.apis.training import train

        data = flags.data_options(args)
        cfg = flags.config(args) if args.config else fine_tuning_config(data, flags.overrides(args))
        runner = train(cfg, data, args.resume, args.launcher, args.amp, args.auto_scale_lr)
        if cfg.model.get("taught"):
            final_figures(runner, args.launcher)

    parser.set_defaults(run=run)


def _model_to_test(args: Namespace) -> str | None:
    """None stands for the default model."""
    if args.checkpoint and args.model:
        raise InputError("Name the model once: after the config, or with --model.")
    if args.config and not (args.checkpoint or args.model):
        raise InputError(
            f"Name a model after the config. If {args.config} is a model, put --model before it."
        )
    if not (args.config or args.data):
        raise InputError("Name the data to test on with --data.")
    return args.checkpoint or args.model


def _test(parser: ArgumentParser) -> None:
    """Measure localization and detection."""
    flags.add_config(parser, "test --model on --data")
    flags.add_optional(parser, "checkpoint", "the same as --model")
    flags.add_model(parser)
    flags.add_data(parser)
    flags.add_proposals(parser)
    flags.add_runner(parser)
    parser.add_argument(
        "--split", choices=flags.SPLITS, help="default: test, else val, less the photos trained on"
    )
    parser.add_argument("--level", type=int, choices=(0, 1, 2), help="the highest; default: 2")
    parser.add_argument("--shuffle-phrases", action="store_true", help="a control: wrong phrases")
    parser.add_argument("--json", metavar="FILE", help="write the figures")
    parser.add_argument("--results", metavar="DIR", help="write the official level_N.txt files")
    parser.add_argument("--out", metavar="FILE.pkl", help="write mmdet's pickle of predictions")
    parser.add_argument("--show-dir", metavar="DIR", help="draw found, missed and false boxes")
    parser.add_argument("--show", action="store_true", help="open those pictures in a viewer")
    parser.add_argument("--wait-time", type=float, default=2, metavar="SECONDS")
    parser.add_argument("--tta", action="store_true", help=argparse.SUPPRESS)

    def run(args: Namespace) -> None:
        if args.tta:
            raise InputError("DBNet tests at one scale and has no --tta.")
        if args.out and not args.out.endswith((".pkl", ".pickle")):
            raise InputError("--out needs a .pkl file.")
        model = _model_to_test(args)
        from dbnet_mm.apis.config import config_without_model
        from dbnet_mm.apis.testing import Outputs, Queries, run_test

        import_modules(args.imports)
        queries = Queries(args.split, args.level, args.shuffle_phrases or None)
        outputs = Outputs(
            args.json, args.results, args.show_dir, args.show, args.wait_time, args.out
        )
        cfg = flags.config(args) if args.config else config_without_model(flags.overrides(args))
        data = flags.data_options(args)
        run_test(cfg, model, data, outputs, args.launcher, flags.options(args), queries)

    parser.set_defaults(run=run)


def _evaluate(parser: ArgumentParser) -> None:
    """Score a folder of level_N.txt result files."""
    parser.add_argument("results", metavar="RESULTS_DIR")
    parser.add_argument("--data", metavar="SOURCE", help="the data that the results were made on")
    parser.add_argument("--split", choices=flags.SPLITS, help="default: test, else val")
    parser.add_argument("--split-file", metavar="FILE")
    parser.add_argument("--json", metavar="FILE", help="write the figures")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="write the curves")

    def run(args: Namespace) -> None:
        from dbnet_mm.apis.evaluate import evaluate
        from dbnet_mm.evaluation.tables import format_scores

        scores = evaluate(args.results, args.data, args.split, args.split_file, args.json)
        print(format_scores(scores))
        if args.plots:
            from dbnet_mm.visualization.plots import save_plots

            save_plots(scores, args.plots)

    parser.set_defaults(run=run)


def _calibrate(parser: ArgumentParser) -> None:
    """Choose a model's threshold on validation data."""
    flags.add_model(parser)
    flags.add_data(parser, required=True)
    flags.add_proposals(parser)
    parser.add_argument("--precision", type=float, help="such as 0.8; default: the best F1")
    parser.add_argument("--split", choices=flags.SPLITS, help="default: val")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write a new model folder")

    def run(args: Namespace) -> None:
        from dbnet_mm.apis.calibrate import calibrate

        import_modules(args.imports)
        data = flags.data_options(args)
        calibration, folder = calibrate(args.model, data, args.precision, args.split, args.out)
        print(f"{calibration}\nThe threshold and its plot are in {folder}.")

    parser.set_defaults(run=run)


def _convert(parser: ArgumentParser) -> None:
    """Turn the DBNet authors' TensorFlow weights into a model folder."""
    parser.add_argument("--visual", type=Path, required=True, metavar="Region_Feat_Net.npy")
    parser.add_argument(
        "--text", type=Path, metavar="Text_Feat_Net.npy", help="leave out for a VOC starting point"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--config", help="default: the paper's model for that backbone")
    flags.add_options(parser)

    def run(args: Namespace) -> None:
        from dbnet_mm.storage.convert import ReleasedFile, convert, default_config

        visual = ReleasedFile(args.visual)
        args.config = args.config or default_config(visual)
        convert(flags.config(args), visual, args.text and ReleasedFile(args.text), args.out)
        print(f"Wrote {args.out}" + ("" if args.text else ", with an untrained text pathway."))

    parser.set_defaults(run=run)


COMMANDS = (_demo, _prepare, _browse, _train, _test, _evaluate, _calibrate, _convert)
