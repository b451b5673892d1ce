"""What our kernels look like. Update with ``EXPECTTEST_ACCEPT=1``.

Lines that Inductor writes for producers, casts and stores differ between torch versions, so they are left out.
"""

import re

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from inductor_ext import generated_code
from tests.support.harness import avg_pool, indexed_max_pool, safe_softmax


def kernels(target, fn, *args):
    """Checks ``fn`` on the target, and returns the text of each of its kernels."""
    target.check(fn, *args)
    return re.findall(
        r"^---- \w+_fused\w* ----\n(.*?)\n\n(?=----)", generated_code(fn, *args, target=target.name), re.S | re.M
    )


def our_lines(target, fn, *args):
    (source,) = kernels(target, fn, *args)
    lines = [line[4:] for line in source[source.index("    # inductor_ext") :].splitlines()]
    kept = "\n".join(
        line for line in lines if "tl.load" in line or not re.match(r" *(tmp\d+|x\w+) =| *tl\.store", line)
    )
    names = list(dict.fromkeys(re.findall(r"tmp\d+", kept)))
    return re.sub(r"tmp\d+", lambda name: f"value{names.index(name[0])}", kept)


def test_average_pool(triton):
    assert_expected_inline(
        our_lines(triton, lambda x: avg_pool(x, (4, 4)), torch.randn(8, 8, 11)),
        """\
# inductor_ext: adaptive_avg_pool
program = tl.program_id(0)
tl.assume(program < 131072)
window = program * 32 + tl.arange(0, 32)[:, None]
depth = tl.arange(0, 1)[None, :]
first = 2*(((window // 4) % 4)) + depth
bin = (window % 4) + 16 * tl.program_id(1)
depth_2 = tl.arange(0, 4)[None, :]
first_2 = (11*bin) // 4 + depth_2
reach = 11 + (((11*bin) % 4)) + 16 * tl.program_id(1)
room = reach - depth_2 * (4)
inside = 0 < room
total = tl.zeros([32, 4], tl.float32)
value0 = tl.load(in_ptr0 + (first_2 + 11*first + 88*(window // 16)), inside)
value1 = tl.load(in_ptr0 + (first_2 + 11*first + 88*(window // 16)) + (11), inside)
total += value0
total += value1
mean = tl.sum(tl.where(inside, total, 0.0), 1, keep_dims=True) / (2*((3 + reach) // 4))""",
    )


def test_max_pool_with_indices(triton):
    assert_expected_inline(
        our_lines(triton, lambda x: indexed_max_pool(x, (4, 2)), torch.randn(3, 8, 10)),
        """\
# inductor_ext: adaptive_max_pool with indices
program = tl.program_id(0)
tl.assume(program < 131072)
window = program * 16 + tl.arange(0, 16)[:, None]
live = window < 24
depth = tl.arange(0, 1)[None, :]
first = 2*(((window // 2) % 4)) + depth
depth_2 = tl.arange(0, 8)[None, :]
first_2 = 5*((window % 2)) + depth_2
inside = depth_2 < 5
value0 = tl.load(in_ptr0 + (first_2 + 10*first + 80*(window // 8)), inside & live)
value1 = tl.load(in_ptr0 + (first_2 + 10*first + 80*(window // 8)) + (10), inside & live)
best = tl.broadcast(value0, tl.full([16, 8], 0, tl.int8))[0]
found = tl.zeros([16, 8], tl.int32)
better = (value1 > best) | (value1 != value1)
best = tl.where(better, value1, best)
found = tl.where(better, 10, found)
found += first_2 + 10*first
top = tl.max(tl.where(inside, best, float("-inf")), 1, keep_dims=True)
rank = tl.where(best != best, found, tl.where(best == top, -1 - found, -2147483647))
rank = tl.max(tl.where(inside, rank, -2147483647), 1, keep_dims=True)
xindex, xmask = tl.broadcast(xindex, live)""",
    )


def test_safe_softmax(triton):
    assert_expected_inline(
        our_lines(triton, lambda x: safe_softmax(x, -1), torch.randn(6, 200)),
        """\
# inductor_ext: safe_softmax
program = tl.program_id(0)
tl.assume(program < 131072)
row = program * 4 + tl.arange(0, 4)[:, None]
live = row < 6
lane = tl.arange(0, 128)[None, :]
lowest = tl.full([4, 1], -3.4028234663852886e+38, tl.float32)
inside = lane < 72
value0 = tl.load(in_ptr0 + (lane + 200*row), live)
score = tl.broadcast(value1, tl.full([4, 128], 0, tl.int8))[0]
value2 = tl.load(in_ptr0 + (lane + 200*row) + (128), inside & live, other=float("-inf"))
score_2 = tl.broadcast(value3, tl.full([4, 128], 0, tl.int8))[0]
top = tl.maximum(tl.max(tl.maximum(score, score_2), 1, keep_dims=True), lowest)
total = tl.sum(tl.exp(score - top) + tl.exp(score_2 - top), 1, keep_dims=True)
scale = tl.where(total == 0.0, 0.0, 1.0 / total)
xindex, xmask = tl.broadcast(xindex, live)
xindex, xmask = tl.broadcast(xindex, live & inside)""",
    )


