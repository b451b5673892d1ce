"""``python -m inductor_ext`` is ``inductor-ext``."""

import sys

from inductor_ext._cli.main import main

sys.exit(main())
