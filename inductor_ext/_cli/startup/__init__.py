"""``inductor-ext run`` puts this folder on ``PYTHONPATH``, so it must hold no module other than ``sitecustomize``."""
