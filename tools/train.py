"""The same as ``dbnet-mm train``."""

import sys

from dbnet_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
