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
_RIDGE = 0.1
_GAIN = 1.5  # regression shrinks toward the mean, which would lower every mapped phrase's scores
# Evidence that the target reads a phrase: typically 1.6 for English, and 0.1 for Chinese.
_TRUST_FROM, _TRUST_FULLY = 0.85, 1.3


def _identity_of(towers: Sequence[TextTower]) -> Tensor:
    digest = hashlib.sha256(b"".join(tower.config_file for tower in towers)).digest()
    return torch.tensor(list(digest), dtype=torch.uint8)


def fit_bridge(
    targets: Tensor, sources: Tensor, is_native: Tensor, towers: Sequence[TextTower]
) -> bytes:
    """The content of a bridge's file, by ridge regression.

    Args:
        targets: (T, E), the target tower's vectors of the phrases in its own language.
        sources: (T, S), the source tower's vectors of the phrases in any language.
        is_native: (T,), whether those two are the same phrase. The map learns to tell that too.
        towers: the target and the source.
    """
    centre = targets.mean(0)
    wanted = torch.column_stack([targets - centre, is_native.float()])
    x = (sources - sources.mean(0)).double()
    gram = x.T @ x + _RIDGE * torch.eye(x.shape[1])
    weight = torch.linalg.solve(gram, x.T @ wanted.double()).half().contiguous()
    bias = wanted.mean(0) - sources.mean(0) @ weight.float()
    return save({"weight": weight, "bias": bias, "centre": centre, "towers": _identity_of(towers)})


class TextBridge(nn.Module):
    """Keeps the target tower's own vector where it can read the phrase, and else takes the map's.

    It can read a phrase that seems to be in its language, and on which it agrees with the map.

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
        predicted = source @ self.weight + self.bias
        direction, is_native = predicted[:, :-1], predicted[:, -1]
        evidence = is_native + F.cosine_similarity(own - self.centre, direction)
        trust = ((evidence - _TRUST_FROM) / (_TRUST_FULLY - _TRUST_FROM)).clamp(0, 1)
        mapped = F.normalize(self.centre + _GAIN * direction, dim=1)
        return F.normalize(mapped.lerp(own, trust[:, None]), dim=1)
