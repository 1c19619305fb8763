import numpy as np
import pytest

from dbnet_mm.models.phrases.store import LIMIT_VARIABLE, PhraseStore
from dbnet_mm.utils.errors import InputError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DBNET_MM_CACHE", str(tmp_path / "cache"))


def test_vectors_come_back_for_their_model_alone_and_phrases_stay_private():
    PhraseStore("one").write({"my secret'); --": np.array([1.5, -2], "f4")})
    store = PhraseStore("one")
    found = store.read(["other", "my secret'); --"])
    assert {phrase: v.tolist() for phrase, v in found.items()} == {"my secret'); --": [1.5, -2]}
    assert PhraseStore("two").read(["my secret'); --"]) == {}
    assert b"secret" not in store.path.read_bytes()
    assert store.path.parent.stat().st_mode & 0o077 == 0


def test_what_was_used_longest_ago_goes_first(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    store, vector = PhraseStore("model"), np.zeros(25_000, "f4")  # ten fit
    for number in range(40):
        store.write({str(number): vector})
        store.read(["0"])
    kept = store.read(list(map(str, range(40))))
    assert {"0", "39", "38"} <= set(kept) and len(kept) <= 10
    assert store.path.stat().st_size < 1_300_000


def test_a_limit_of_zero_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    PhraseStore("model").write({"dog": np.ones(2)})
    assert PhraseStore("model").read(["dog"]) == {} and not (tmp_path / "cache").exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(InputError, match="whole number of megabytes"):
        PhraseStore("model")


def test_a_damaged_file_starts_afresh_and_an_unusable_folder_is_done_without(tmp_path, monkeypatch):
    store = PhraseStore("model")
    store.write({"dog": np.ones(2)})
    store.path.write_bytes(b"not a database" * 100)
    assert store.read(["dog"]) == {}
    store.write({"cat": np.ones(2)})
    assert list(store.read(["dog", "cat"])) == ["cat"]

    monkeypatch.setenv("DBNET_MM_CACHE", str(store.path))  # a file, where a folder is needed
    PhraseStore("model").write({"dog": np.ones(2)})
    assert PhraseStore("model").read(["dog"]) == {}
