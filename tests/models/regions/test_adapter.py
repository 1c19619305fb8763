import torch

from dbnet_mm.models import RegionAdapter
from dbnet_mm.models.regions.store import PhotoStore
from dbnet_mm.models.structures import Regions

BOXES = torch.tensor([[0.0, 0, 10, 20], [50, 50, 100, 90]])
REGIONS, SIZES = Regions.of_one(BOXES, torch.tensor([[0.0], [1]])), torch.tensor([[100.0, 100]])


@torch.no_grad()
def test_only_taught_objects_move_and_go_first():
    adapter = RegionAdapter(1, hidden_channels=1, out_channels=2).eval()
    adapter.gain[0] = 1
    adapter.hidden.weight.fill_(10), adapter.hidden.bias.zero_()
    adapter.objectness.weight.fill_(4), adapter.objectness.bias.fill_(-20)
    adapter.box_head.bias[:] = torch.tensor([1.0, 0, 1, -1])  # tenths of the box
    adapted = adapter(REGIONS, SIZES)
    torch.testing.assert_close(
        adapted.boxes[0], torch.tensor([[55.0, 50, 100, 86], [0, 0, 10, 20]])
    )
    assert adapted.features[0, :, 0].tolist() == [1, 0]
    assert torch.equal(adapter(REGIONS, SIZES, keep_boxes=True).boxes[0], BOXES)


def test_a_photo_is_encoded_once_for_each_model():
    encoded = []

    def encode(images):
        encoded.extend(int(image.max()) for image in images)
        return Regions(*(column.repeat_interleave(len(images), 0) for column in REGIONS))

    black, grey = torch.zeros(3, 4, 6, dtype=torch.uint8), torch.ones(3, 4, 6, dtype=torch.uint8)
    for key, images in (("a", [black, black]), ("a", [grey, black]), ("b", [black])):
        regions = PhotoStore(key).get(images, encode, torch.device("cpu"))
        torch.testing.assert_close(regions.of_image(len(images) - 1), REGIONS)
    assert encoded == [0, 1, 0]
