import torch

from dbnet_mm.models import PixelRefiner, RegionTextAssigner
from dbnet_mm.models.objective.refining import _shaken_boxes, augment, refiner_losses
from dbnet_mm.models.regions.refiner import box_sides
from dbnet_mm.models.structures import PhraseBatch, Regions, Truths


def test_augmented_moves_still_lead_to_the_object():
    torch.manual_seed(0)
    crops = torch.zeros(1, 64, 3, 10, 10)
    crops[..., 1:8, 3:6] = 1  # the box is the whole crop, and the object (3, 1, 6, 8)
    crops, moves = augment(crops, torch.tensor([0.3, 0.1, -0.4, -0.2]).expand(1, 64, 4))
    objects = set()
    for crop, move in zip(crops[0], moves[0], strict=True):
        ys, xs = crop[0].nonzero().T.tolist()
        found = min(xs), min(ys), max(xs) + 1, max(ys) + 1
        assert (10 * move + torch.tensor([0, 0, 10, 10])).round().tolist() == list(found)
        objects.add(found)
    assert len(objects) == 8  # every turn, and its mirror image


def test_shaken_boxes_favour_the_rare_phrase_and_are_never_crowds_or_padding():
    torch.manual_seed(0)
    boxes = torch.tensor([[10.0 * n, 0, 10 * n + 8, 5] for n in range(7)]).expand(2, 7, 4)
    valid = torch.tensor([[True] * 6 + [False], [False] * 7])
    phrases, crowd = torch.tensor([0, 0, 0, 0, 1, 1, 1]).expand(2, 7), torch.arange(7) == 5
    shaken, moves = _shaken_boxes(Truths(boxes, valid, phrases, crowd.expand(2, 7)), 3000)
    assert shaken.valid[0].all() and not shaken.valid[1].any()
    restored = (shaken.xyxy + moves * box_sides(shaken.xyxy))[0]
    drawn = (restored[:, 0] / 10).round().long()
    torch.testing.assert_close(restored, boxes[0, drawn], atol=1e-4, rtol=0)
    # Each of four has the odds 1 / sqrt(4), and the one of its kind has 1.
    shares = drawn.bincount() / 3000
    torch.testing.assert_close(shares, torch.tensor([1, 1, 1, 1, 2]) / 6, atol=0.03, rtol=0)


def test_a_refiner_learns_where_a_square_ends_and_what_is_none():
    torch.manual_seed(0)
    photo = torch.zeros(3, 64, 64, dtype=torch.uint8)
    photo[:, 16:40, 8:40] = 255
    square, loose, dark = torch.tensor([[8.0, 16, 40, 40], [4, 19, 43, 42], [48, 48, 60, 60]])
    yes, sizes = torch.ones(1, 1, dtype=torch.bool), torch.tensor([[64.0, 64]])
    truths = Truths(square[None, None], yes, torch.zeros(1, 1, dtype=torch.long), ~yes)
    regions, phrases = Regions.of_one(dark[None], torch.zeros(1, 1)), PhraseBatch(["a"], yes, ~yes)
    refiner = PixelRefiner(None, 1, 64, 32, training_crops=5, out_channels=1)
    optimizer, assigner = (
        torch.optim.Adam(refiner.parameters(), 5e-3),
        RegionTextAssigner(prune=False),
    )
    for _ in range(50):
        given = [photo], sizes, regions, torch.ones(1, 1), truths, phrases
        optimizer.zero_grad()
        sum(refiner_losses(refiner, assigner, *given).values()).backward()
        optimizer.step()
    moves, channels = refiner(refiner.crops([photo], torch.stack([loose, dark])[None] / 64))
    torch.testing.assert_close(loose + moves[0, 0] * box_sides(loose), square, atol=1.5, rtol=0)
    assert channels[0, 0] > channels[0, 1] + 1
