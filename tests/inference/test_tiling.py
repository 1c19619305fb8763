import numpy as np
import pytest
import torch
from helpers import noise

from dbnet_mm import PhraseInferencer
from dbnet_mm.inference.panels import find_panels
from dbnet_mm.inference.tiling import encode_boxes_in_tiles, encode_tiles, plan_windows
from dbnet_mm.models.postprocessing import Cut, select_by_cuts
from dbnet_mm.models.structures import Regions


def test_windows_by_hand():
    assert plan_windows(640, 480) == [(0, 0, 640, 480)]
    assert plan_windows(4000, 100, tiles=1) == [(0, 0, 4000, 100)]
    grid = [(0, 0, 400, 200), (300, 0, 700, 200), (0, 150, 400, 350), (300, 150, 700, 350)]
    assert plan_windows(700, 350, tiles=2) == [*grid, (0, 0, 700, 350)]
    tall = [(0, 0, 80, 100), (0, 50, 80, 150), (0, 100, 80, 200), (0, 0, 80, 200)]
    assert plan_windows(80, 200) == tall


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (3, 3), (5000, 900)])
@pytest.mark.parametrize("tiles", [None, 8])
def test_windows_are_few_inside_and_not_empty(size, tiles):
    windows = np.array(plan_windows(*size, tiles))
    assert len(windows) <= (330 if tiles else 65) and (windows[:, 2:] > windows[:, :2]).all()
    assert windows.min() == 0 and (windows[:, 2:] <= size).all()


def perfect_detector(crops, boxes):
    """Boxes what it sees of each colour. The feature is the colour and the crop's width."""
    parts = []
    for crop in crops:
        rows = []
        for colour in np.unique(crop)[1:] if crop.min() == 0 else np.unique(crop):
            ys, xs = np.nonzero(crop[..., 0] == colour)
            rows.append([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, colour, crop.shape[1]])
        rows = torch.tensor(rows or [[0] * 6]).float()
        parts.append(Regions.of_one(rows[:, :4], rows[:, 4:])._replace(valid=rows[None, :, 4] > 0))
    return Regions.merge(parts, [[n] for n in range(len(parts))])


@pytest.mark.parametrize(
    ("size", "tiles"), [((700, 100), None), ((100, 400), None), ((300, 200), 3)]
)
def test_an_object_anywhere_comes_out_once_and_whole(size, tiles):
    rng = np.random.default_rng(0)
    for _ in range(60):
        sides = np.maximum(size * rng.random(2) ** 2, 2).astype(int)
        x, y = rng.integers(0, np.subtract(size, sides) + 1)
        pixels = np.zeros((size[1], size[0], 3), np.uint8)
        pixels[y : y + sides[1], x : x + sides[0]] = 1  # too faint to be taken for a panel
        regions = encode_tiles(perfect_detector, pixels, tiles, 3)
        logits = regions.features[None, ..., 0]
        _, [[kept]] = select_by_cuts(regions.boxes, lambda _, own=logits: own, 1, [Cut(0.5)])
        assert regions.boxes[0, kept.regions].tolist() == [[x, y, x + sides[0], y + sides[1]]]


def test_an_object_longer_than_a_tile_is_joined_from_two():
    pixels = np.zeros((100, 750, 3), np.uint8)
    pixels[40:60, 130:280] = 9  # tiles of 125 start at 62, 125, 187 and 250
    regions = encode_tiles(perfect_detector, pixels, None, 1)
    from_tiles = regions.features[0, :, 1] < 130
    assert regions.boxes[0, from_tiles].tolist() == [[130, 40, 280, 60]] * 2


@pytest.mark.parametrize("is_tall", [False, True])
def test_panels_are_found_only_in_a_row_of_pictures(is_tall):
    def panels(*widths):
        pieces = [noise(width, 64) // 4 + 90 * (n % 3) for n, width in enumerate(widths)]
        pixels = np.hstack(pieces)
        return find_panels(pixels.swapaxes(0, 1) if is_tall else pixels, 2.25)

    np.testing.assert_allclose(panels(90, 50, 100), [(0, 90), (90, 140), (140, 240)], atol=1)
    assert len(panels(90, 4, 100)) == 2  # a gutter is no panel
    assert panels(400) == [(0, 400)] == panels(100, 300)  # one line may be a wall's edge


def test_panels_are_encoded_on_their_own():
    pixels = np.hstack([np.full((64, 80, 3), colour, np.uint8) for colour in (10, 90, 200)])
    regions = encode_tiles(perfect_detector, pixels, None, 1)
    is_panel = regions.boxes[0, :, 2] - regions.boxes[0, :, 0] > 9
    expected = [[0, 0, 80, 64], [80, 0, 160, 64], [160, 0, 240, 64]]
    found = sorted(regions.boxes[0, is_panel].tolist())
    np.testing.assert_allclose(found, expected, atol=1)


def test_a_given_box_is_seen_in_the_finest_view_that_holds_it():
    def encode(crops, boxes):
        return Regions.of_one(boxes[0], boxes[0] + crops[0].shape[0] * 1000)

    boxes = torch.tensor([[0.0, 160, 9, 190], [0, 10, 9, 190], [0, 20, 9, 30], [0, 170, 9, 200]])
    regions = encode_boxes_in_tiles(encode, noise(80, 200), plan_windows(80, 200), boxes)
    assert regions.features[0, :, 1].tolist() == [100_060, 200_010, 100_020, 100_070]
    assert (regions.boxes[0] == boxes).all()


def test_a_tiled_photo_does_not_depend_on_its_batch(untrained, monkeypatch):
    images = [noise(300, 60), noise()]
    alone = [untrained.encode_regions(image) for image in images]
    assert alone[0].boxes.shape[1] > 36 == untrained.encode_regions(images[0], tiles=1).valid.sum()
    monkeypatch.setattr(untrained, "batch_size", 4)
    together = untrained.encode_regions(images)
    for row, own in enumerate(alone):
        for ours, theirs in zip(together[:2], own[:2], strict=True):
            torch.testing.assert_close(ours[row, together.valid[row]], theirs[0], atol=1e-3, rtol=0)


def test_a_place_is_that_in_the_whole_photo(tiny_towers):
    finder, box = PhraseInferencer(tiny_towers), [[260, 20, 280, 40]]  # its centre is at 0.9
    for boxes in (box, None):
        regions = finder.encode_regions(noise(300, 60), boxes)
        shares = regions.boxes / torch.tensor([300, 60] * 2)
        torch.testing.assert_close(
            regions.features, finder.model.relocate(regions.features, shares)
        )
    tiled, whole = (finder.encode_regions(noise(300, 60), box, n).features for n in (None, 1))
    torch.testing.assert_close(tiled[..., -5:], whole[..., -5:])
    assert tiled[0, 0, -5] < tiled[0, 0, -4] == 0  # far from the left, and on the right
