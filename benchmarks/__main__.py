"""``python -m benchmarks`` in a clone is ``inductor-ext bench``."""

import sys

from inductor_ext._cli.main import main

sys.exit(main(["bench", *sys.argv[1:]]))
