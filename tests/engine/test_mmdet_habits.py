"""What users of MMDetection expect of any model."""

from pathlib import Path

import mmcv
import mmengine.device.utils
import pytest
import torch
from helpers import options, run
from mmengine.runner import Runner
from short_runs import NO_VALIDATION, assert_same_weights, card, config, logged, train, weights

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis import training
from dbnet_mm.apis.config import load_config, with_data
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.engine.optimizer import CompositeOptimizer

EMA = "custom_hooks = [dict(type='EMAHook', momentum=0.3, priority=49)]"


def test_the_standard_runner_needs_only_the_config(scenes):
    runner = Runner.from_cfg(with_data(load_config(config()), DataOptions(str(scenes))))
    runner.train()
    assert 0 <= runner.test()["phrase/recall@0.5"] <= 1
    assert weights("work_dirs/exp").keys() == runner.model.state_dict().keys()


def test_init_detector_and_inference_detector(scenes):
    from mmdet.apis import inference_detector, init_detector

    assert train(scenes, **NO_VALIDATION) == 0
    photo, texts = str(scenes / "images/1.png"), ["a red square", "a cross"]
    finder = PhraseInferencer("run", precision="fp32")
    best = finder(photo, texts[1], top_k=1)[0]["detections"][0]
    for checkpoint in ("run/iter_4.pth", "safe://run/model"):
        model = init_detector("exp.py", checkpoint, device="cpu")
        for image in (photo, mmcv.imread(photo)):
            found = inference_detector(model, image, text_prompt=texts).pred_instances
            first = found[found.labels == 1][0]
            assert first.scores.item() == pytest.approx(best["score"], abs=1e-4)
            assert first.bboxes[0].tolist() == pytest.approx(best["box"], abs=0.1)


