import math
from pathlib import Path

import pytest
import torch
from helpers import options, run
from short_runs import write_odvg

from dbnet_mm import PhraseInferencer
from dbnet_mm.engine import provenance, validation
from dbnet_mm.engine.validation import ModelFolderHook
from dbnet_mm.evaluation.calibration import Calibration
from dbnet_mm.models.objective import retention
from dbnet_mm.models.phrases.owlvit import OwlViTTextEncoder
from dbnet_mm.storage.model_folder import open_model


def test_the_fit_spares_the_taught_phrase():
    taught, known = torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 1], [5, 1]])
    weights = retention.fit_sparing(known, torch.tensor([[2.0], [2]]), taught)[:, 0]
    # Both rows have the free part (0, 1), so the ridge gives 2 * 2 / (2 + 0.01).
    assert weights.tolist() == pytest.approx([0, 4 / 2.01])


def test_untaught_phrases_follow_the_threshold(tiny_owlvit, monkeypatch):
    published = open_model(tiny_owlvit)
    published.card.threshold = 0.01
    monkeypatch.setattr(provenance, "open_model", lambda name: published)
    known = [f"a {a}{b}" for a in "bdfg" for b in "aeiou"]
    monkeypatch.setattr(OwlViTTextEncoder, "known_phrases", lambda self: known)
    monkeypatch.setattr(retention, "_RIDGE", 1e-9)
    data = write_odvg(Path("cups.jsonl"), [[["cup", [0, 0, 16, 16]]]] * 12)
    towers = {f"model__{p}__pretrained": tiny_owlvit for p in ("region_pathway", "text_encoder")}
    settings = options(
        **towers,
        model__preprocessing__short_side=96,
        model__precision="fp32",
        train_cfg__max_iters=2,
        default_hooks__model_folder__keep_best=False,
    )
    calibration = Calibration(0.99, "a goal", 1, 1, 3, 0, 3, 3, 0)
    monkeypatch.setattr(ModelFolderHook, "_calibrate", lambda *_: (calibration, None, ""))
    monkeypatch.setattr(validation, "save_calibration_plot", lambda *_: None)
    flags = "--data", data, "--work-dir", "run", *settings
    assert run("train", "dbnet_owlvit_b32_frozen", *flags) == 0

    def logits(model):
        finder = PhraseInferencer(model, precision="fp32")
        regions = finder.encode_regions("cups0.jpg")
        return finder.model.score(regions, finder.encode_phrases(["cup", *known]))[0]

    stored, trained, start = map(logits, ["run/model", "run/iter_2.pth", tiny_owlvit])
    assert torch.allclose(stored[0], trained[0], atol=1e-3)
    # The threshold's odds went from 1/99 to 99.
    assert torch.allclose(stored[1:], start[1:] + 2 * math.log(99), atol=0.05)
