"""The FLOP counter, against counts that come from running each op on ones."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.utils import flop_counter

from inductor_ext import FlopCounter
from inductor_ext._flops import ops
from inductor_ext._flops.formulas import CONVOLUTIONS, FORMULAS
from inductor_ext._reports.probes import PROBES
from inductor_ext._trace.families import family_of_name
from tests.support.harness import avg_pool, max_pool, safe_softmax

aten = torch.ops.aten


def counted(fn, **settings):
    with FlopCounter(display=False, **settings) as counter:
        fn()
    return counter


def flops(fn):
    return counted(fn).get_total_flops()


def ones(*size):
    return torch.ones(size, requires_grad=True)


def products(x, weight, stride, padding, dilation, transposed, groups):
    """On ones, each output is its number of products. Padding is multiplied too, and is cropped only afterwards."""
    x, weight, none = torch.ones(x), torch.ones(weight), [0] * len(stride)
    if not transposed:
        x = F.pad(x, [pad for each in reversed(padding) for pad in (each, each)], value=1)
    return int(aten.convolution(x, weight, None, stride, none, dilation, transposed, none, groups).sum())


def test_what_stock_gets_wrong():
    assert flops(lambda: F.conv1d(ones(2, 16, 12), ones(16, 1, 3), groups=16).sum().backward()) == 5760
    assert flops(lambda: F.conv2d(ones(2, 4, 6, 6), ones(8, 1, 3, 3), groups=4).sum().backward()) == 3 * 2 * 256 * 9
    assert flops(lambda: F.conv_transpose1d(ones(2, 4, 10), ones(4, 2, 3), stride=2, groups=4).sum().backward()) == 2880
    assert flops(lambda: F.scaled_dot_product_attention(*[torch.ones(1, 2, 8, 16)] * 3)) == 8192


@pytest.mark.parametrize(("rank", "groups", "transposed"), list(itertools.product([1, 2, 3], [1, 2], [False, True])))
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)], ids=["both", "input", "weight"])
def test_convolutions_and_each_of_their_gradients(rank, groups, transposed, wanted):
    size, filters = (
        (2, 4, *[9, 7, 8][:rank]),
        (4 if transposed else 6, 3 if transposed else 4 // groups, *[3, 2, 1][:rank]),
    )
    geometry = [2, 1, 3][:rank], [1, 0, 1][:rank], [2, 3, 1][:rank], transposed
    x, weight = (torch.ones(each, requires_grad=is_wanted) for each, is_wanted in zip((size, filters), wanted))
    args = x, weight, None, *geometry, [int(transposed), 0, 0][:rank], groups
    counts = counted(lambda: aten.convolution(*args).sum().backward()).get_flop_counts()["Global"]
    forward = 2 * products(size, filters, *geometry, groups)
    assert counts == {aten.convolution: forward, aten.convolution_backward: forward * sum(wanted)}
    shapes = ops.by_name("aten::convolution", [size, filters, *args[2:]], {})
    assert FORMULAS["aten::convolution"](shapes).written == aten.convolution(*args).numel()


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name != "aten::conv_tbc"])
def test_each_entry_point_by_its_own_schema(name):
    """Most run on other hardware only, so each overload's arguments are handed to the counter as the mode would."""
    assert ops.overloads(name), "torch no longer has this op"
    rank, transposed = 3 if "3d" in name else 2, "transpose" in name
    for op in ops.overloads(name):
        names = [each.name for each in op._schema.arguments if not each.kwarg_only]
        groups = 2 if "groups" in names else 1
        size, filters = (2, 4, *[9] * rank), (4, 3, *[3] * rank) if transposed else (6, 4 // groups, *[3] * rank)
        geometry = [2] * rank, [1] * rank, [2 if "dilation" in names else 1] * rank, transposed
        x, weight = torch.ones(size), torch.ones(filters)
        output = aten.convolution(x, weight, None, *geometry, [0] * rank, groups)
        values = dict(zip(("stride", "padding", "dilation", "transposed"), geometry))
        values |= {"self": x, "input": x, "X": x, "weight": weight, "W": weight, "grad_output": output, "other": output}
        values |= {"groups": groups, "output_padding": [0] * rank, "output_mask": [True] * 3}
        keywords = {each.name: None for each in op._schema.arguments if each.kwarg_only}
        with FlopCounter(display=False) as counter:
            counter._count_flops(op.overloadpacket, None, [values.get(each) for each in names], keywords)
        assert counter.get_total_flops() == (4 if "backward" in name else 2) * products(
            size, filters, *geometry, groups
        )


def test_a_time_major_convolution():
    expected = 2 * products((2, 4, 9), (6, 4, 3), [1], [1], [1], False, 1)
    assert flops(lambda: torch.conv_tbc(ones(9, 2, 4), ones(3, 4, 6), ones(6), 1)) == expected


# Each is listed as uncounted when it runs.
NO_FORMULA = {
    r"_?quantized::|onednn::qconv": "integer arithmetic, on packed weights",
    r"prepacked::": "the weight is an opaque object",
    r"reorder_conv": "it only lays out a weight",
}


def test_torch_has_no_convolution_that_is_neither_counted_nor_listed():
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if re.search("conv(?!ert)", name)}
    theirs = {name for name in names if not name.startswith("inductor_ext::")}
    unknown = [
        name
        for name in theirs - set(CONVOLUTIONS)
        if not ops.only_calls_others(name) and not any(re.search(pattern, name) for pattern in NO_FORMULA)
    ]
    assert len(theirs) > len(CONVOLUTIONS)
    assert not unknown