def test_the_model_trains_at_the_sizes_that_the_pipeline_draws(scenes):
    text = """
train_dataloader = dict(batch_size=1, dataset=dict(pipeline=[
    dict(type='RandomChoiceResize', scales=[(64, 48), (256, 192)], keep_ratio=False),
    dict(type='PackPhraseInputs')]))
train_cfg = dict(max_iters=8)
"""
    sizes = set()

    def record(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            sizes.add(tuple(inputs[0].shape[2:]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        assert train(scenes, text=text, **NO_VALIDATION) == 0
    assert sizes == {(48, 64), (192, 256)}


def test_mmengines_loop_and_checkpoints_give_the_same_weights(scenes):
    assert train(scenes, folder="ours", **NO_VALIDATION) == 0
    text = """
train_cfg = dict(type='IterBasedTrainLoop')
default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2))
"""
    assert train(scenes, text=text) == 0
    assert_same_weights("ours", "run")
    assert train(scenes, "--resume", "run/iter_2.pth", text=text, folder="again") == 0
    assert_same_weights("ours", "again")


def test_mmengines_sampler_and_optimizer_constructor(scenes):
    text = """
train_cfg = dict(type='IterBasedTrainLoop')
train_dataloader = dict(sampler=dict(type='InfiniteSampler'))
optim_wrapper = dict(_delete_=True, type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01),
    paramwise_cfg=dict(custom_keys={'head': dict(lr_mult=2)}))
"""
    assert train(scenes, text=text, **NO_VALIDATION) == 0
    assert logged("group0_lr")[1] == 0.01 and logged("grad_norm")[1] > 0


def test_the_log_is_short_and_starts_with_the_first_step(scenes, capsys):
    text = """
default_hooks = dict(logger=dict(interval=50))
optim_wrapper = dict(clip_grad=dict(_delete_=True, type='value', clip_value=1e9),
    optimizer=dict(visual=dict(prefix='region_pathway', type='SGD', lr=0.5e-2)))
"""
    assert train(scenes, text=text, **NO_VALIDATION) == 0
    printed = capsys.readouterr().out
    first, last = (line for line in printed.splitlines() if "Iter(train)" in line)
    assert "[1/4]" in first and "[4/4]" in last and len(printed.splitlines()) < 25
    assert all(s in first for s in ("rest_lr: 2.0000e-03", "visual_lr: 5.0000e-03", " loss: "))
    log = next(Path("run").glob("*/*.log")).read_text()
    assert "System environment" in log and "System environment" not in printed
    # Clipping by the norm has mmengine measure it.
    assert train(scenes, folder="by_norm", **NO_VALIDATION) == 0
    assert logged("grad_norm")[1] == pytest.approx(logged("grad_norm", "by_norm")[1])


def test_tensorboard_gets_the_curves(scenes):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend"}]
    text = f"visualizer = dict(vis_backends={backends})"
    runner = training.train(load_config(config(text)), DataOptions(str(scenes)))
    runner.visualizer.close()
    events = EventAccumulator(f"{runner.log_dir}/vis_data").Reload()
    losses = {event.step: event.value for event in events.Scalars("loss")}
    assert losses == pytest.approx(logged("loss", runner.work_dir)) and len(losses) == 4
    assert {"lr", "grad_norm", "phrase/recall@0.5"} <= set(events.Tags()["scalars"])


@pytest.mark.parametrize("settings", [{}, NO_VALIDATION])
def test_the_model_folder_gets_the_averaged_weights(scenes, settings):
    assert train(scenes, text=EMA, default_hooks__checkpoint__interval=2, **settings) == 0
    checkpoint = torch.load("run/iter_4.pth", weights_only=True)
    torch.testing.assert_close(weights(), dict(checkpoint["state_dict"]), atol=0, rtol=0)
    name = "head.weight_map.weight"  # in a checkpoint, EMAHook keeps the raw weights apart
    assert not torch.equal(weights()[name], checkpoint["ema_state_dict"][f"module.{name}"])
    assert train(scenes, "--resume", "run/iter_2.pth", text=EMA, folder="again", **settings) == 0
    assert_same_weights("run", "again")
    assert card() == card("again")


def test_the_average_starts_from_the_starting_weights(scenes, monkeypatch):
    from dbnet_mm.models import DBNetDetector

    seen, predict = [], DBNetDetector.predict
    monkeypatch.setattr(
        DBNetDetector, "init_weights", lambda m: m.head.weight_map.bias.data.fill_(3)
    )
    monkeypatch.setattr(
        DBNetDetector,
        "predict",
        lambda m, *a: seen.append(m.head.weight_map.bias[0].item()) or predict(m, *a),
    )
    assert train(scenes, text=EMA, default_hooks__model_folder__keep_best=True) == 0
    assert seen[0] == 3


def test_amp_is_bfloat16_where_that_is_faster_and_float16_on_older_gpus(scenes, monkeypatch):
    assert train(scenes, "--amp", **NO_VALIDATION) == 0
    assert card()["model"]["precision"] == "auto"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(training, "gains_from_bfloat16", lambda device: False)
    assert training._amp_settings("bf16") == {}
    assert training._amp_settings("auto")["optim_wrapper.type"] == "AmpOptimWrapper"


def test_a_loss_scaler_drives_every_part_of_the_optimizer():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    members = torch.optim.SGD([a], lr=0.1, fused=True), torch.optim.SGD([b], lr=0.01)
    optimizer, scaler = CompositeOptimizer(members), torch.amp.GradScaler("cpu")
    for slope in (2.0, torch.inf):  # an overflow in one part skips the step in both
        optimizer.zero_grad()
        scaler.scale(3 * a + slope * b).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (a.item(), b.item()) == pytest.approx((0.7, 0.98))


def test_apple_silicon_trains_and_tests_on_the_cpu(scenes, monkeypatch):
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")
    runner = training.train(load_config(config(), NO_VALIDATION), DataOptions(str(scenes)))
    assert runner.model.device.type == "cpu"
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")
    assert (
        run("test", config(), runner.work_dir, "--data", scenes, *options(log_level="ERROR")) == 0
    )
