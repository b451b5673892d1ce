"""Helps to test calls that fail. A trap ends a GPU's context, so there ``tests/gpu`` tries it in other processes."""

import dataclasses
import inspect

import pytest


@pytest.fixture(name="target", params=["cpp", "triton raise", "triton trap", "sycl", "vulkan"])
def target_in_each_mode(request):
    name, _, mode = request.param.partition(" ")
    target = request.getfixturevalue(name)
    if mode == "trap" and target.device != "cpu":
        pytest.skip("a trap would end the CUDA context")
    return dataclasses.replace(target, settings={**target.settings, "ext.asserts": mode})


def failure(fn, *args):
    """The message of the ``RuntimeError`` that the call raises."""
    with pytest.raises(Exception) as caught:
        fn(*args)
    error = caught.value
    while type(error).__name__ == "InterpreterError":
        error = error.__cause__
    if type(error) is not RuntimeError:
        raise error
    return str(error)


def place_of(fn, text=""):
    """The file and the number of the first line of ``fn`` that holds ``text``."""
    lines, first = inspect.getsourcelines(fn)
    return f"{inspect.getsourcefile(fn)}:{first + next(at for at, line in enumerate(lines) if text in line)}"
