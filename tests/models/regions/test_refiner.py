import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

from dbnet_mm.models import PixelRefiner, RegionAdapter
from dbnet_mm.models.regions.refiner import cut_crops
from dbnet_mm.models.structures import Regions
from dbnet_mm.utils.errors import InputError

SMALL = {"pretrained": None, "stages": 1, "photo_side": 32, "crop_side": 32}


def test_a_crop_has_a_margin_and_is_black_outside_the_photo():
    y, x = torch.meshgrid(torch.arange(50.0), torch.arange(100.0), indexing="ij")
    pixels = torch.stack([x + 0.5, y + 0.5, torch.ones_like(x)])[None]  # each says where it is
    boxes = torch.tensor([[[0.2, 0.4, 0.7, 0.6], [0, 0, 1, 1]]])
    inner, whole = cut_crops(pixels, boxes, 4)[0]
    # x from 20 to 70 and y from 20 to 30, with 0.3 of that around: 5 to 85, and 17 to 33.
    assert inner[0, 0].tolist() == pytest.approx([15, 35, 55, 75])
    assert inner[1, :, 0].tolist() == pytest.approx([19, 23, 27, 31])
    assert whole[2].sum(0).tolist() == pytest.approx([0, 2, 2, 0])


def test_a_photo_is_read_alike_whether_it_was_shrunk_before():
    refiner, photo = PixelRefiner(**SMALL), torch.randint(256, (3, 45, 70), dtype=torch.uint8)
    shrunk = refiner.shrink(photo)
    assert torch.equal(refiner.shrink(shrunk.byte()), shrunk)


@torch.no_grad()
def test_boxes_that_it_does_not_see_stay_and_get_the_last_seen_channels(monkeypatch):
    refiner = PixelRefiner(**SMALL, regions=2, out_channels=1, move_share=0.5, score_share=2)
    seen = torch.tensor([[[0.1] * 4, [0.2] * 4]]), torch.tensor([[[5.0], [3]]])
    monkeypatch.setattr(refiner, "forward", lambda crops: seen)
    photo, boxes = torch.zeros(3, 8, 8, dtype=torch.uint8), torch.rand(1, 3, 4)
    moves, channels = refiner.look([photo], boxes, torch.tensor([[0.5, 0.1, 0.9]]))
    assert moves[0, :, 0].tolist() == pytest.approx([0.1, 0, 0.05])
    assert channels.flatten().tolist() == [6, 6, 10]


@torch.no_grad()
def test_an_untrained_refiner_moves_nothing_and_describes_given_boxes():
    config = {"type": "PixelRefiner", **SMALL, "out_channels": 3}
    adapter = RegionAdapter(1, out_channels=2, refiner=config).eval()
    boxes = torch.tensor([[0.0, 0, 10, 20], [50, 50, 100, 90]])
    regions, sizes = Regions.of_one(boxes, torch.zeros(2, 1)), torch.tensor([[100.0, 100]])
    photos = [torch.randint(256, (3, 100, 100), dtype=torch.uint8)]
    own, given = (adapter(regions, sizes, keep, photos) for keep in (False, True))
    assert own.features.shape == (1, 2, 1 + 3 + 2) and own.features[..., 1:4].all()
    torch.testing.assert_close(own, given)


def test_it_starts_from_the_first_stages_of_a_whole_resnet():
    published = resnet18().state_dict()
    save_file(published, "resnet.safetensors")
    refiner = PixelRefiner("resnet.safetensors")
    refiner.init_weights()
    assert torch.equal(refiner.trunk.layer2[1].conv2.weight, published["layer2.1.conv2.weight"])
    assert not any("layer3" in name for name in refiner.state_dict())
    with pytest.raises(InputError, match="1 to 3 stages"):
        PixelRefiner(stages=4)
