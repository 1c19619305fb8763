"""``--compile`` for training and testing."""

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.engine.loop import detector_of


@HOOKS.register_module()
class CompileHook(Hook):
    """Runs the image towers through ``torch.compile``."""

    priority = "VERY_HIGH"  # before any photo is encoded

    def before_train(self, runner: Runner) -> None:
        detector_of(runner).compile_towers()

    def before_test(self, runner: Runner) -> None:
        detector_of(runner).compile_towers()
