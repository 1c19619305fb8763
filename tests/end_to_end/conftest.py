"""The trained demo, which only these tests may use."""

import pytest
from helpers import options, run


@pytest.fixture(scope="session")
def demo_dir(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("demo")
    assert run("demo", "--work-dir", folder, *options(log_level="ERROR")) == 0
    return folder


@pytest.fixture(scope="session")
def model(demo_dir):
    """A trained model folder."""
    return demo_dir / "model"


@pytest.fixture(scope="session")
def finder(model):
    from dbnet_mm import PhraseInferencer

    return PhraseInferencer(model, precision="fp32")
