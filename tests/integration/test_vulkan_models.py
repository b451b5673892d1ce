"""Published models run whole on the Vulkan device. The tests download 0.7 GB of weights."""

import pytest
import torch

from inductor_ext._core.compat.watching import watching_codegen
from inductor_ext._measure.accuracy import Difference, relative_error

pytest.importorskip("transformers")
from inductor_ext.benchmarks.vulkan_models import MODELS


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_a_pretrained_model_matches_eager_with_no_transfer_in_its_middle(vulkan, name):
    model, inputs = MODELS[name].built(pretrained=True), MODELS[name].inputs(1)
    inputs = {key: value[..., :8000] for key, value in inputs.items()}  # A software device is slow on long audio.
    with watching_codegen() as graphs:
        got = vulkan.compile(model)(**inputs)
    assert relative_error(Difference(got[0], model(**inputs)[0])) < 1e-5
    (graph,) = graphs
    assert (graph.transfers["uploads"], graph.transfers["midway"]) == (len(inputs), 0)
    assert "extern_kernels." not in graph.source
    assert {group.kernel.partition("_")[0] for group in graph.groups} == {"vulkan"}
