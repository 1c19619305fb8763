import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run, write

from dbnet_mm import PhraseIndex
from dbnet_mm.search import index as index_module
from dbnet_mm.utils.errors import InputError

pytest.importorskip("faiss")

PHRASE = "a red circle"


@pytest.fixture
def photos(scenes, tmp_path):
    return shutil.copytree(scenes / "images", tmp_path / "mes photos")


def everything(index):
    return {hit["image"]: (hit["box"], hit["score"]) for hit in index.search(PHRASE, 1000)}


def counts(update):
    return update.added, update.removed, update.unchanged, len(update.unreadable)


def test_hits_are_what_detect_finds(finder, photos, monkeypatch):
    monkeypatch.setattr(index_module, "_PHOTOS_PER_COMMIT", 5)
    index = PhraseIndex("index", finder)
    index.update(photos)
    best = [(r["detections"][0], r["image"]) for r in finder(photos, PHRASE, top_k=1)]
    best.sort(key=lambda pair: -pair[0]["score"])
    for count in (1, 4, 99):
        hits = index.search(PHRASE, count)
        assert [h["score"] for h in hits] == pytest.approx(
            [d["score"] for d, _ in best[:count]], abs=2e-3
        )
    assert everything(index).keys() == {image for _, image in best}
    assert all(everything(index)[image][0] == found["box"] for found, image in best[:6])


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
    assert index.update(photos, prune=True).removed == 72 and index.search(PHRASE) == []


def test_the_index_refuses_another_model(model, finder, photos, tiny_owlvit):
    PhraseIndex("index", finder).update(photos)
    assert PhraseIndex("index", shutil.copytree(model, "moved")).search(PHRASE)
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

def dying(self, segments, replacing=()):
    commits.append(1)
    if len(commits) == 3:
        db = sqlite3.connect(self.folder / index_store.CATALOGUE_FILE)
        db.execute("PRAGMA cache_size = 0")
        db.execute("DELETE FROM photos")  # a transaction that never ends
        os._exit(9)
    commit(self, segments, replacing)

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
    assert (
        run(
            "search",
            PHRASE,
            "--index",
            "index",
            "--top-k",
            3,
            "--json",
            "h.jsonl",
            "--sheet",
            "s.jpg",
        )
        == 0
    )
    hits = [json.loads(line) for line in Path("h.jsonl").read_text().splitlines()]
    assert [set(hit) for hit in hits] == [{"image", "box", "score"}] * 3 and hits[0]["score"] > 0.9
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
