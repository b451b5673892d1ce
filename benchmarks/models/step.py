"""One step of one model under one backend: its cold compile, its check, and its use of time and memory."""

import contextlib
import copy
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from inductor_ext._measure import timing
from inductor_ext._measure.accuracy import differences_in_parts, ratio_of_norms
from inductor_ext.benchmarks.models.library import MODELS, Inputs

_CALLS_IN_A_TURN, _PROFILED_CALLS = 5, 3
_CHUNK_ELEMENTS = 1 << 24  # Tensors are compared on their own device, in parts of this size.

# A forward gives one group, which holds its output. Training gives a second, with the gradients of all parameters.
Groups = list[Sequence[Tensor]]


class Step:
    """Runs a model's forward, and in training also computes the gradients of its parameters."""

    def __init__(self, name: str, backend: str, device: torch.device) -> None:
        (self._model,) = (each for each in MODELS if each.name == name)
        self._devices = [device] if device.type != "cpu" else []
        torch.manual_seed(0)
        make = Inputs(device)
        with device:
            module, self._eager, self._inputs = self._model.build(make)
        self._module = module.to(device, make.dtype).train(self._model.is_trained)
        for each in module.modules():
            if isinstance(each, (nn.Dropout, nn.Dropout2d)) and not self._model.has_dropout:
                each.p = 0.0
        with torch.no_grad():  # Some models install hooks in their first call, which Dynamo cannot trace.
            self._eager(self._module, *(each[:2] for each in self._inputs))
        self._release_memory()
        self._compiled = torch.compile(self._eager, backend=backend, fullgraph=True)
        self._output_gradient: Tensor | None = None

    def compile_seconds(self) -> float:
        """Returns the time of the first call. It also compiles the graph that the check needs, if that is another."""
        # The backward is compiled before the forward runs. Otherwise each model that compiles holds its activations.
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            seconds = timing.timed_call(self._compiled_call, self._devices)[1]
            with self._without_dropout():
                self._compiled_call()
        self._release_memory()
        return seconds

    def errors(self) -> tuple[list[float], list[float]]:
        """Returns the relative error of each group of results, compiled and in eager, against a wider type."""
        wide = torch.float32 if self._devices else torch.float64
        inputs = tree_map_only(Tensor, lambda x: x.to(wide) if x.is_floating_point() else x, self._inputs)
        with self._without_dropout():
            exact = self._call(self._eager, copy.deepcopy(self._module).to(wide), inputs)
            of_compiled, of_eager = (
                list(map(_error, self._call(forward, self._module, self._inputs), exact))
                for forward in (self._compiled, self._eager)
            )
        del exact
        self._release_memory()
        return of_compiled, of_eager

    def wall_seconds(self) -> list[float]:
        """Returns the times of a few calls. One more call before them raises the clock of a GPU that was idle."""
        self._compiled_call()
        return timing.wall_samples([self._compiled_call], self._devices, _CALLS_IN_A_TURN, _CALLS_IN_A_TURN)[0]

    def device_seconds_and_peak_bytes(self) -> tuple[float, int]:
        """Returns the sum of the kernels' times, and the most that is allocated at once, with weights and inputs."""
        memory = torch.get_device_module(*self._devices)
        memory.reset_peak_memory_stats()
        recordings = [timing.profiled_call(self._compiled_call, self._devices) for _ in range(_PROFILED_CALLS)]
        seconds = statistics.median(sum(timing.gpu_kernel_seconds(each)) for each in recordings)
        self._release_memory()
        return seconds, memory.memory_stats()["requested_bytes.all.peak"]

    def _release_memory(self) -> None:
        """Gives cached memory back to the GPU, which the processes of other steps share."""
        for device in self._devices:
            torch.get_device_module(device).empty_cache()

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """Each backend draws another mask for dropout, so a model that has dropout is checked without it."""
        self._module.train(self._model.is_trained and not self._model.has_dropout)
        yield
        self._module.train(self._model.is_trained)

    def _compiled_call(self) -> Groups:
        return self._call(self._compiled, self._module, self._inputs)

    def _call(self, forward: Callable[..., Tensor], module: nn.Module, inputs: Sequence[Tensor]) -> Groups:
        with torch.set_grad_enabled(self._model.is_trained):
            output = forward(module, *inputs)
        if not self._model.is_trained:
            return [[output]]
        if self._output_gradient is None:
            self._output_gradient = torch.randn_like(output) if output.dim() else torch.ones_like(output)
        trained = [each for each in module.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(output, trained, self._output_gradient.to(output.dtype), materialize_grads=True)
        return [[output.detach()], gradients]


def _error(got: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Returns one error for a whole group, because some gradients are zero but for rounding."""
    norms = []
    for pair in zip(got, exact, strict=True):
        for difference in differences_in_parts(*pair, _CHUNK_ELEMENTS):
            if not difference.has_same_specials:
                return float("inf")
            norms.append(difference.norms)
    return ratio_of_norms(norms)
