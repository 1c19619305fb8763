import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from helpers import noise, run, save_image, write
from PIL import Image

from dbnet_mm import PhraseIndex
from dbnet_mm.inference.examples import find_example
from dbnet_mm.search import index as index_module
from dbnet_mm.utils.errors import InputError

pytest.importorskip("faiss")

PHRASE = "a red circle"
RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def photos(scenes, tmp_path):
    return shutil.copytree(scenes / "images", tmp_path / "mes photos")


@pytest.fixture
def finder(untrained):
    return untrained


@pytest.fixture
def model(untrained):
    return untrained.stored.name


@pytest.fixture(params=["float16", "int8"])
def tolerance(request, monkeypatch):
    """Runs a test with each encoding, and gives its error in a score."""
    if request.param == "int8":
        monkeypatch.setattr(index_module, "_BYTES_PER_PHOTO", 1)
    return 2e-3 if request.param == "float16" else 2e-2


@pytest.fixture
def encoded(untrained, monkeypatch):
    """The paths of the photos that go through the model."""
    paths, encode = [], untrained.encode_photos

    def spy(photos, *arguments):
        paths.extend(photo.path for photo in photos)
        return encode(photos, *arguments)

    monkeypatch.setattr(untrained, "encode_photos", spy)
    return paths


def everything(index):
    return {hit["image"]: (tuple(hit["box"]), hit["score"]) for hit in index.search(PHRASE, 1000)}


def counts(update):
    return update.added, update.removed, update.unchanged, len(update.unreadable)


@pytest.mark.parametrize("not_", [(), "blue"])
def test_hits_are_what_detect_finds(finder, photos, monkeypatch, tolerance, not_):
    monkeypatch.setattr(index_module, "_PHOTOS_PER_COMMIT", 5)
    index = PhraseIndex("index", finder)
    index.update(photos)
    results = finder(photos, PHRASE, top_k=1, not_=not_)
    best = {r["image"]: r["detections"][0] for r in results if r["detections"]}
    hits = index.search(PHRASE, 99, not_=not_)
    is_same = [
        abs(h["score"] - best[h["image"]]["score"]) < tolerance for h in hits if h["image"] in best
    ]
    # Rounding may turn a near tie between a phrase and its rival.
    assert sum(is_same) >= len(best) - 4 * bool(not_) and len(best) > 9
    assert hits[0]["box"] == best[hits[0]["image"]]["box"]
    for count in (1, 4):
        assert index.search(PHRASE, count, not_=not_) == hits[:count]


def test_hits_stop_at_the_models_threshold_unless_asked(finder, photos, monkeypatch):
    index = PhraseIndex("index", finder)
    index.update(photos)
    hits = index.search(PHRASE, threshold=0)
    monkeypatch.setattr(finder, "threshold", (hits[2]["score"] + hits[3]["score"]) / 2)
    assert len(hits) == 10 and index.search(PHRASE) == hits[:3]
    assert index.search(PHRASE, top_k=5) == hits[:5]


def test_an_example_finds_itself(finder, photos, tolerance):
    index = PhraseIndex("index", finder)
    index.update(photos)
    example = find_example(finder, photos / "3.png")
    hits = index.search(like=photos / "3.png", top_k=36)
    assert hits == index.search(like=example, top_k=36) != index.search(PHRASE, 36, like=example)
    assert {hit["image"]: hit["score"] for hit in hits}[str(photos / "3.png")] > 0.9
    for arguments, message in (
        ({}, "Give a phrase"),
        ({"phrase": "a", "box": [1, 1, 9, 9]}, "needs the photo"),
        ({"like": photos}, "one photo"),
        ({"like": photos / "3.png", "box": [500, 0, 600, 9]}, "outside the photo"),
    ):
        with pytest.raises(InputError, match=message):
            index.search(**arguments)


def test_moved_photos_are_not_encoded_again(finder, photos, tolerance, encoded):
    index = PhraseIndex("index", finder)
    index.update(photos)
    before = {Path(path).name: hit for path, hit in everything(index).items()}
    encoded.clear()
    moved = photos.rename(photos.with_name("trip 2024"))
    (moved / "1.png").unlink()
    (moved / "2.png").rename(moved / "1.png")
    (moved / "3.png").touch()
    update = index.update(moved)
    assert (update.moved, update.removed, update.added, encoded) == (35, 1, 0, [])
    before["1.png"] = before.pop("2.png")
    assert everything(index) == {str(moved / name): hit for name, hit in before.items()}


