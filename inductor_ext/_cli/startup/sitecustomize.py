"""Calls ``inductor_ext.enable()`` in a program that ``inductor-ext run`` starts, and in each Python that it starts.

Python imports this module before the program. The call waits until the program has imported Dynamo, because torch reads
many environment variables when it is imported, and programs set those in their first lines.
"""

import importlib.util
import os
import sys
import warnings
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any


class _DynamoFinder:
    """Finds ``torch._dynamo`` as Python would, and enables our backend once that module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch._dynamo" else None
        if spec:
            run_module = spec.loader.exec_module

            def run_and_enable(module: ModuleType) -> None:
                run_module(module)
                _enable()

            spec.loader.exec_module = run_and_enable
        return spec


def _enable() -> None:
    if importlib.util.find_spec("inductor_ext"):
        importlib.import_module("inductor_ext").enable()
    else:  # The program has started the Python of another environment.
        warnings.warn(f"{sys.executable} does not have inductor-ext, so it compiles with stock Inductor", stacklevel=1)


def _run_the_hidden_sitecustomize() -> None:
    """Takes our folder off the import path, and runs the environment's own module of this name if there is one."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _DynamoFinder())
    _run_the_hidden_sitecustomize()
