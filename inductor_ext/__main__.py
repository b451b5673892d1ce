"""``python -m inductor_ext`` runs the ``inductor-ext`` command."""

import sys

from inductor_ext._cli.main import main

sys.exit(main())
