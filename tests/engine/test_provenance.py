from types import SimpleNamespace

import pytest

from dbnet_mm.engine.provenance import published_card
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.storage.published import SHIPPED_CARDS


@pytest.mark.parametrize("name", SHIPPED_CARDS)
def test_a_run_finds_the_shipped_model_that_it_began_on(name):
    card = open_model(name).card
    assert published_card(SimpleNamespace(cfg=SimpleNamespace(model=card.model))) == card