def test_copies_do_not_take_the_place_of_their_originals(finder, photos, tmp_path):
    index, copies = PhraseIndex("index", finder), tmp_path / "copies"
    index.update(photos)
    copies.mkdir()
    shutil.copy2(photos / "1.png", copies)
    assert counts(index.update(copies)) == (1, 0, 0, 0)
    shutil.copy2(photos / "2.png", copies)
    photos.rename("unplugged")
    assert index.update(copies).moved == 1 and len(everything(index)) == 37


def test_exclusions_hold_until_they_are_cleared(finder, photos):
    shutil.copytree(photos, photos / "@eaDir")
    index = PhraseIndex("index", finder)
    assert index.update(photos).skipped == {"@eaDir folders": 1}
    assert counts(index.update(photos, exclude="1?.png")) == (0, 10, 26, 0)
    assert counts(PhraseIndex("index", finder).update(photos)) == (0, 0, 26, 0)
    assert counts(index.update(photos, exclude=["1.png"])) == (0, 1, 25, 0)
    assert counts(index.update(photos, exclude=[""])) == (11, 0, 25, 0)


def test_a_panorama_is_indexed_in_tiles(finder):
    save_image(Path("photos/wide.png"), 300, 60)
    index = PhraseIndex("index", finder)
    index.update("photos")
    [hit], [result] = index.search(PHRASE, 1), finder("photos", PHRASE, top_k=1)
    assert hit["box"] == result["detections"][0]["box"]


def test_threads_search_while_others_update(finder, photos, monkeypatch):
    monkeypatch.setattr(index_module, "_PHOTOS_PER_COMMIT", 2)
    index = PhraseIndex("index", finder)
    index.update(photos, exclude="1*")
    with ThreadPoolExecutor(4) as pool:
        updates = [pool.submit(index.update, photos, exclude=[]) for _ in range(2)]
        views = list(pool.map(lambda _: everything(index), range(30)))
    assert sorted(update.result().added for update in updates) == [0, 11]
    assert all(len(view) >= 25 and view.items() <= everything(index).items() for view in views)


def test_a_released_index_searches_and_is_repaired(finder, tmp_path):
    index = PhraseIndex(shutil.copytree(RELEASED / "index", "index"), finder)
    expected = json.loads((RELEASED / "expected.json").read_text())
    hits = index.search("a red square", threshold=0)
    assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in expected]
    assert (
        Path("index/catalogue.sqlite").read_bytes()
        == (RELEASED / "index/catalogue.sqlite").read_bytes()
    )

    def restore(number):
        Image.fromarray(noise(seed=number)).save(path := tmp_path / f"holiday/{number}.bmp")
        os.utime(path, (1e9, 1e9))

    Path("holiday").mkdir()
    restore(0)
    assert index.update("holiday").repaired == 1 and len(everything(index)) == 4
    for number in (1, 2, 3):
        restore(number)
    assert index.update("holiday").repaired == 3
    assert index.update("holiday").unchanged == 4
    fresh = PhraseIndex("fresh", finder, regions=6)
    fresh.update("holiday")
    assert (
        everything(index) == everything(fresh) and len(list(Path("index/segments").iterdir())) == 1
    )


def test_a_released_index_is_repaired_where_its_photos_lie(finder, tmp_path, encoded):
    shutil.copytree(RELEASED / "index", "index")
    with closing(sqlite3.connect("index/catalogue.sqlite")) as catalogue, catalogue:
        for number in range(4):
            path = save_image(tmp_path / f"{'ab'[number % 2]}/{number}.bmp")
            os.utime(path, (1e9, 1e9))
            paths = bytes(path), b"/pictures/holiday/%d.bmp" % number
            catalogue.execute("UPDATE photos SET path = ? WHERE path = ?", paths)
    update = PhraseIndex("index", finder).update("a")
    assert (update.repaired, update.added, update.moved, len(encoded)) == (4, 0, 0, 4)


def test_outputs_never_replace_the_collection(model, finder, photos):
    PhraseIndex("index", finder).update(photos)
    for flag, path in (
        ("--sheet", photos / "1.png"),
        ("--json", photos / "2.png"),
        ("--json", Path("index/catalogue.sqlite")),
        ("--json", shutil.copytree(model, Path("model")) / "model.json"),
    ):
        before = path.read_bytes()
        assert run("search", PHRASE, "--index", "index", flag, path) == 1
        assert path.read_bytes() == before


