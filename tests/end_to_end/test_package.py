"""The package as a whole: its layout, its manual, and how its commands fail."""

import ast
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, limited, options, run, write, write_genome

from dbnet_mm import cli

ORDER = "utils text ops data models storage evaluation visualization engine plugin".split()
ORDER += "inference search apis web cli".split()
LAYERS = {name: height for height, name in enumerate(ORDER, 1)}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_imports_run_one_way():
    for file in ROOT.glob("dbnet_mm/*/**/*.py"):
        own = file.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dbnet_mm."):
                other = node.module.split(".")[1]
                assert other == own or LAYERS.get(other, 0) < LAYERS[own], f"{file}: {other}"


def test_help_imports_nothing_heavy():
    code = "import sys, dbnet_mm.cli; print({'torch', 'numpy', 'mmengine'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_model_index_lists_every_config():
    models = yaml.safe_load((ROOT / "configs/metafile.yml").read_text())["Models"]
    assert {ROOT / model["Config"] for model in models} == set(ROOT.glob("configs/*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_commands_parse_and_its_links_resolve(page):
    text = page.read_text().replace("\\\n", " ")
    for command in re.findall(r"^dbnet-mm (.*)", text, re.M):
        assert cli._parser().parse_args(shlex.split(command, comments=True)).run
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_the_manuals_own_config_and_text_encoder(scenes, two_shapes, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    for name, code in zip(("my_encoder.py", "my_config.py"), blocks, strict=True):
        write(Path(name), code)
    monkeypatch.syspath_prepend(Path.cwd())
    assert run("train", "my_config.py", "--data", scenes, *options(train_cfg__max_iters=3)) == 0
    two_shapes.save("photo.jpg")
    flags = "--text", "a red square", "--top-k", "1", "--model", "work_dirs/my_config"
    command = [sys.executable, "-m", "dbnet_mm", "detect", "photo.jpg", *flags]
    assert "--import" in subprocess.run(command, capture_output=True, text=True).stderr
    assert b"1 found" in subprocess.check_output([*command, "--import", "my_encoder"])


def test_an_ascii_terminal_can_print_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    data = write_genome(tmp_path / "données", {1: []})
    assert b"donn\\xe9es" in subprocess.check_output(
        [sys.executable, "-m", "dbnet_mm", "prepare", data]
    )


def test_a_full_disk_leaves_no_half_file(scenes):
    flags = "--data", scenes, "--work-dir", "run", *options(train_cfg__max_iters=2)
    command = [*limited("RLIMIT_FSIZE", 200_000), "train", "dbnet_demo", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("iter_2.pth: File too large\n")
    assert "Traceback" not in done.stderr and not list(Path("run").glob("*.pth"))


def test_ctrl_c_keeps_the_earlier_output(model, demo_dir):
    earlier = {"image": "a.jpg", "width": 1, "height": 1, "detections": []}
    earlier = write(Path("out/found.jsonl"), earlier).read_text()
    flags = "--text", "a cross", "--model", model, "--json", "out/found.jsonl"
    command = [sys.executable, "-um", "dbnet_mm", "detect", demo_dir / "generated_scenes", *flags]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert [file.read_text() for file in Path("out").iterdir()] == [earlier]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train dbnet_demo --data {scenes} --work-dir file/run", "file/run"),
        ("train dbnet_demo --data {scenes} --resume gone.pth", "gone.pth does not exist"),
        ("train dbnet_demo --data {scenes} --cfg-options model.head.typo=1", "typo"),
        ("train dbnet_demo --data {scenes} --cfg-options model.head.type=Typo", "Typo"),
        ("train dbnet_dmeo", "The shipped ones are"),
        ("train dbnet_vgg16_vg", "region_descriptions.json"),
        ("test dbnet_demo {model} --data {scenes} --json file/m.json", "not a writable folder"),
        ("test dbnet_demo file --data {scenes}", "file is damaged"),
        ("test dbnet_demo work_dirs/gone --data {scenes}", "work_dirs/gone does not exist"),
        ("detect {scenes} --text a --model {model} --out-dir file/out", "file/out"),
        ("detect {scenes} --text a --model {model} --threshold 50", "from 0 to 1"),
        ("detect {scenes} --text a --model {model} --device tpu", "'tpu' cannot be used"),
        ("detect {scenes} --model {model}", "at least one phrase"),
        ("export --model {model} --out {model}", "exists already"),
        ("export --model {model} --out small --int8", "pretrained"),
    ],
)
def test_mistakes_get_one_message(arguments, message, scenes, model, capsys):
    write(Path("file"), "neither a folder nor weights")
    Path("work_dirs").mkdir()
    assert run(*(word.format(scenes=scenes, model=model) for word in arguments.split())) == 1
    assert message in capsys.readouterr().err
