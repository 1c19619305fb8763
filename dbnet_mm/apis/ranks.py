"""Starting process groups."""

import os

import torch
from mmengine.dist import get_rank, init_dist, is_distributed


def join_ranks(launcher: str, dist_cfg: dict) -> None:
    """Start the process group. mmengine would do it too, but only on GPUs."""
    if launcher == "none" or is_distributed():
        return
    if torch.cuda.is_available():
        init_dist(launcher, **dist_cfg)
        return
    if launcher == "slurm":
        for ours, theirs in (
            ("RANK", "PROCID"),
            ("WORLD_SIZE", "NTASKS"),
            ("LOCAL_RANK", "LOCALID"),
        ):
            os.environ.setdefault(ours, os.environ[f"SLURM_{theirs}"])
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "29500")
    torch.distributed.init_process_group("gloo")


def join_torchrun() -> int:
    """Under torchrun, take this rank's GPU and join a gloo group. Returns the rank."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_distributed():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("gloo")
    return get_rank()