def test_only_changes_are_encoded(finder, photos, two_shapes):
    index = PhraseIndex("index", finder)
    assert counts(index.update(photos)) == (36, 0, 0, 0)
    assert counts(index.update(photos)) == (0, 0, 36, 0)
    (photos / "1.png").unlink()
    two_shapes.save(photos / "2.png")
    two_shapes.save(photos / 'it\'s "new"; --.png')
    write(photos / "3.png", "damaged")
    assert counts(index.update(photos)) == (2, 1, 33, 1)
    fresh = PhraseIndex("fresh", finder)
    fresh.update(photos)
    assert everything(index) == everything(fresh) and len(everything(index)) == 35
    assert len(list(Path("index/segments").iterdir())) == 1


def test_an_unmounted_folder_does_not_empty_the_index(finder, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "disk")
    (photos / "mount").symlink_to(tmp_path / "disk")
    index = PhraseIndex("index", finder)
    index.update(photos)
    shutil.rmtree(tmp_path / "disk")
    assert index.update(photos).offline == {str(photos / "mount"): 36}
    shutil.rmtree(photos)
    for _ in ("missing", "empty"):
        with pytest.raises(InputError, match="index is unchanged"):
            index.update(photos)
        photos.mkdir(exist_ok=True)
    assert len(everything(index)) == 72
    assert index.update(photos, prune=True).removed == 72 and index.search(PHRASE, 9) == []


def test_the_index_refuses_another_model(model, finder, photos, tiny_owlvit):
    PhraseIndex("index", finder).update(photos)
    assert PhraseIndex("index", shutil.copytree(model, "moved")).search(PHRASE, 1)
    with pytest.raises(InputError, match="has others"):
        PhraseIndex("index", tiny_owlvit)
    with pytest.raises(InputError, match="neither empty nor an index"):
        PhraseIndex(photos, finder).update(photos)


KILLED = """
import os, sqlite3, sys
from dbnet_mm.search import index, store as index_store
from dbnet_mm.cli import main

index._PHOTOS_PER_COMMIT, commits = 10, []
commit = index_store.IndexStore.commit

def dying(self, batches):
    commits.append(1)
    if len(commits) == 3:
        db = sqlite3.connect(self.folder / index_store.CATALOGUE_FILE)
        db.execute("PRAGMA cache_size = 0")
        db.execute("DELETE FROM photos")  # a transaction that never ends
        os._exit(9)
    commit(self, batches)

index_store.IndexStore.commit = dying
main(sys.argv[1:])
"""


def test_a_killed_run_continues_and_ranks_share_the_work(model, finder, photos, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = "index", photos, "--model", model, "--fp32", "--index"
    assert subprocess.run([sys.executable, "-c", KILLED, *flags, "index"]).returncode == 9
    index = PhraseIndex("index", finder)
    assert len(everything(index)) == 20
    assert counts(index.update(photos)) == (16, 0, 20, 0)

    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    subprocess.run([*torchrun, "--nproc_per_node=2", "-m", "dbnet_mm", *flags, "ranks"], check=True)
    ours, theirs = everything(index), everything(PhraseIndex("ranks", finder))
    assert ours.keys() == theirs.keys() and len(ours) == 36
    for image, (box, score) in ours.items():
        assert [*theirs[image][0], theirs[image][1]] == pytest.approx([*box, score], abs=2e-3)


def test_the_commands(model, photos, capsys):
    write(photos / "bad.jpg", "")
    assert run("index", photos, "--index", "index", "--model", model) == 1
    assert "bad.jpg" in capsys.readouterr().err
    flags = "--index", "index", "--top-k", 3, "--json", "h.jsonl", "--sheet", "s.jpg"
    assert run("search", "--like", photos / "1.png", "--box", 1, 1, 50, 50, *flags) == 0
    assert run("search", PHRASE, "--index", "index", "--threshold", 1) == 0
    assert "No photo scores 1 or more" in capsys.readouterr().err
    assert run("search", PHRASE, "--not", "blue", *flags) == 0
    hits = [json.loads(line) for line in Path("h.jsonl").read_text().splitlines()]
    assert [set(hit) for hit in hits] == [{"image", "box", "score"}] * 3
    assert os.path.getsize("s.jpg") and run("search", PHRASE, "--index", "nowhere") == 1


def test_a_missing_extra_gives_its_install_line(monkeypatch, capsys):
    for package, extra, arguments in (
        ("faiss", "search", ["search", "a", "--index", "."]),
        ("gradio", "serve", ["serve"]),
        ("onnxscript", "export", ["export", "--out", "x"]),
    ):
        monkeypatch.setitem(sys.modules, package, None)
        assert run(*arguments) == 1
        assert f'pip install ".[{extra}]"' in capsys.readouterr().err
