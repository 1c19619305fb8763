import pytest
from helpers import run
from short_runs import train

from dbnet_mm.apis.config import load_config, parse_options, with_data
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.utils.errors import InputError


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("train_cfg.max_iter", "max_iters"),
        ("trian_cfg.max_iters", "train_cfg"),
        ("load_form", "load_from"),
        ("train_dataloader.batchsize", "batch_size"),
        ("test_dataloader.dataset.data_rot", "data_root"),
        ("train_dataloader.dataset.pipeline.1.porb", "prob"),
        ("train_dataloader.sampler.sed", "seed"),
        ("optim_wrapper.optimizer.rset.lr", "rest"),
        ("optim_wrapper.optimizer.rest.weight_decy", "weight_decay"),
        ("optim_wrapper.clip_grad.max_nrom", "max_norm"),
        ("optim_wrapper.accumulative_count", "accumulative_counts"),
        ("param_scheduler.0.step", "steps"),
        ("param_scheduler.1.eta_mn", "eta_min"),
        ("default_hooks.chekpoint.interval", "checkpoint"),
        ("default_hooks.logger.intervall", "interval"),
        ("model.haed.dropout", "head"),
        ("model.head.droput", "dropout"),
        ("model.test_cfg.nms_io", "nms_iou"),
        ("model.train_cfg.sampler.num_outsid", "num_outside"),
        ("randomness.sed", "seed"),
        ("auto_scale_lr.enabled", "enable"),
        ("env_cfg.cudnn_benchmrk", "cudnn_benchmark"),
        ("env_cfg.mp_cfg.opencv_threads", "opencv_num_threads"),
        ("val_evaluator.prefx", "prefix"),
        ("log_processor.windowsize", "window_size"),
    ],
)
def test_a_mistyped_key_is_named(key, meant):
    with pytest.raises(InputError, match=f"--cfg-options {key}: .* Did you mean {meant}\\?"):
        load_config("dbnet_r18_plus_flickr", {key: 1})


def test_new_keys_that_something_reads_are_taken():
    typed = """
        train_dataloader.persistent_workers=True train_cfg.val_begin=5 randomness.deterministic=True
        optim_wrapper.accumulative_counts=2 optim_wrapper.optimizer.rest.betas=(0.8,0.9)
        optim_wrapper.optimizer.head.type=SGD optim_wrapper.optimizer.head.prefix=head
        default_hooks.ema.type=EMAHook default_hooks.ema.momentum=0.1 default_hooks.timer=None
        default_hooks.logger.priority=50 model.test_cfg.nms_iou=0.5 param_scheduler.1.eta_min=1e-6
        find_unused_parameters=True experiment_name=first
    """
    cfg = load_config("dbnet_demo", parse_options(typed.split()))
    assert cfg.optim_wrapper.optimizer.head == {"type": "SGD", "prefix": "head"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train_cfg = dict(max_iter=3)", "max_iter"),
        ("train_dataloader = dict(dataset=dict(spilt='all'))", "spilt"),
        ("custom_hooks = [dict(type='EmaHook')]", "EmaHook is not in"),
        ("optim_wrapper = dict(optimizer=dict(rest=dict(lr=-1)))", "Invalid learning rate"),
        ("optim_wrapper = dict(optimizer=dict(lr=0.1))", "optimizer.PART.lr; the parts are rest"),
    ],
)
def test_a_fault_in_a_config_file_is_one_message(text, message, scenes, capsys):
    assert train(scenes, text=text) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_every_command_checks_its_keys(scenes, capsys):
    for command in (["demo"], ["browse", "dbnet_demo"], ["test", "dbnet_demo", "model"]):
        assert run(*command, "--cfg-options", "optim_wrapper.optimizer.lr=1") == 1
        assert "has no setting lr. It has rest." in capsys.readouterr().err


def test_the_callers_config_is_left_alone():
    cfg = load_config("dbnet_demo")
    pointed = with_data(cfg, DataOptions("a", split_file="s", val_source="b"))
    sources = [c.val_dataloader.dataset.data_root for c in (cfg, pointed)]
    assert sources == ["data/visual_genome", "b"]
    assert pointed.val_dataloader.dataset.split_file is None
    assert pointed.train_dataloader.dataset.split_file == "s"
