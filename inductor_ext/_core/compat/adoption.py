"""Gives our backend the calls of ``torch.compile`` that ask for Inductor. ``enable()`` switches these patches on.

We hand Dynamo our backend in place of stock's, and leave stock's compiler as it is. Dynamo keeps the graphs of unequal
backends apart, so stock cannot meet a graph of ours afterwards.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.backends.inductor import inductor
from torch._dynamo.convert_frame import CatchErrorsWrapper

from inductor_ext._core.compat.patches import PatchSet
from inductor_ext._core.settings import OPTION_PREFIX

ADOPTION: PatchSet[None] = PatchSet("adoption")

_UNTIL = "torch lets a package stand in for the backend that is named inductor"
# For the Dynamo callback of each function that was wrapped before ``enable()``, it holds the callback that replaces it.
_REPLACEMENTS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


# A compiled function may itself call torch.compile, and Dynamo must not then trace our wrappers.
@ADOPTION.wraps("torch._dynamo.optimize", until=_UNTIL, decorator=torch._dynamo.disable)
def wrapper_for_our_backend(stock: Callable[..., Any], backend: Any = "inductor", *args: Any, **kwargs: Any) -> Any:
    """Gives our backend for good to each function that is wrapped now. Accelerate would reject our backend's name."""
    return stock(_ours_in_place_of(backend) or backend, *args, **kwargs)


@ADOPTION.wraps("torch._dynamo.eval_frame._callback_from_stance", until=_UNTIL)
def callback_for_our_backend(stock: Callable[..., Any], callback: Any) -> Any:
    """Gives us one call of a function that was wrapped earlier, such as by a decorator in an imported module."""
    if isinstance(callback, CatchErrorsWrapper):
        if callback not in _REPLACEMENTS:
            _REPLACEMENTS[callback] = _replacement_for(callback)
        callback = _REPLACEMENTS[callback] or callback
    return stock(callback)


@ADOPTION.wraps("torch._TorchCompileInductorWrapper.apply_options", until=_UNTIL, decorator=torch._dynamo.disable)
def options_with_ours(stock: Callable[..., Any], wrapper: Any, options: Mapping[str, Any] | None) -> None:
    """Lets the ``ext.`` options through to our backend. Stock would reject them as unknown."""
    is_adopted = type(wrapper) is torch._TorchCompileInductorWrapper
    ours = {name: value for name, value in (options or {}).items() if is_adopted and name.startswith(OPTION_PREFIX)}
    stock(wrapper, {name: value for name, value in (options or {}).items() if name not in ours})
    wrapper.config.update(ours)


def _ours_in_place_of(backend: Any) -> Any:
    """Returns our backend with the caller's options if ``backend`` is stock Inductor, and else None."""
    if type(backend) is torch._TorchCompileInductorWrapper:  # Its subclass builds an AOTInductor package.
        # Stock has already turned the caller's mode into options, and put them into its config.
        return torch._TorchCompileWrapper("inductor_ext", None, backend.config, backend.dynamic)
    if backend is inductor or backend == "inductor":
        return torch._TorchCompileWrapper("inductor_ext", None, None, None)
    return None


def _replacement_for(callback: CatchErrorsWrapper) -> CatchErrorsWrapper | None:
    if not (ours := _ours_in_place_of(eval_frame.innermost_backend(callback))):
        return None
    converter: Any = callback._torchdynamo_orig_backend
    return CatchErrorsWrapper(converter._clone_with_backend(eval_frame.get_compiler_fn(ours)), callback.hooks)