@pytest.mark.parametrize(
    ("plane", "bins"),
    [
        ((10,), (4,)),
        ((7, 12), (3, 8)),
        ((5, 4), (9, 6)),
        ((7, 6), (1, 1)),
        ((4, 5, 6), (1, 1, 1)),
        ((6, 5, 7), (4, 5, 2)),
    ],
    ids=str,
)
def test_pools_count_each_element_of_each_window(plane, bins):
    windows = [
        [math.ceil((i + 1) * size / count) - i * size // count for i in range(count)]
        for size, count in zip(plane, bins)
    ]
    forward, x = 6 * sum(map(math.prod, itertools.product(*windows))), ones(2, 3, *plane)
    assert flops(lambda: avg_pool(x, bins)) == flops(lambda: max_pool(x, bins)) == forward
    assert flops(lambda: max_pool(x, bins).sum().backward()) == forward + 6 * math.prod(bins)
    if max(bins) > 1:
        assert flops(lambda: avg_pool(x, bins).sum().backward()) == 2 * forward


def test_attention_counts_the_products_of_the_math_backend():
    def attend():
        F.scaled_dot_product_attention(
            ones(2, 4, 5, 8), ones(2, 2, 7, 8), ones(2, 2, 7, 8), enable_gqa=True
        ).sum().backward()

    with sdpa_kernel(SDPBackend.MATH):
        plain = counted(attend).get_flop_counts()["Global"]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = flops(attend)
    scores = 2 * 4 * 5 * 7
    assert plain[aten._safe_softmax] == 5 * scores
    assert fused == plain[aten.bmm] + 2 * scores * 8  # The backward computes the scores again.


@pytest.mark.parametrize("shape", [(6, 10), (2, 10, 3, 1)], ids=["rows", "pixels"])
def test_softmax_and_cross_entropy(shape):
    x, labels = torch.ones(shape, requires_grad=True), torch.zeros(shape[0], *shape[2:], dtype=torch.long)
    assert flops(lambda: x.softmax(1).backward(torch.ones(shape))) == (5 + 4) * 60
    assert flops(lambda: F.cross_entropy(x, labels).backward()) == (5 + 4) * 60 + (2 + 2) * 6


def test_an_op_with_no_formula_is_listed_and_one_that_computes_nothing_is_not(capsys):
    @torch.library.custom_op("flops_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    def fn():
        x = torch.cat([torch.zeros(2, 4), torch.empty(2, 4).fill_(1)]).t().contiguous().half().float()
        mystery(x).tanh().tanh().mean(0)

    with FlopCounter() as counter:
        fn()
    assert counter.get_uncounted() == {"aten.tanh": 2, "flops_test.mystery": 1, "aten.mean": 1}
    assert not counter.get_flop_counts().get("Global")
    assert "Uncounted ops (calls): aten.tanh (2), flops_test.mystery (1)" in capsys.readouterr().out
    with counter:
        safe_softmax(torch.ones(3), 0)
    assert (counter.get_total_flops(), counter.get_uncounted()) == (15, {})


def test_a_loop_that_stock_refuses_is_listed():
    def loop():
        torch.ops.higher_order.while_loop(lambda i: i < 2, lambda i: (i + 1,), (torch.tensor(0),), ())

    assert counted(loop).get_uncounted() == {"while_loop": 1}


def test_it_is_a_drop_in_that_changes_no_registry():
    model, before = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(6, 5)),
        dict(flop_counter.flop_registry),
    )
    with flop_counter.FlopCounterMode(display=False) as stock:
        model(ones(2, 3, 8, 8)).sum().backward()
    assert counted(lambda: model(ones(2, 3, 8, 8)).sum().backward()).get_flop_counts() == stock.get_flop_counts()
    custom = counted(lambda: model[0](ones(2, 3, 8, 8)), custom_mapping={aten.convolution: lambda *args, **kwargs: 7})
    assert custom.get_total_flops() == 7
    assert flop_counter.flop_registry == before


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_fixed_pools_count_the_elements_in_their_windows(rank, ceil_mode):
    size, window = (2, 3, *[9, 8, 7][:rank]), ([3, 4, 2][:rank], [2, 3, 1][:rank], [1, 2, 0][:rank])
    avg, top = (getattr(F, f"{kind}_pool{rank}d") for kind in ("avg", "max"))
    in_3d = [[*each, *[fill] * (3 - rank)] for each, fill in zip(window, (1, 1, 0))]
    sums = F.avg_pool3d(torch.ones(*size, *[1] * (3 - rank)), *in_3d, ceil_mode, divisor_override=1)
    elements = int(sums.sum())
    assert flops(lambda: avg(ones(*size), *window, ceil_mode).sum().backward()) == 2 * elements
    assert flops(lambda: top(ones(*size), *window, ceil_mode=ceil_mode).sum().backward()) == elements + sums.numel()
    assert flops(lambda: top(torch.ones(size), *window, ceil_mode=ceil_mode)) == elements


