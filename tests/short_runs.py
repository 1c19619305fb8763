"""Training runs of a few steps on the demo's small model, and what they leave behind."""

import json
from pathlib import Path

import torch
from helpers import options, run, save_image, write
from safetensors.torch import load_file

SHORT = """
_base_ = '{{$DBNET_MM_CONFIGS:configs}}/dbnet_demo.py'
model = dict(precision='fp32')
train_cfg = dict(max_iters=4, val_interval=100)
train_dataloader = dict(batch_size=2)
default_hooks = dict(logger=dict(interval=1))
"""
NO_VALIDATION = {"val_dataloader": None}


def config(text="", name="exp.py"):
    """A config file that adds ``text`` to the short run's."""
    write(Path("short.py"), SHORT)
    return write(Path(name), f"_base_ = 'short.py'\n{text}")


def train(data, *flags, text="", folder="run", **settings):
    flags = *flags, *(options(**settings) if settings else ())
    return run("train", config(text), "--data", data, "--work-dir", folder, *flags)


def measure(model, data, *flags):
    assert run("test", config(), model, "--data", data, "--json", "m.json", *flags) == 0
    return json.loads(Path("m.json").read_text())


def logged(key, folder="run"):
    """One scalar of the training log, by step."""
    files = sorted(Path(folder).glob("*/vis_data/scalars.json"))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return {line["step"]: line[key] for line in lines if key in line}


def weights(folder="run"):
    return load_file(Path(folder, "model/model.safetensors"))


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def card(folder="run"):
    return json.loads(Path(folder, "model/model.json").read_text())


def outputs(folder="run"):
    """The content of a work folder, less the logs."""
    files = [*Path(folder).glob("[!.]*"), *Path(folder).glob("model/*")]
    return {file: file.read_bytes() for file in files if file.is_file()}


def write_odvg(path, photos, width=64):
    """Each photo is a list of (phrase, box). Photo n has noise, and is ``width + n`` wide."""
    lines = []
    for number, regions in enumerate(photos):
        image = save_image(path.with_name(f"{path.stem}{number}.jpg"), width + number)
        grounding = {"regions": [{"phrase": phrase, "bbox": box} for phrase, box in regions]}
        lines.append(json.dumps({"filename": image.name, "grounding": grounding}))
    return write(path, "\n".join(lines))
