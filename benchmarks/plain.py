"""The baselines: DBNet in plain PyTorch, and the least that a ``transformers`` script needs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms, roi_pool

from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.postprocessing import PAPER_NMS_IOU
from dbnet_mm.models.structures import Classifiers


class PlainDBNet:
    """The same layers in eager float32, one image a call and one NMS call a phrase."""

    def __init__(self, detector: DBNetDetector) -> None:
        self.model = detector.eval()

    @torch.no_grad()
    def classifiers(self, phrases: Sequence[str]) -> Classifiers:
        encoder = self.model.text_encoder
        return self.model.head(encoder(encoder.tokenize(phrases).to(self.model.device)))

    @torch.no_grad()
    def logits(self, image: np.ndarray, boxes: np.ndarray, classifiers: Classifiers) -> Tensor:
        device, backbone = self.model.device, self.model.region_pathway.backbone
        batch = self.model.preprocessing([torch.from_numpy(image).to(device).permute(2, 0, 1)])
        rois = torch.from_numpy(boxes).to(device) * batch.scales[0]
        rois[:, 2:] -= 1
        features = backbone.top(roi_pool(backbone(batch.pixels)[0], [rois], 7, 1 / 16))
        return classifiers.weights @ features.T + classifiers.biases[:, None]

    def detect(
        self, image: np.ndarray, boxes: np.ndarray, classifiers: Classifiers, top_k: int | None
    ) -> list[Tensor]:
        """For each phrase, the indices of its boxes."""
        regions = torch.from_numpy(boxes).to(self.model.device)
        return [
            nms(regions, row, PAPER_NMS_IOU)[:top_k]
            for row in self.logits(image, boxes, classifiers)
        ]


MINIMAL_SCRIPT = """
import sys, torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor
processor = OwlViTProcessor.from_pretrained(sys.argv[1])
model = OwlViTForObjectDetection.from_pretrained(sys.argv[1])
image = Image.open(sys.argv[2])
with torch.no_grad():
    outputs = model(**processor(text=[["a dog"]], images=image, return_tensors="pt"))
print(processor.post_process_grounded_object_detection(outputs, 0.1, [image.size[::-1]]))
"""
