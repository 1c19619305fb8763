"""The training runs behind paper_claims.py. Each keeps its result, and continues if it was stopped.

A proposal network is trained on a frozen ResNet-18, and every photo is encoded once. All models
then train and test on those boxes, and all but the fine-tuned one on those features.
"""

import pickle
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS, HOOKS, METRICS
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from resampling import resampled_figures, resamples

from dbnet_mm.apis.config import load_config, with_data, with_settings
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.testing import run_test
from dbnet_mm.apis.training import train
from dbnet_mm.data.region_store import RegionStore
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.evaluation.matching import Matches
from dbnet_mm.evaluation.metric import PhraseMetric
from dbnet_mm.models import DBNetDetector, RegionTextSampler
from dbnet_mm.ops.boxes import pad_boxes
from dbnet_mm.storage.model_folder import open_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file, read_json, write_json

DBNET, DENSECAP, SCRC = (f"{name}_r18_cpu_flickr" for name in ("dbnet", "densecap", "scrc"))
_SHARD = 128  # photos in a file of encoded regions
_VALIDATIONS = 5
_RESAMPLES = 1000
_TRIAL_STEPS = 60
_LEAST_SCORE = 1e-7  # stands in for a score that the metric has rounded to 0
KEEP_LAST = {"default_hooks.model_folder.keep_best": False}
_UNVALIDATED = KEEP_LAST | {"val_dataloader": None}


@dataclass(frozen=True)
class Sizes:
    photos: int  # to train on
    steps: int  # of each DBNet; the baselines get its CPU time
    proposal_steps: int
    finetune_steps: int


def remembered(path: Path, work: Callable[[], Any]) -> Any:
    """What ``work`` returns, from a JSON file if it has been done before."""
    if not path.exists():
        write_json(path, work(), indent=None)
    return read_json(path)


def encoded_photos(folder: Path, split: str) -> Iterator[dict]:
    for path in sorted(folder.glob(f"{split}_*.pth")):
        yield from torch.load(path, weights_only=True)


@cache
def _shared_store(folder: Path, split: str, channels: int) -> RegionStore:
    store = RegionStore(channels, str(folder))
    for index, photo in enumerate(encoded_photos(folder, split)):
        store.put(index, photo["shape"], photo["boxes"], photo["features"][:, :channels])
    return store


