import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import device_work
import pytest
import torch
from helpers import USERS_GPUS, noise, tiny_model_config, write, write_genome
from PIL import Image

from dbnet_mm.models.building import build
from dbnet_mm.storage.model_folder import ModelCard, save_model


@pytest.fixture(scope="session", params=["sim", "cuda"])
def device_process(request):
    """A process for each device, since the simulated one changes torch and the suite hides GPUs."""
    if request.param == "cuda" and not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU")
    with mock.patch.dict(os.environ):
        if request.param == "cuda":
            del os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ.update(USERS_GPUS)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        lack = pool.submit(device_work.lack_of, request.param).result()
    with pool:
        if lack:
            pytest.skip(lack)
        yield request.param, pool


@pytest.fixture
def on_device(device_process, tmp_path):
    """Runs a function of ``device_work`` on the device."""
    name, pool = device_process
    start = device_work.in_folder, tmp_path / name
    return lambda work, *arguments: pool.submit(*start, work, name, *arguments).result()


@pytest.fixture
def on_both(on_device, tmp_path):
    """Gives its result on the CPU, then on the device."""

    def both(work, *arguments):
        expected = device_work.in_folder(tmp_path / "cpu", work, "cpu", *arguments)
        return expected, on_device(work, *arguments)

    return both


@pytest.fixture(scope="session")
def conv_model(tmp_path_factory):
    config, folder = tiny_model_config(refine=True), tmp_path_factory.mktemp("conv") / "model"
    config["region_pathway"]["rpn"]["candidates"] = 100
    torch.manual_seed(0)
    detector = build(config)
    detector.init_weights()
    torch.nn.init.normal_(detector.region_pathway.rpn.objectness.weight)  # no near ties
    save_model(folder, detector, ModelCard(config))
    return folder


@pytest.fixture(scope="session")
def mixed_shapes(tmp_path_factory):
    """24 photos of noise, in three shapes by turns, with phrases that are like each other."""
    things = "a red square", "the red square", "a blue circle", "a small blue circle", "a cross"
    regions = {
        n: [(things[(n + k) % 5], 3 + 9 * k, 2 + n, 20 + n, 18 + k) for k in range(1 + n % 3)]
        for n in range(1, 25)
    }
    splits = {"train": list(range(1, 13)), "test": list(range(13, 25))}
    folder = write_genome(tmp_path_factory.mktemp("mixed"), regions, splits)
    sizes = {n: ((64, 48), (64, 96), (64, 64))[n % 3] for n in regions}
    for n, size in sizes.items():
        Image.fromarray(noise(*size, seed=n)).save(folder / f"images/{n}.jpg")
    write(
        folder / "image_data.json",
        [{"image_id": n, "width": width, "height": height} for n, (width, height) in sizes.items()],
    )
    return folder
