"""The same as ``dbnet-mm browse``."""

import sys

from dbnet_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["browse", *sys.argv[1:]]))