def test_fused_check_and_its_trap(triton):
    def fn(x):
        torch._assert_async((x > 0).all(), 'need "x" > 0')
        return x.log()

    clear, fused, trap = kernels(triton, fn, torch.rand(1000) + 1)
    lines = [
        line.strip()
        for line in f"{fused}\n{trap}".splitlines()
        if re.search(r"tl\.(store|device_assert|constexpr\()", line)
    ]
    text = re.sub(r"tmp\d+", "value", "\n".join(lines))
    assert (fused.count("tl.load"), clear.count("tl.load")) == (1, 0)
    assert_expected_inline(
        text,
        """\
tl.store(in_ptr1 + ((flag_slot - 3) >> 1), 1, tl.sum(tl.where(xmask, value.to(tl.int32), 0) + tl.zeros([1], tl.int32)) != 0)
tl.store(out_ptr0 + (x0), value, xmask)
message_0 = tl.constexpr(unquote("need %22x%22 %3E 0"))
tl.device_assert((tl.max(value + tl.zeros([1], tl.int32)) == 0) | (tl.arange(0, 1024) != 0), message_0)""",
    )


def test_cpp_loop(cpp):
    (source,) = kernels(cpp, lambda x: avg_pool(x, (3, 4)), torch.randn(40, 8, 20, 27))
    assert_expected_inline(
        source[source.index('extern "C"') :],
        """\
extern "C" void kernel(const float* in_ptr0, float* out_ptr0) {
    using namespace inductor_ext;
    pool<Fold::average>({static_cast<int64_t>(320L), {static_cast<int64_t>(1L), static_cast<int64_t>(1L)}, {static_cast<int64_t>(20L), static_cast<int64_t>(3L)}, {static_cast<int64_t>(27L), static_cast<int64_t>(4L)}, static_cast<int64_t>(1L)}, 8, in_ptr0 + static_cast<int64_t>(0L), out_ptr0);
}""",
    )


def sycl_kernel(target, fn, *args):
    """Returns the last kernel without its signature, in which Inductor decides the order of the arguments."""
    source = kernels(target, fn, *args)[-1]
    return re.sub(r"out_ptr\d+", "out", re.sub(r"void \w+\(.*\) \{", "void kernel(...) {", source))


def test_sycl_pool(sycl):
    assert_expected_inline(
        sycl_kernel(sycl, lambda x: avg_pool(x, (2, 4)), torch.randn(5, 11, 21)),
        """\
// One work-item for each row
KERNEL SUB_GROUPS_OF(16)
void kernel(...) {
    using index_t = int64_t;
    auto item = ext::this_item();
    index_t xslow = item.get_global_id(0);
    index_t x0 = xslow;
    index_t xfast = item.get_global_id(1);
    if (xfast >= 8) return;
    index_t x1 = ext::div32(xfast, 4);
    index_t x2 = ext::mod32(xfast, 4);
    ext::Sum<float> acc1;
    for (index_t r0_0 = 0; r0_0 < 6; ++r0_0) {
        for (index_t r0_1 = 0; r0_1 < 6; ++r0_1) {
            float v0 = in_ptr0[r0_1 + 5*x2 + 21*r0_0 + 105*x1 + 231*x0];
            acc1.add(v0);
        }
    }
    float v2 = acc1.value / 36.0f;
    in_out[xfast + 8*x0] = v2;
}""",
    )