@pytest.mark.parametrize(
    ("options", "forward", "backward"),
    [
        ({"mode": "nearest"}, 0, 1),
        ({"mode": "bilinear"}, 8, 8),
        ({"mode": "bicubic"}, 32, 32),
        ({"mode": "bilinear", "antialias": True}, 2 * 8 * 2, 2 * 8 * 2),
    ],
)
def test_resizes_count_a_multiply_add_for_each_tap(options, forward, backward):
    def resized():
        return F.interpolate(ones(2, 3, 16, 5), scale_factor=(0.25, 2), **options)

    outputs = resized().numel()
    assert flops(resized) == forward * outputs
    assert flops(lambda: resized().sum().backward()) == (forward + backward) * outputs


def test_adding_at_indices_counts_each_added_element_and_a_lookup_nothing():
    table, ids = ones(7, 5), torch.tensor([[1, 1, 6]])
    assert flops(lambda: F.embedding(ids, table)) == 0
    assert flops(lambda: F.embedding(ids, table).sum().backward()) == 15
    assert flops(lambda: table.index_add(0, ids[0], ones(3, 5))) == 15
    assert flops(lambda: table.scatter_add(0, ids, table)) == 3


@pytest.mark.parametrize("name", PROBES)
def test_each_family_counts_the_same_in_inference_mode_and_none_of_its_ops_is_uncounted(name):
    args = [torch.ones(shape) for shape in PROBES[name].shapes]
    counter = counted(lambda: PROBES[name].fn(*args))
    with torch.inference_mode():
        assert flops(lambda: PROBES[name].fn(*args)) == counter.get_total_flops()
    assert not [op for op in counter.get_uncounted() if family_of_name(op.replace(".", "::"))]
    assert counter.get_total_flops() > 0 or name in ("assert", "index check")  # These two only compare.


