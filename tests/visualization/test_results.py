import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dbnet_mm.data.tables.queries import ImageQueries
from dbnet_mm.visualization.results import draw_result, result_marks

A, B, CROWD, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [0, 20, 40, 40], [50, 0, 60, 10]


def test_found_missed_and_false_boxes_are_told_apart():
    boxes, crowd = np.array([A, B, CROWD], "f4"), np.array([False, False, True])
    queries = ImageQueries(0, 0, np.array([3, 9]), np.ones(2), boxes, np.full(3, 3), crowd, True)
    facts = {
        "queries": queries,
        "text": ["cell", "細胞"],
        "ori_shape": (40, 64),
        "img_path": "a.png",
    }
    sample = DetDataSample(metainfo=facts)
    sample.pred_objects = InstanceData(
        bboxes=torch.tensor([A, A, [5, 25, 15, 35], B, FAR]).float(),
        scores=torch.tensor([0.9, 0.8, 0.7, 0.1, 0.6]),
        labels=torch.tensor([0, 0, 0, 0, 1]),
    )
    marks = [mark for own in result_marks(sample, 0.5).values() for mark in own]
    assert [(m.box.tolist(), m.colour, m.crossed, m.dashed) for m in marks] == [
        (A, 3, False, False),
        (A, 3, True, False),  # a second box on one object
        ([5, 25, 15, 35], 3, False, False),  # in a crowd
        (B, 3, False, True),  # found only below the threshold
        (FAR, 9, True, False),
    ]
    picture = draw_result(np.zeros((40, 64, 3), np.uint8), sample, 0.5)
    assert picture.getpixel((550, 50)) == (21, 101, 192)
    assert picture.getpixel((250, 50)) == (
        0,
        0,
        0,
    )