def test_sycl_safe_softmax(sycl):
    assert_expected_inline(
        sycl_kernel(sycl, lambda x: safe_softmax(x, 1), torch.randn(8, 70).half()),
        """\
// One sub-group for each row
KERNEL SUB_GROUPS_OF(16)
void kernel(...) {
    using index_t = int64_t;
    auto item = ext::this_item();
    auto group = item.get_sub_group();
    index_t lane = group.get_local_linear_id();
    index_t xslow = item.get_group(0) * 1 + group.get_group_linear_id();
    index_t x0 = xslow;
    ext::Max<float> acc1;
    ext::share_out<16>(lane, 70, [&](index_t r0_0, index_t trip) {
        float v0 = float(in_ptr0[r0_0 + 70*x0]);
        acc1.add(v0);
    });
    acc1.merge(group);
    float row7[5];
    ext::Sum<float> acc8;
    ext::share_out<16>(lane, 70, [&](index_t r0_0, index_t trip) {
        float v2 = float(in_ptr0[r0_0 + 70*x0]);
        bool v3 = acc1.value == float(-ext::inf);
        float v4 = v3 ? 0.0f : acc1.value;
        float v5 = v2 - v4;
        float v6 = sycl::exp(v5);
        row7[trip] = v6;
        acc8.add(v6);
    });
    acc8.merge(group);
    ext::share_out<16>(lane, 70, [&](index_t r0_0, index_t trip) {
        float v9 = 1 / acc8.value;
        bool v10 = acc8.value == 0.0f;
        float v11 = v10 ? 0.0f : v9;
        float v12 = row7[trip] * v11;
        out[r0_0 + 70*x0] = sycl::half(v12);
    });
}""",
    )


def test_sycl_assert(sycl):
    def fn(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    assert_expected_inline(
        sycl_kernel(sycl, fn, torch.rand(1000) + 1),
        """\
// One work-item for each element
KERNEL SUB_GROUPS_OF(16)
void kernel(...) {
    using index_t = int64_t;
    auto item = ext::this_item();
    index_t xfast = item.get_global_id(1);
    if (xfast >= 1000) return;
    index_t x0 = xfast;
    float v0 = in_ptr0[x0];
    bool v1 = v0 > 0.0f;
    bool v2 = !v1;
    if (v2) *const_cast<volatile int64_t *>(in_ptr1 + ((flag_slot - 3) >> 1)) = 1;
    float v3 = sycl::log(v0);
    out[x0] = v3;
}""",
    )


def test_vulkan_conv1d(vulkan):
    def causal(x, weight):
        return F.conv1d(F.pad(x, (1, 0)), weight, groups=3)

    (source,) = kernels(vulkan, causal, torch.randn(2, 3, 32), torch.randn(3, 1, 2))
    assert_expected_inline(
        source,
        """\
// One work-item for each 4 elements
alias index_t = i32;
alias natural_t = u32;
const INDEX_BITS = 32;
struct Scalars { zero: u32, earlier_errors: u32 }
@group(0) @binding(0) var<uniform> scalars: Scalars;
@group(0) @binding(1) var<storage, read> vectors0: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> elements1: array<f32>;
@group(0) @binding(3) var<storage, read_write> vectors2: array<vec4<f32>>;
@compute @workgroup_size(256)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) extent: vec3<u32>,
    @builtin(local_invocation_index) item: u32,
) {
    let group = i32(id.x + id.y * extent.x);
    let member = natural_t(i32(item));
    let xvector = group * 256 + index_t(member);
    if (xvector >= 48) { return; }
    let x0: index_t = index_t(natural_t(xvector) / natural_t(24));
    let x1: index_t = index_t(natural_t(index_t(natural_t(xvector) / natural_t(8))) % natural_t(3));
    let xin_run: index_t = index_t(natural_t(xvector) % natural_t(8));
    let v0: bool = (xin_run) >= 1;
    let v1: vec4<f32> = vectors0[u32((-1) + xvector)];
    let v2: f32 = v1[3];
    let v3: f32 = select(from_bits(0u), v2, v0);
    let v4: f32 = elements1[u32(2*x1)];
    let v5: f32 = opaque(v3 * v4);
    let v6: vec4<f32> = vectors0[u32(xvector)];
    let v7: f32 = v6[0];
    let v8: f32 = elements1[u32(1 + 2*x1)];
    let v9: f32 = multiply_add(v7, v8, v5);
    let v10: bool = (xin_run) >= 0;
    let v11: f32 = select(from_bits(0u), v7, v10);
    let v12: f32 = opaque(v11 * v4);
    let v13: f32 = v6[1];
    let v14: f32 = multiply_add(v13, v8, v12);
    let v15: f32 = select(from_bits(0u), v13, v10);
    let v16: f32 = opaque(v15 * v4);
    let v17: f32 = v6[2];
    let v18: f32 = multiply_add(v17, v8, v16);
    let v19: f32 = select(from_bits(0u), v17, v10);
    let v20: f32 = opaque(v19 * v4);
    let v21: f32 = v6[3];
    let v22: f32 = multiply_add(v21, v8, v20);
    vectors2[u32(xvector)] = vec4(v9, v14, v18, v22);
}""",
    )
