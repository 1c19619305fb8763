"""Precomputed proposals: a folder of EdgeBox ``.mat`` files, or an mmdet proposal file."""

from pathlib import Path

import numpy as np

from dbnet_mm.utils.array_pickle import unpickle_arrays
from dbnet_mm.utils.errors import InputError


def _best_first(boxes: np.ndarray, scores: np.ndarray | None, place: str) -> np.ndarray:
    if boxes.size == 0:
        return np.zeros((0, 4), np.float32)
    if boxes.ndim != 2 or boxes.shape[1] < 4 or not np.isfinite(boxes).all():
        raise InputError(f"{place}: expected finite boxes of shape (N, 4), found {boxes.shape}.")
    if scores is None and boxes.shape[1] > 4:
        scores = boxes[:, 4]
    if scores is not None:
        if np.size(scores) != len(boxes):
            raise InputError(f"{place}: {len(boxes)} boxes but {np.size(scores)} scores.")
        boxes = boxes[np.argsort(-np.ravel(scores).astype(float), kind="stable")]
    return boxes[:, :4].astype(np.float32)


def read_edgeboxes(path: Path) -> np.ndarray:
    """Boxes (N, 4), best first, from rows of x, y, width, height whose first pixel is 1."""
    from scipy.io import loadmat

    try:
        variables = {k: v for k, v in loadmat(path).items() if not k.startswith("__")}
    except Exception as error:  # damaged files fail in any way
        raise InputError(f"{path}: not a MATLAB file of version 7 or below ({error})") from None
    name = next((n for n in ("bbs", "boxes") if n in variables), None)
    if name is None and len(variables) != 1:
        raise InputError(f"{path}: expected a variable 'bbs' or 'boxes', found {list(variables)}.")
    rows = variables[name or next(iter(variables))]
    if rows.dtype.kind not in "iuf":
        raise InputError(f"{path}: the boxes are not a matrix of numbers.")
    boxes = _best_first(rows, variables.get("box_scores"), str(path))
    boxes[:, :2] -= 1
    boxes[:, 2:] += boxes[:, :2]
    return boxes


class ProposalStore:
    """Gives each image's proposals, best first, in its own pixels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_name: dict | None = None
        if path.is_file():
            with path.open("rb") as stream:
                self._by_name = unpickle_arrays(stream, path)
            if not isinstance(self._by_name, dict):
                raise InputError(f"{path}: expected a dictionary from image names to proposals.")
        elif not path.is_dir():
            raise InputError(
                f"The proposals {path} do not exist. Name a folder of <image id>.mat files or an "
                "mmdet proposal file with --proposals. The authors' EdgeBoxes are in "
                "http://www.ytzhang.net/files/dbnet/data/vg-v1-edgebox.tar.gz"
            )

    def _key(self, image_id: int, image: Path) -> str:
        return f"{image_id}.mat" if self._by_name is None else f"{image.parent.name}/{image.name}"

    def require(self, image_ids: list[int], images: list[str]) -> None:
        """Stop before a run that would reach an image without proposals."""
        known = {f.name for f in self.path.iterdir()} if self._by_name is None else self._by_name
        keys = map(self._key, image_ids, map(Path, images))
        if missing := [key for key in keys if key not in known]:
            raise InputError(
                f"{self.path} has no proposals for {len(missing):,} images: "
                + ", ".join(missing[:10])
            )

    def get(self, image_id: int, image: str) -> np.ndarray:
        key = self._key(image_id, Path(image))
        if self._by_name is None:
            return read_edgeboxes(self.path / key)
        entry = self._by_name[key]
        if not isinstance(entry, dict) or "bboxes" not in entry:
            raise InputError(f"{self.path}, {key}: the entry has no 'bboxes'.")
        return _best_first(np.asarray(entry["bboxes"]), entry.get("scores"), f"{self.path}, {key}")
