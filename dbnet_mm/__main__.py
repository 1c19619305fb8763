"""``python -m dbnet_mm`` is ``dbnet-mm``."""

import sys

from dbnet_mm.cli import main

sys.exit(main())
