"""Finding weights, with a stand-in for the hub's downloads."""

from pathlib import Path

import huggingface_hub
import pytest
import torch

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import PINNED_REVISIONS, pretrained_weights

PINNED = "google/owlvit-base-patch32"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Lists the requests to a hub on which every model has only a ``pytorch_model.bin``."""
    requests = []

    def folder_of(name):
        return tmp_path / "hub" / name

    def download(name, revision, allow_patterns):
        requests.append((name, revision))
        folder_of(name).mkdir(parents=True, exist_ok=True)
        if "pytorch_model.bin" in allow_patterns:
            torch.save({"w": torch.ones(1)}, folder_of(name) / "pytorch_model.bin")
        return str(folder_of(name))

    def cached(name, file, revision):
        return str(folder_of(name) / file) if (folder_of(name) / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return requests


def test_older_weights_are_fetched_once(downloads):
    assert pretrained_weights("someone/model") == {"w": 1}
    downloads.clear()
    assert pretrained_weights("someone/model") == {"w": 1} and not downloads


@pytest.mark.parametrize("folder", ["google", PINNED])
def test_a_folder_of_the_same_name_does_not_hide_a_pinned_model(downloads, folder):
    Path(folder).mkdir(parents=True)
    assert pretrained_weights(PINNED) == {"w": 1}
    assert set(downloads) == {(PINNED, PINNED_REVISIONS[PINNED])}


def test_a_mistyped_path_is_not_looked_for_on_the_hub(downloads):
    Path("runs").mkdir()
    with pytest.raises(InputError, match="runs/gone does not exist.*hf://runs/gone"):
        pretrained_weights("runs/gone")
    assert not downloads and pretrained_weights("hf://runs/gone") == {"w": 1}