def test_a_resize_to_a_given_size_in_each_grad_mode():
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert flops(lambda: F.interpolate(torch.ones(1, 2, 3, 4), (5, 7), mode="bilinear")) == 8 * 70


def test_products_with_vectors():
    matrix, vector, batch = ones(3, 5), ones(5), ones(2, 5, 5)
    assert flops(lambda: matrix @ vector) == flops(lambda: torch.addmv(ones(3), matrix, vector)) == 30
    assert flops(lambda: vector @ vector) == flops(lambda: torch.vdot(vector, vector)) == 10
    assert flops(lambda: torch.addbmm(batch[0], batch, batch)) == flops(lambda: batch @ batch) == 500


def test_the_fused_layers_of_eval_mode_count_as_in_training():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(2, 7, 16)
    padding = torch.arange(7) >= torch.tensor([[7], [4]])

    def attend():
        layer.self_attn(x, x, x, need_weights=False)

    attention, whole, unpadded = (
        flops(attend),
        flops(lambda: layer(x)),
        flops(lambda: (encoder(x[:1]), encoder(x[:1, :4]))),
    )
    layer.eval(), encoder.eval()
    with torch.no_grad():
        assert counted(attend).get_flop_counts()["Global"] == {aten._native_multi_head_attention: attention}
        assert counted(lambda: layer(x)).get_flop_counts()["Global"] == {aten._transformer_encoder_layer_fwd: whole}
        assert flops(lambda: encoder(x, src_key_padding_mask=padding)) == unpadded


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
def test_fused_recurrent_layers_count_the_products_of_their_cells(triton, kind, bias):
    layer = kind(5, 6, num_layers=2, bias=bias, bidirectional=True).to(triton.device)
    x = torch.ones(7, 3, 5, device=triton.device, requires_grad=True)
    state = torch.zeros(4, 3, 6, device=triton.device, requires_grad=True)
    args = x, (state, state) if kind is torch.nn.LSTM else state
    forward = 2 * 7 * 3 * sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    assert flops(lambda: layer(*args)) == forward
    assert flops(lambda: layer(*args)[0].sum().backward()) == 3 * forward


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_counts_as_sdpa_and_keeps_the_gradient_of_its_bias(triton, monkeypatch):
    # Torch refuses a backward on a CPU, although its unfused form runs there.
    monkeypatch.setattr(flex, "_validate_device", lambda *args: None)
    q, k, v, bias = (
        torch.randn(size, device=triton.device, requires_grad=True) for size in [(1, 2, 16, 16)] * 3 + [(16, 16)]
    )

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, lambda score, batch, head, row, column: score + bias[row, column])

    for fn in (attend, torch.compile(attend, fullgraph=True)):
        bias.grad = None
        total = flops(lambda fn=fn: fn(q, k, v).sum().backward())
        assert total == flops(lambda: F.scaled_dot_product_attention(*[ones(1, 2, 16, 16)] * 3).sum().backward())
        (want,) = torch.autograd.grad((q @ k.mT / 4 + bias).softmax(-1).matmul(v).sum(), bias)
        torch.testing.assert_close(bias.grad, want)


def test_a_compiled_function_is_counted_and_still_compiles_afterwards():
    graphs = []
    compiled = torch.compile(
        lambda x: x @ x, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    assert (flops(lambda: compiled(ones(3, 3))), len(graphs)) == (54, 0)
    compiled(ones(3, 3))
    assert (flops(lambda: compiled(ones(3, 3))), len(graphs)) == (54, 1)
