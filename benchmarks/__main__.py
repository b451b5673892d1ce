"""In a clone, ``python -m benchmarks`` runs ``inductor-ext bench``."""

import runpy
import sys

sys.argv.insert(1, "bench")
runpy.run_module("inductor_ext", run_name="__main__")
