"""The baselines: DBNet in plain PyTorch, and OWL-ViT as ``transformers`` documents it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms, roi_pool

from dbnet_mm.models import DBNetDetector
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
        return [nms(regions, row, 0.3)[:top_k] for row in self.logits(image, boxes, classifiers)]


class TransformersOwlViT:
    """The processor, the model and its post-processing, on a batch of images."""

    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import OwlViTForObjectDetection, OwlViTProcessor

        self.processor = OwlViTProcessor.from_pretrained(folder)
        self.model = OwlViTForObjectDetection.from_pretrained(folder, dtype=dtype).to(device)

    @torch.no_grad()
    def outputs(self, images: list[np.ndarray], phrases: list[str]) -> Any:
        inputs = self.processor(text=[phrases] * len(images), images=images, return_tensors="pt")
        return self.model(**inputs.to(self.model.device))

    def detect(self, images: list[np.ndarray], phrases: list[str], threshold: float) -> list[dict]:
        sizes = [image.shape[:2] for image in images]
        outputs = self.outputs(images, phrases)
        return self.processor.post_process_grounded_object_detection(outputs, threshold, sizes)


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
