import pytest
from helpers import MMDET_PATHWAYS, tiny_model_config

from dbnet_mm.storage.trust import checked_config
from dbnet_mm.utils.errors import InputError


def test_mmdets_building_blocks_pass_and_init_cfg_goes():
    parts = MMDET_PATHWAYS["swin_fpn"]
    scoped = parts["backbone"] | {"type": "mmdet.SwinTransformer"}
    pretrained = scoped | {"init_cfg": {"type": "Pretrained", "checkpoint": "gone.pth"}}
    checked = checked_config(tiny_model_config(**parts | {"backbone": pretrained}), "model")
    assert checked == tiny_model_config(**parts | {"backbone": scoped})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("os.mkdir", "not registered"),
        ("KnowledgeDistillationSingleStageDetector", "cannot be part of a DBNet"),
    ],
)
def test_types_that_could_run_code_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        checked_config(tiny_model_config(neck=[{"norm_cfg": {"type": name}}]), "model")
