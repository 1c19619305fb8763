import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, write


def test_mim_finds_the_tools_and_configs_of_an_editable_install(tmp_path):
    for name in ("configs", "tools"):
        shutil.copytree(ROOT / name, name)
    packages = tmp_path / ".venv/lib/python3.11/site-packages"
    top_level = write(packages / "dbnet_mm-0.1.0.dist-info/top_level.txt", "dbnet_mm\n")
    for _ in range(2):  # every install runs it again
        subprocess.run(["make", "-f", ROOT / "Makefile", "link-mim"], check=True)

    home = packages / top_level.read_text().split("\n")[0] / ".mim"  # as mim finds it
    assert [file.name for file in home.glob("configs/**/dbnet_demo.py")] == ["dbnet_demo.py"]
    assert not Path("configs/configs").exists()
    usage = subprocess.check_output([sys.executable, home / "tools/train.py", "-h"], text=True)
    assert "--launcher" in usage and "--gpus" not in usage  # or mim would pass it
