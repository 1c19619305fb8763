"""mmdet's pipeline steps, on our dataset."""

import numpy as np
import pytest
import torch
from helpers import write_genome
from mmengine.registry import init_default_scope
from scipy.io import savemat

from dbnet_mm.data.dataset import VisualGenomePhraseDataset

RESIZE = {"type": "RandomChoiceResize", "scales": [(128, 96), (32, 24)], "keep_ratio": True}


@pytest.fixture
def dataset_with(tmp_path):
    """One photo of 64x48 with a dog at [8, 4, 24, 20], and a proposal at [0, 0, 40, 32]."""
    init_default_scope("mmdet")
    write_genome(tmp_path, {1: [("a dog", 8, 4, 16, 16)]}, {"train": [1]})
    savemat(tmp_path / "1.mat", {"bbs": [[1, 1, 40, 32]]})

    def build(*steps, **settings):
        loading = {"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_bbox": True}
        pipeline = [*loading, *steps, {"type": "PackPhraseInputs"}]
        return VisualGenomePhraseDataset(
            tmp_path, "train", pipeline, proposals=tmp_path, **settings
        )

    return build


@pytest.mark.parametrize("step", [RESIZE, {"type": "ProposalBroadcaster", "transforms": [RESIZE]}])
def test_resizing_moves_truths_and_proposals_and_follows_the_seed(dataset_with, step):
    plain, dataset = dataset_with()[0]["data_samples"], dataset_with(step)
    scales = []
    for seed in [*range(8)] * 2:
        item = dataset[0, seed]
        sample, scale = item["data_samples"], item["inputs"].shape[2] / 64
        assert sample.scale_factor == (scale, scale) and sample.ori_shape == (48, 64)
        assert torch.equal(sample.gt_instances.bboxes, plain.gt_instances.bboxes * scale)
        assert sample.proposals.bboxes.tolist() == [[0, 0, 40 * scale, 32 * scale]]
        scales.append(scale)
    assert scales[:8] == scales[8:] and set(scales) == {2, 0.5}


def test_a_test_sample_gets_resized_proposals_and_no_truths(dataset_with):
    sample = dataset_with({"type": "Resize", "scale": (128, 96)}, test_mode=True)[0]["data_samples"]
    assert sample.proposals.bboxes.tolist() == [[0, 0, 80, 64]] and "gt_instances" not in sample


def test_a_dropped_sample_is_drawn_again_and_the_global_generator_is_untouched(dataset_with):
    dataset = dataset_with(lambda results: results if np.random.rand() < 0.2 else None)
    np.random.seed(1)
    assert all(dataset[0, seed]["data_samples"].text == ["a dog"] for seed in range(5))
    assert np.random.rand() == np.random.RandomState(1).rand()
