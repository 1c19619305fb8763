import re
import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
EXTRAS = ("search", "serve", "export")


def requirements(*names: str) -> list[str]:
    return [r for n in names for r in (ROOT / "requirements" / f"{n}.txt").read_text().split()]


class BuildWithConfigs(build_py):
    """Ships the configs and tools where mim looks for them."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        mim = Path(self.build_lib, "dbnet_mm", ".mim")
        shutil.rmtree(mim, ignore_errors=True)
        for folder in ("configs", "tools"):
            shutil.copytree(
                ROOT / folder, mim / folder, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "model-index.yml", mim)


setup(
    name="dbnet_mm",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "dbnet_mm/__init__.py").read_text())[0],
    description="DBNet for MMDetection: find image regions from free-text phrases",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["dbnet_mm*"]),
    package_data={"dbnet_mm.models": ["shipped/*"]},
    python_requires=">=3.10,<3.14",
    install_requires=requirements("runtime"),
    extras_require={name: requirements(name) for name in EXTRAS}
    | {"all": requirements(*EXTRAS), "tests": requirements(*EXTRAS, "tests")},
    entry_points={"console_scripts": ["dbnet-mm = dbnet_mm.cli:main"]},
    cmdclass={"build_py": BuildWithConfigs},
)
