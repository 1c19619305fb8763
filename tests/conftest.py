import os

import pytest
from helpers import ROOT, write_tiny_composition, write_tiny_owlvit, write_tiny_siglip

# The tests expect the CPU's exact, repeatable results, also from the processes that they start.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DBNET_MM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Few scenes, with an odd number to test on."""
    from dbnet_mm.data.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 24, "val": 5, "test": 7}, seed=1)
    return folder


@pytest.fixture(scope="session")
def tiny_owlvit(tmp_path_factory):
    return write_tiny_owlvit(tmp_path_factory.mktemp("owlvit"))


@pytest.fixture(scope="session")
def tiny_owlv2(tmp_path_factory):
    return write_tiny_owlvit(tmp_path_factory.mktemp("owlv2"), "Owlv2")


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return write_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def tiny_towers(tmp_path_factory, tiny_owlvit, tiny_siglip):
    """The default model in small, as a file for ``--model``."""
    path = tmp_path_factory.mktemp("towers") / "towers.json"
    return write_tiny_composition(path, tiny_owlvit, tiny_siglip)


@pytest.fixture(scope="session")
def grid_towers(tmp_path_factory, tiny_siglip):
    """The same, but each patch's box is a square of its size about its lower right corner."""
    from safetensors.torch import load_file, save_file

    folder = write_tiny_owlvit(tmp_path_factory.mktemp("grid"))
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    for name in ("box_head.dense2.weight", "box_head.dense2.bias"):
        weights[name].zero_()
    save_file(weights, folder / "model.safetensors")
    return write_tiny_composition(folder / "towers.json", folder, tiny_siglip)


@pytest.fixture
def two_shapes():
    """A red square at [10, 12, 44, 46] and a blue circle at [80, 50, 116, 86]."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (128, 96), (230, 230, 230))
    ImageDraw.Draw(image).rectangle((10, 12, 43, 45), (220, 50, 45))
    ImageDraw.Draw(image).ellipse((80, 50, 115, 85), (50, 100, 225))
    return image


@pytest.fixture(scope="session")
def untrained():
    """An inferencer whose answers mean nothing, but differ by phrase, image and region."""
    from dbnet_mm import PhraseInferencer

    return PhraseInferencer(ROOT / "tests/storage/released/owlvit", precision="fp32")
