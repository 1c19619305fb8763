import json
import pickle
import sqlite3
from pathlib import Path

import pytest
from helpers import save_image, write

from dbnet_mm.utils import outputs
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.outputs import check_output, free_name

NAME = 'a "quoted" \\ name.jpg'
EARLIER = {
    outputs.DETECTIONS: json.dumps({"image": NAME, "width": 4, "height": 3, "detections": []}),
    outputs.HITS: json.dumps({"image": NAME, "box": [0.0, 1.5, 2, 3], "score": 0.5}),
    outputs.FIGURES: json.dumps({"localization": {"x": [0] * 999_999}, "query_sets": "built"}),
    outputs.PREDICTIONS: pickle.dumps([{"img_id": 1, "pred_instances": {}}]),
    outputs.picture_kind(): b"\xff\xd8" + outputs.picture_mark().encode(),
}


def users_files():
    sqlite3.connect("catalogue.sqlite").execute("CREATE TABLE photos (path)").connection.close()
    Path("proposals.pkl").write_bytes(pickle.dumps({"1.jpg": {"bboxes": []}}))
    return [
        save_image(Path("photo.jpg")),
        write(Path("coco.json"), {"images": [], "annotations": []}),
        write(Path("odvg.jsonl"), {"filename": "a.jpg", "height": 3, "width": 4, "detection": {}}),
        write(Path("model.json"), {"model": {}, "format_version": 1}),
        write(Path("exp.py"), "max_iters = 3\n"),
        write(Path("phrases.txt"), "a dog\n"),
        Path("catalogue.sqlite"),
        Path("proposals.pkl"),
    ]


@pytest.mark.parametrize("kind", EARLIER, ids=lambda kind: kind.name)
def test_only_earlier_output_of_the_same_kind_is_replaced(kind):
    for path in users_files():
        with pytest.raises(InputError, match=f"{path} exists and does not hold"):
            check_output(path, kind)
    for other, content in EARLIER.items():
        Path("out.x").write_bytes(content if isinstance(content, bytes) else content.encode())
        assert free_name("out.x", kind) == Path("out.x" if other == kind else "out_2.x")
    for path in (write(Path("empty"), ""), "new/folder/file", "/dev/null"):
        assert free_name(path, kind) == Path(path)


def test_an_input_is_kept_under_any_name():
    Path("link").symlink_to(write(Path("hits.jsonl"), EARLIER[outputs.HITS]))
    with pytest.raises(InputError, match="is an input of this command"):
        check_output("link", outputs.HITS, ["gone", "hits.jsonl"])


def test_places_that_cannot_be_written():
    write(Path("folder/file"), "x")
    for path, message in (("folder", "is a folder"), ("folder/file/x", "not a writable folder")):
        with pytest.raises(InputError, match=message):
            check_output(path, outputs.HITS)
