"""A linear map from one text tower's vectors to another's, fitted on text alone.

OWL-ViT reads a few words of English, and SigLIP 2 long phrases in many languages. The map lets the
second speak for the first. Shapes: T phrases, E channels of the target tower, S of the source.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.pretrained import SHIPPED, TextTower
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import read_tensors

BRIDGE_FILE = "bridge.safetensors"
_TRUST_FROM, _TRUST_FULLY = 0.3, 0.5


def _identity_of(towers: Sequence[TextTower]) -> Tensor:
    digest = hashlib.sha256(b"".join(tower.config_file for tower in towers)).digest()
    return torch.tensor(list(digest), dtype=torch.uint8)


def fit_bridge(
    targets: Tensor, sources: Tensor, towers: Sequence[TextTower], ridge: float = 0.1
) -> bytes:
    """The content of a bridge's file: ridge regression from (T, S) to (T, E)."""
    centre, source_centre = targets.mean(0), sources.mean(0)
    x, y = (sources - source_centre).double(), (targets - centre).double()
    weight = torch.linalg.solve(x.T @ x + ridge * torch.eye(x.shape[1]), x.T @ y).half()
    bias = centre - source_centre @ weight.float()
    tensors = {"weight": weight.contiguous(), "bias": bias, "centre": centre}
    return save(tensors | {"towers": _identity_of(towers)})


class TextBridge(nn.Module):
    """Keeps the target tower's own vector where the map agrees with it, and else takes the map's.

    Args:
        name: of a shipped bridge, or a file that :func:`fit_bridge` made.
        towers: the target and the source, which must be those that it was fitted to.
    """

    weight: Tensor
    bias: Tensor
    centre: Tensor

    def __init__(self, name: str, towers: Sequence[TextTower]) -> None:
        super().__init__()
        is_file = name.endswith(".safetensors")
        self.path = Path(name).expanduser() if is_file else SHIPPED / f"{name}.safetensors"
        tensors = read_tensors(self.path)
        if "towers" not in tensors or not torch.equal(tensors["towers"], _identity_of(towers)):
            raise InputError(
                f"The bridge {name} was not fitted to these text towers. Leave it out, or fit one "
                "with tools/fit_text_tables.py."
            )
        self.file_content = self.path.read_bytes()
        for key in ("weight", "bias", "centre"):
            self.register_buffer(key, tensors[key].float(), persistent=False)

    def forward(self, own: Tensor, source: Tensor) -> Tensor:
        """Unit vectors (T, E), from the target tower's own (T, E) and the source's (T, S)."""
        mapped = F.normalize(source @ self.weight + self.bias, dim=1)
        agreement = F.cosine_similarity(own - self.centre, mapped - self.centre)[:, None]
        trust = ((agreement - _TRUST_FROM) / (_TRUST_FULLY - _TRUST_FROM)).clamp(0, 1)
        return F.normalize(mapped.lerp(own, trust), dim=1)
