from helpers import write, write_genome
from short_runs import measure, train, weights, write_odvg


def test_batches_without_regions_train_without_nan(tmp_path):
    images = {1: [("a dog", 1, 1, 20, 20)], 2: [], 3: [], 4: [("outside", 900, 900, 5, 5)], 5: []}
    data = write_genome(tmp_path / "data", images, {"train": list(images)})
    write(data / "images/5.jpg", "not a photo")
    settings = {"train_dataloader__batch_size": 1, "model__train_cfg__sampler__num_outside": 0}
    assert train(data, **settings) == 0
    assert all(value.isfinite().all() for value in weights().values())


def test_three_lines_of_odvg_train_and_test(tmp_path, capsys):
    regions = [
        [],
        [["cups", [[1, 1, 20, 20], [30, 9, 50, 40]]]],
        [["x", [9, 9, 2, 2]], ["cups", [5, 5, 30, 30]]],
    ]
    data = write_odvg(tmp_path / "data.jsonl", regions, width=64)
    assert train(data) == 0
    assert "Empty boxes (left out): 1\n    line 3, image data2.jpg" in capsys.readouterr().out
    other = write_odvg(tmp_path / "other.jsonl", regions[1:], width=70)
    assert measure("run", other)["localization"]["num_queries"] == 2


def test_no_photo_both_trains_and_validates(tmp_path, capsys):
    cups = [["cups", [1, 1, 20, 20]]]
    data = write_odvg(tmp_path / "a.jsonl", [cups] * 3, width=64)
    assert train(data, "--val-data", data) == 0
    assert "nothing will be validated" in capsys.readouterr().out
    assert train(data, "--val-data", write_odvg(tmp_path / "b.jsonl", [cups] * 5, width=64)) == 0
    printed = capsys.readouterr().out
    assert "as trained on or excluded: 3" in printed and "% of 2 queries" in printed