@HOOKS.register_module()
class Probe(Hook):
    """Hands a frozen model the regions encoded in ``folder``, and times the model on the CPU."""

    priority = "HIGHEST"
    seconds: list[float] = []  # of the latest run: each training step's, or each test batch's

    def __init__(self, folder: str) -> None:
        self.folder, self._began = Path(folder), 0.0
        Probe.seconds = []

    def _share(self, runner: Runner, *loops: Any) -> None:
        if "region_pathway" in runner.model.frozen:
            channels = runner.model.region_pathway.out_channels
            for dataset in (loop.dataloader.dataset for loop in loops if loop):
                dataset.stored_regions = _shared_store(self.folder, dataset.split, channels)

    def _start(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.process_time()

    def _stop(self, *args: Any, **kwargs: Any) -> None:
        Probe.seconds.append(time.process_time() - self._began)

    before_train_iter, after_train_iter = _start, _stop

    def before_train(self, runner: Runner) -> None:
        self._share(runner, runner.train_loop, runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        self._share(runner, runner.test_loop)
        runner.model.register_forward_pre_hook(self._start)
        runner.model.register_forward_hook(self._stop)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"]["cpu_seconds"] = Probe.seconds

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        Probe.seconds = checkpoint["meta"].get("cpu_seconds", [])


@METRICS.register_module()
class MatchKeepingMetric(PhraseMetric):
    """Leaves the latest test's matches, and each photo's phrases, for the resampling."""

    matches: list[Matches] = []
    phrases: list[list[str]] = []

    def __init__(self) -> None:
        super().__init__()
        MatchKeepingMetric.matches, MatchKeepingMetric.phrases = [], []

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        super().process(data_batch, data_samples)
        self.matches.extend(self.results[-len(data_samples) :])
        self.phrases.extend(sample["text"] for sample in data_samples)


def summed_scores(image: Matches, phrases: list[str], captioner: DBNetDetector) -> Matches:
    """From per-word scores to summed log-likelihoods. A phrase's own boxes keep their order."""
    words = captioner.head.scored_lengths(captioner.encode_phrases(phrases)).numpy()
    per_word = np.log(image.scores.clip(min=_LEAST_SCORE))
    return image._replace(scores=per_word * words.repeat(image.lengths).astype(np.float32))


@torch.no_grad()
def _encode(model: DBNetDetector, dataset: Any, index: int, sampler: RegionTextSampler) -> dict:
    """A photo's proposals and, for training, its annotated boxes, all in one pass."""
    began = time.process_time()
    image = torch.from_numpy(dataset.load_image(index)).permute(2, 0, 1)
    shape = tuple(image.shape[1:])
    if dataset.split == "train":
        annotated = torch.tensor(dataset.annotations(index, shape)["gt_bboxes"]).unique(dim=0)
        batch = model.preprocessing([image])
        truths = batch.to_resized(pad_boxes([annotated]))
        regions, _ = model.region_pathway.training_regions(batch, None, truths, sampler)
        regions = regions._replace(boxes=batch.to_original(regions.boxes))
    else:
        annotated, regions = (), model.encode_regions([image])
    boxes = regions.boxes[regions.valid]
    path = Path(dataset.table.image_paths[dataset.images[index]])
    return {
        "name": f"{path.parent.name}/{path.name}",
        "shape": shape,
        "boxes": boxes,
        "features": regions.features[regions.valid].half(),
        "proposals": len(boxes) - len(annotated),
        "seconds": time.process_time() - began,
    }


class Experiment:
    """All runs of one size, in ``folder``. The source's val photos are used only to test."""

    def __init__(self, source: Path, folder: Path, sizes: Sizes) -> None:
        self.source, self.folder, self.sizes = source, folder, sizes
        self._regions = folder / "regions"
        self.splits = remembered(folder / "splits.json", self._choose_photos)

    def _choose_photos(self) -> dict[str, list[int]]:
        """Some training photos are held out, on which each run chooses its best checkpoint."""
        table = open_table(str(self.source))
        pool, test = (table.split_images(split) for split in ("train", "val"))
        pool = np.random.default_rng(0).permutation(pool[table.image_readable[pool]])
        if len(pool) < len(test) + self.sizes.photos:
            raise InputError(f"{self.source} allows --photos {len(pool) - len(test)} at most.")
        held_out, training = pool[: len(test)], pool[len(test) :][: self.sizes.photos]
        chosen = {"train": training, "val": held_out, "test": test}
        return {split: table.image_ids[images].tolist() for split, images in chosen.items()}

    def _config(self, base: str, name: str, steps: int, settings: dict[str, Any]) -> Config:
        data = DataOptions(str(self.source), split_file=str(self.folder / "splits.json"))
        common = {
            "work_dir": str(self.folder / name),
            "log_level": "ERROR",
            "model.precision": "fp32",
            "train_cfg.max_iters": steps,
            "train_cfg.val_interval": -(-steps // _VALIDATIONS),
            "val_dataloader.dataset.level": 1,
            "default_hooks.checkpoint": {
                "interval": -(-steps // _VALIDATIONS),
                "max_keep_ckpts": 1,
            },
            "default_hooks.model_folder.keep_best": True,
        }
        common |= {f"{loop}_dataloader.num_workers": 0 for loop in ("train", "val", "test")}
        return with_settings(with_settings(with_data(load_config(base), data), common), settings)

    # The shared regions

    @cached_property
    def _encoder(self) -> DBNetDetector:
        """SCRC's pathway, whose first channels are the others'. Only its RPN has been trained."""
        settings = {
            "model.frozen": ["region_pathway.backbone", "head"],
            "model.head.channels": 1,
            "model.train_cfg.sampler": {"num_top": 1, "num_random": 0, "add_annotated": False},
            "optim_wrapper.optimizer.rest.lr": 2e-3,
        }
        cfg = self._config(SCRC, "proposals", self.sizes.proposal_steps, settings | _UNVALIDATED)
        if not (self.folder / "proposals" / "model").is_dir():
            print("Training the proposal network", flush=True)
            train(cfg, resume="auto")
        return open_model(cfg.work_dir).build().for_inference()

    def _encode_split(self, split: str) -> None:
        cfg = self._config(DBNET, "", 1, {"train_dataloader.dataset.split": split})
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
        sampler = cfg.model.train_cfg.sampler
        sampler = RegionTextSampler(sampler.num_top, sampler.num_random)
        for first in range(0, len(dataset), _SHARD):
            if not (path := self._regions / f"{split}_{first:08}.pth").exists():
                model, indices = self._encoder, range(len(dataset))[first : first + _SHARD]
                print(f"Encoding {split} photos: {first:,} of {len(dataset):,}", flush=True)
                torch.manual_seed(first)
                with atomic_file(path) as draft:
                    torch.save([_encode(model, dataset, i, sampler) for i in indices], draft)

    @cached_property
    def _proposal_file(self) -> str:
        """In mmdet's format, so that the fine-tuned model gets the same boxes as the rest."""
        proposals = {}
        for split in self.splits:
            self._encode_split(split)
            for photo in encoded_photos(self._regions, split):
                proposals[photo["name"]] = {"bboxes": photo["boxes"][: photo["proposals"]].numpy()}
        with atomic_file(self.folder / "proposals.pkl") as draft:
            draft.write_bytes(pickle.dumps(proposals))
        return str(self.folder / "proposals.pkl")

    def encoding_seconds(self) -> float:
        """The CPU time of a test photo's proposals and their features."""
        return statistics.fmean(photo["seconds"] for photo in encoded_photos(self._regions, "test"))

    # One model

    def _model_config(self, base: str, name: str, steps: int, settings: dict[str, Any]) -> Config:
        shared = {"model.region_pathway.rpn": None, "model.frozen": ["region_pathway"]}
        cfg = self._config(base, name, steps, shared | settings)
        # A training photo's stored proposals are a draw of the sampler's already.
        sampler = cfg.model.train_cfg.sampler
        sampler.update(num_top=sampler.num_top + sampler.num_random, num_random=0)
        probe = {"type": Probe.__name__, "folder": str(self._regions)}
        cfg.custom_hooks = [*cfg.get("custom_hooks", []), probe]
        return with_data(cfg, DataOptions(proposals=self._proposal_file))

    def steps_within(self, base: str, seconds: float) -> int:
        """How many steps of a config take that much CPU time, by a short trial."""

        def trial() -> int:
            steps = min(_TRIAL_STEPS, self.sizes.steps)
            cfg = self._model_config(base, "trial", steps, _UNVALIDATED)
            train(cfg)
            shutil.rmtree(cfg.work_dir)
            return max(round(seconds / statistics.fmean(Probe.seconds[steps // 4 :])), 1)

        return remembered(self.folder / f"{base}.steps.json", trial)

    def _train(self, base: str, name: str, steps: int, settings: dict[str, Any]) -> dict:
        cfg = self._model_config(base, name, steps, settings)
        print(f"Training {name} for {steps:,} steps", flush=True)
        train(cfg, resume="auto")
        kept = read_json(self.folder / name / "validation.json")["kept"]
        return {"steps": steps, "kept_step": int(kept), "train_seconds": sum(Probe.seconds)}

    def _test(self, base: str, name: str, settings: dict[str, Any]) -> dict:
        settings = settings | {"test_evaluator.type": MatchKeepingMetric.__name__}
        cfg = self._model_config(base, name, 1, settings)
        print(f"Testing {name}", flush=True)
        run_test(cfg, cfg.work_dir)
        images = MatchKeepingMetric.matches
        weights = resamples(len(images), _RESAMPLES)
        result = {"test_seconds": sum(Probe.seconds) / len(images)}
        result["figures"] = resampled_figures(images, weights)
        if base != DBNET:
            model = open_model(cfg.work_dir).build()
            photos = zip(images, MatchKeepingMetric.phrases, strict=True)
            summed = [summed_scores(image, phrases, model) for image, phrases in photos]
            result["summed_figures"] = resampled_figures(summed, weights)
        return result

    def run(self, base: str, name: str, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
        """Train and test the config ``base``, with ``settings``, in the subfolder ``name``."""
        folder = self.folder / name
        trained = remembered(folder / "cost.json", lambda: self._train(base, name, steps, settings))
        return trained | remembered(folder / "test.json", lambda: self._test(base, name, settings))
