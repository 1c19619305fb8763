"""Everything that needs a GPU, in under ten minutes. It prints the table of docs/gpu.md.

python benchmarks/gpu_check.py

It makes its own data and weights, and downloads nothing. Without a GPU it rehearses on the CPU, at
a size at which the timings mean nothing. The exit status is 1 if a check fails or a cell is empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import torch
from common import machine, print_table

COLUMNS = "Default", "`--compile`", "Baseline"
# Each row's part, title and target, and the columns that it fills.
ROWS = {
    "tests": ("tests", "`tests/gpu`: the CPU's results, and at most 4 waits", "pass", [0]),
    "demo": ("demo", "`dbnet-mm demo`: recall@1 after 700 steps", "95%", [0]),
    "vgg_fp32": ("vgg", "VGG-16 in float32: scores against the CPU's", "within 0.001", [0, 1]),
    "vgg_auto": ("vgg", "The same in the default precision", "within 0.05", [0, 1]),
    "vgg": ("vgg", "VGG-16, 500 given boxes, 775 phrases, an image", "1.5 ms", [0, 1, 2]),
    "test": ("vgg", "`test`, VGG-16 with RPN, images/s", "150", [0, 1]),
    "train": ("vgg", "`train`, VGG-16 in phase 2, batch 16, images/s", "250", [0, 1, 2]),
    "owl_fp32": ("owlvit", "OWL-ViT in float32: scores against the CPU's", "within 0.001", [0, 1]),
    "owl_auto": ("owlvit", "The same in the default precision", "within 0.05", [0, 1]),
    "owl_1": ("owlvit", "OWL-ViT, one phrase, an image", "a third of the baseline", [0, 1, 2]),
    "owl_775": ("owlvit", "OWL-ViT, 775 phrases, an image", "a third of the baseline", [0, 1, 2]),
    "detect": ("owlvit", "`detect`, OWL-ViT, JPEG files, images/s", "", [0, 1]),
}
# The parts of a stage run side by side, and are stopped when the run is so many seconds old.
STAGES = (("tests", "demo"), 220), (("owlvit",), 370), (("vgg",), 580)
_REHEARSAL_PATIENCE = 5  # times as long
_MISSING, _FAILED = "not measured", "FAILED"
_LOG_LINES = 40


def start(part: str, folder: Path, backend: str) -> subprocess.Popen:
    """In a process of its own, so that a CUDA error or a slow compiler costs only its own rows."""
    (folder / part).mkdir()
    command = [sys.executable, Path(__file__).resolve().with_name("gpu_parts.py"), part, backend]
    environment = os.environ | {"DBNET_MM_CACHE": str(folder / part / "cache")}
    with (folder / part / "log.txt").open("w") as log:
        return subprocess.Popen(
            command,
            cwd=folder / part,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def run_stage(parts: list[str], folder: Path, backend: str, deadline: float) -> bool:
    """Whether all of the parts ended well. The end of any other's log is printed."""
    processes = {part: start(part, folder, backend) for part in parts}
    try:
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        codes = {part: process.poll() for part, process in processes.items()}
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)  # with its loaders and compilers
            process.wait()
    for part, code in codes.items():
        if code != 0:
            lines = (folder / part / "log.txt").read_text(errors="replace").splitlines()
            fate = "ran out of time" if code is None else "failed"
            print(f"{part} {fate}:", *lines[-_LOG_LINES:], sep="\n  ", file=sys.stderr)
    return all(code == 0 for code in codes.values())


def table_rows(folder: Path, parts: list[str]) -> list[list[str]]:
    """The cells that the parts have written, even those that were stopped."""
    cells = {}
    for file in folder.glob("*/cells.jsonl"):
        for row, column, text, is_good in map(json.loads, file.read_text().splitlines()):
            cells[row, column] = text if is_good else f"{_FAILED}: {text}"
    return [
        [title, *(cells.get((row, n), _MISSING) if n in filled else "" for n in range(3)), target]
        for row, (part, title, target, filled) in ROWS.items()
        if part in parts
    ]


def main() -> int:
    every_part = [part for parts, _ in STAGES for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=every_part, default=every_part)
    parser.add_argument("--backend", help="of torch.compile; default: inductor, or aot_eager")
    args, has_gpu, began = parser.parse_args(), torch.cuda.is_available(), time.monotonic()
    backend = args.backend or ("inductor" if has_gpu else "aot_eager")
    where = torch.cuda.get_device_name() if has_gpu else "No GPU, so a rehearsal at a small size"
    print(f"{where}; {machine()}; torch {torch.__version__}", flush=True)

    is_good = True
    with tempfile.TemporaryDirectory() as folder:
        for parts, seconds in STAGES:
            if chosen := [part for part in parts if part in args.only]:
                print(f"Running {' and '.join(chosen)}", file=sys.stderr, flush=True)
                deadline = began + seconds * (1 if has_gpu else _REHEARSAL_PATIENCE)
                is_good &= run_stage(chosen, Path(folder), backend, deadline)
        rows = table_rows(Path(folder), args.only)
    print_table(["Work", *COLUMNS, "Target"], rows)
    is_good &= not any(cell.startswith((_MISSING, _FAILED)) for row in rows for cell in row)
    print(f"\n{'Passed' if is_good else 'Failed'}, in {time.monotonic() - began:.0f} s.")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
