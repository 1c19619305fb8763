"""The same as ``dbnet-mm test``."""

import sys

from dbnet_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
