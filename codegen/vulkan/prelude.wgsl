// The functions and accumulators that generated shaders use. `prelude.py` adds to a shader those that it mentions.
//
// Blank lines separate the definitions. WGSL has no generics, so a name that ends in `_T` stands for one definition for
// each type: `floor_div_i64` is `floor_div_T` with i64 in the place of T.

// ---- Special values
// A driver may assume that no float is NaN or infinite, and may rearrange arithmetic as if it were exact. It cannot
// know that `scalars.zero` is zero, so it has to compute a value that is mixed with that word just as it was written.

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits + scalars.zero); }

fn opaque(x: f32) -> f32 { return from_bits(bitcast<u32>(x)); }

fn infinity() -> f32 { return from_bits(0x7f800000u); }

fn nan() -> f32 { return from_bits(0x7fc00000u); }

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }

fn is_inf(x: f32) -> bool { return magnitude(x) == 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }

// It is true for a finite number other than zero.
fn is_regular(x: f32) -> bool { return magnitude(x) - 1u < 0x7f7fffffu; }

fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }

fn either_is_nan(a: f32, b: f32) -> bool { return is_nan(a) | is_nan(b); }

// On a CPU with AVX-512, Mesa 22.3's software device miscompiles a selection of this result if it sees how it was made.
fn copy_sign(x: f32, of_sign: f32) -> f32 { return from_bits(magnitude(x) | (bitcast<u32>(of_sign) & 0x80000000u)); }

fn negated(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u); }

fn maximum_f32(a: f32, b: f32) -> f32 { return select(max(a, b), nan(), either_is_nan(a, b)); }

fn minimum_f32(a: f32, b: f32) -> f32 { return select(min(a, b), nan(), either_is_nan(a, b)); }

// This rounds to the nearest float16, with ties to even. Vulkan also lets a device's own conversion round towards zero.
fn round_to_half(x: f32) -> f32 {
    if ROUNDS_HALVES_TO_NEAREST { return unpack2x16float(pack2x16float(vec2(x, 0.0)) ^ scalars.zero).x; }
    let bits = magnitude(x);
    let normal = bitcast<f32>((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
    let subnormal = opaque(bitcast<f32>(bits) + 0.5) - 0.5;
    let rounded = select(select(normal, subnormal, bits < 0x38800000u), infinity(), bits >= 0x477ff000u);
    return select(copy_sign(rounded, x), x, is_nan(x));
}

// ---- Float functions
// Vulkan allows its built-in functions large errors, and leaves their results open outside their domains.

// Where the device rounds the product, this recovers what that loses by splitting each factor, as Dekker did.
fn multiply_add(a: f32, b: f32, c: f32) -> f32 {
    if HAS_IEEE_UNITS { return fma(a, b, c); }
    let high = bitcast<vec2<f32>>(bitcast<vec2<u32>>(vec2(a, b)) & vec2(0xfffff000u));
    let low = vec2(a, b) - high;
    let product = opaque(a * b);
    let lost = opaque(opaque(opaque(high.x * high.y - product) + high.x * low.y) + low.x * high.y) + low.x * low.y;
    let sum = opaque(product + c);
    let of_c = opaque(sum - product);
    let dropped = opaque(product - opaque(sum - of_c)) + opaque(c - of_c);
    let rest = opaque(opaque(dropped) + opaque(lost));
    return select(sum, sum + rest, is_regular(rest));
}

// One step of Newton's method makes a quotient that is a whole number exact, as `floor(a / b)` needs it to be.
fn divide(a: f32, b: f32) -> f32 {
    let quotient = opaque(a / b);
    let better = fma(multiply_add(-quotient, b, a), 1.0 / b, quotient);
    return select(quotient, better, is_regular(better));
}

fn square_root(x: f32) -> f32 {
    let rough = opaque(sqrt(x));
    let root = opaque(fma(multiply_add(-rough, rough, x), 0.5 / rough, rough));
    let is_own_root = (magnitude(x) == 0u) | (bitcast<u32>(x) == 0x7f800000u);
    return select(select(select(0.0, root, is_finite(root)), nan(), has_sign(x) | is_nan(x)), x, is_own_root);
}

// This is the remainder with the sign of `a`. It is exact, because it divides the significands as integers.
fn float_remainder(a: f32, b: f32) -> f32 {
    if !is_finite(a) | is_nan(b) | (magnitude(b) == 0u) { return nan(); }
    if magnitude(a) < magnitude(b) { return a; }
    let dividend = unpacked(a);
    let divisor = unpacked(b);
    var rest = u64(dividend.x) % u64(divisor.x);
    for (var shift = dividend.y - divisor.y; shift > 0; shift -= 32) {
        rest = (rest << u32(min(shift, 32))) % u64(divisor.x);
    }
    return copy_sign(scaled(f32(u32(rest)), divisor.y), a);
}

fn floor_remainder(a: f32, b: f32) -> f32 {
    let rest = float_remainder(a, b);
    return select(rest, opaque(rest + b), (magnitude(rest) != 0u) & (has_sign(rest) != has_sign(b)));
}

// The magnitude of `x` is the first integer times two to the power of the second.
fn unpacked(x: f32) -> vec2<i32> {
    let exponent = i32(magnitude(x) >> 23u);
    return vec2((bitcast<i32>(x) & 0x7fffff) | select(0x800000, 0, exponent == 0), max(exponent, 1) - 150);
}

// This multiplies by two to the power of `exponent`, in two steps, because that power may not be a float.
fn scaled(x: f32, exponent: i32) -> f32 {
    let first = exponent >> 1u;
    return opaque(x * bitcast<f32>((first + 127) << 23u)) * bitcast<f32>((exponent - first + 127) << 23u);
}

fn exponential2(x: f32) -> f32 {
    let bounded = clamp(x, -200.0, 200.0);
    let whole = round(bounded);
    return select(scaled(exp2(bounded - whole), i32(whole)), x, is_nan(x));
}

// Both forms make up for the rounding of the exponent. The second one splits the logarithm of 2 in two parts, of which
// the first is so short that its multiples are exact.
fn exponential(x: f32) -> f32 {
    if HAS_IEEE_UNITS {
        let exponent = opaque(x * 1.442695041);
        let lost = fma(x, 1.925963034e-8, fma(x, 1.442695041, -exponent));
        let rough = exp2(exponent);
        return select(rough, fma(rough, lost * 0.6931471806, rough), abs(exponent) < 128.0);
    }
    let bounded = clamp(x, -120.0, 120.0);
    let whole = round(bounded * 1.442695041);
    let rest = opaque(bounded - whole * 0.693359375) + whole * 2.12194440e-4;
    return select(scaled(exp2(opaque(rest) * 1.442695041), i32(whole)), x, is_nan(x));
}

fn exponential_minus_1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0))));
    let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
    return select(opaque(exponential(x)) - 1.0, series, magnitude(x) < 0x3f000000u);
}

// The result holds a power of two near the magnitude of `x`, and the natural logarithm of the factor that remains.
fn logarithm_parts(x: f32) -> vec2<f32> {
    let parts = unpacked(x);
    let bits = bitcast<i32>(f32(parts.x));
    let exponent = (bits - 0x3f3504f3) >> 23u;
    let factor = bitcast<f32>(bits - (exponent << 23u));
    let ratio = divide(factor - 1.0, factor + 1.0);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    return vec2(f32(exponent + parts.y), ratio * series);
}

// `of_two` and `of_e` are the logarithms of those numbers to the wanted base.
fn logarithm(x: f32, of_two: f32, of_e: f32) -> f32 {
    let parts = logarithm_parts(x);
    let if_positive = select(x, parts.x * of_two + parts.y * of_e, is_finite(x));
    return select(select(if_positive, nan(), has_sign(x)), -infinity(), magnitude(x) == 0u);
}

fn natural_logarithm(x: f32) -> f32 { return logarithm(x, 0.6931471806, 1.0); }

// The last factor makes up for the rounding of the sum.
fn logarithm_of_1_plus(x: f32) -> f32 {
    let sum = opaque(1.0 + x);
    let kept = opaque(sum - 1.0);
    let correction = select(1.0, x / kept, magnitude(x) < 0x4b000000u);
    return select(opaque(natural_logarithm(sum)) * correction, x, magnitude(kept) == 0u);
}

// The high half of the exponent times the base's power of two is exact, which keeps large results precise.
fn power(base: f32, exponent: f32) -> f32 {
    let is_one = magnitude(base) == 0x3f800000u;
    if (magnitude(exponent) == 0u) | (is_one & (!has_sign(base) | is_inf(exponent))) { return 1.0; }
    if either_is_nan(base, exponent) { return nan(); }
    let is_whole = is_inf(exponent) | (floor(exponent) == exponent);
    let is_odd = is_whole & is_finite(exponent) & (floor(exponent * 0.5) != exponent * 0.5);
    let grows = (magnitude(base) > 0x3f800000u) != has_sign(exponent);
    var result = select(0.0, infinity(), grows);
    if is_finite(base) & (magnitude(base) != 0u) & is_finite(exponent) {
        if has_sign(base) & !is_whole { return nan(); }
        let parts = logarithm_parts(base);
        let limited = clamp(exponent, -1e30, 1e30);
        let high = bitcast<f32>(bitcast<u32>(limited) & 0xfffff000u);
        let exact = opaque(high * parts.x);
        let rest = opaque(opaque(limited - high) * parts.x + limited * (parts.y * 1.442695041));
        let whole = round(exact + rest);
        if abs(whole) < 200.0 { result = scaled(exp2(opaque(exact - whole) + rest), i32(whole)); }
    }
    return select(result, negated(result), has_sign(base) & is_odd);
}

fn sigmoid(x: f32) -> f32 { return 1.0 / opaque(1.0 + opaque(exponential(-x))); }

fn hyperbolic_tangent(x: f32) -> f32 {
    let grown = exponential_minus_1(2.0 * min(abs(x), 20.0));
    return select(copy_sign(divide(grown, grown + 2.0), x), x, is_nan(x));
}

// Near zero this is the Taylor series. Elsewhere it is formula 7.1.26 of Abramowitz and Stegun, as in ATen on a CPU.
fn error_function(x: f32) -> f32 {
    let size = min(abs(x), 6.0);
    let square = size * size;
    let series = 1.0 + square * (-1.0 / 3.0 + square * (0.1 + square * (-1.0 / 42.0 + square * (1.0 / 216.0))));
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let factor = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let result = select(1.0 - factor * exp(-square), 1.128379167 * size * series, size < 0.35);
    return select(copy_sign(result, x), x, is_nan(x));
}

// These are the first bits of 1 / (2 pi), after 160 zeros.
const TURNS = array(0u, 0u, 0u, 0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau);

fn turns_from(bit: i32) -> u64 {
    let word = bit >> 5u;
    return (((u64(TURNS[word]) << 32u) | u64(TURNS[word + 1])) >> u32(32 - (bit & 31))) & 0xfffffffflu;
}

// The result holds the sine and the cosine. The angle becomes a fraction of a turn in 64-bit fixed point, where whole
// turns overflow and vanish, so it is precise however large it is.
fn sine_and_cosine(x: f32) -> vec2<f32> {
    let parts = unpacked(x);
    let bit = min(parts.y, 104) + 160;
    let significand = u64(parts.x);
    let upper = (turns_from(bit) << 32u) | turns_from(bit + 32);
    let turn = significand * upper + ((significand * turns_from(bit + 64)) >> 32u);
    let quadrant = u32((turn + (1lu << 61u)) >> 62u);
    let angle = select(f32(i64(turn << 2u)) * 8.515303950e-20, abs(x), magnitude(x) < 0x3f000000u);
    let s = angle * angle;
    let sine = angle * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0)))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
    let turned = select(vec2(sine, cosine), vec2(cosine, -sine), (quadrant & 1u) != 0u);
    let both = select(turned, -turned, quadrant >= 2u);
    return select(vec2(nan()), vec2(select(both.x, negated(both.x), has_sign(x)), both.y), is_finite(x));
}

fn tangent(x: f32) -> f32 {
    let both = sine_and_cosine(x);
    return divide(both.x, both.y);
}

// ---- Integer functions

fn maximum_T(a: T, b: T) -> T { return max(a, b); }

fn minimum_T(a: T, b: T) -> T { return min(a, b); }

fn trunc_div_T(a: T, b: T) -> T { return select(a / b, -a, b == -1); }

// Vulkan leaves `%` undefined for negative operands.
fn trunc_mod_T(a: T, b: T) -> T { return a - trunc_div_T(a, b) * b; }

fn floor_div_T(a: T, b: T) -> T {
    let rest = trunc_mod_T(a, b);
    return trunc_div_T(a, b) - T((rest != 0) & ((rest < 0) != (b < 0)));
}

fn floor_mod_T(a: T, b: T) -> T { return a - floor_div_T(a, b) * b; }

// The host has put a multiplier into the low half of `reciprocal`, and a shift into the high half.
fn divided_by_size(a: index_t, b: index_t, reciprocal: i64) -> index_t {
    if INDEX_BITS > 32 { return a / b; }
    return index_t((u64(u32(a)) * u64(u32(reciprocal))) >> u32(reciprocal >> 32u));
}

fn shift_left_T(a: T, by: T, width: T) -> T { return select(a << u32(by), 0, (by < 0) | (by >= width)); }

fn shift_right_T(a: T, by: T, width: T) -> T { return a >> u32(select(by, width - 1, (by < 0) | (by >= width))); }

// Mesa 22.3 miscompiles the comparison of a widened i32 with a constant, so the driver must not see the widening.
fn widened_T(x: T) -> i64 { return i64(x) ^ i64(scalars.zero); }

// An integer of fewer than 32 bits is held in an i32. This drops the `spare` bits that it does not have.
fn wrapped(x: i32, spare: u32) -> i32 { return (x << spare) >> spare; }

fn lowest_i32() -> i32 { return -0x7fffffff - 1; }

fn lowest_i64() -> i64 { return -0x7fffffffffffffffli - 1li; }

// ---- Accumulators
// Each has three functions: `empty` gives one without terms, `one` gives one with a single term, and `join` adds two.

struct Sum_T { value: T }

fn empty_Sum_T() -> Sum_T { return Sum_T(0); }

fn one_Sum_T(x: T) -> Sum_T { return Sum_T(x); }

fn join_Sum_T(a: Sum_T, b: Sum_T) -> Sum_T { return Sum_T(a.value + b.value); }

// This is Kahan's compensated sum. In a long row, a plain float total would stop growing.
struct LongSum_f32 { value: f32, lost: f32 }

fn empty_LongSum_f32() -> LongSum_f32 { return LongSum_f32(0.0, 0.0); }

fn one_LongSum_f32(x: f32) -> LongSum_f32 { return LongSum_f32(x, 0.0); }

fn join_LongSum_f32(a: LongSum_f32, b: LongSum_f32) -> LongSum_f32 {
    let term = opaque(b.value + (a.lost + b.lost));
    let total = opaque(a.value + term);
    return LongSum_f32(total, select(0.0, term - opaque(total - a.value), is_finite(total)));
}

struct Product_T { value: T }

fn empty_Product_T() -> Product_T { return Product_T(1); }

fn one_Product_T(x: T) -> Product_T { return Product_T(x); }

fn join_Product_T(a: Product_T, b: Product_T) -> Product_T { return Product_T(a.value * b.value); }

struct Xor_T { value: T }

fn empty_Xor_T() -> Xor_T { return Xor_T(0); }

fn one_Xor_T(x: T) -> Xor_T { return Xor_T(x); }

fn join_Xor_T(a: Xor_T, b: Xor_T) -> Xor_T { return Xor_T(a.value ^ b.value); }

struct Any_T { value: T }

fn empty_Any_T() -> Any_T { return Any_T(0); }

fn one_Any_T(x: T) -> Any_T { return Any_T(x); }

fn join_Any_T(a: Any_T, b: Any_T) -> Any_T { return Any_T(a.value | b.value); }

// A minimum is the maximum of the negated or complemented terms.
struct Max_T { value: T }

fn empty_Max_T() -> Max_T { return Max_T(lowest_T()); }

fn one_Max_T(x: T) -> Max_T { return Max_T(x); }

fn join_Max_T(a: Max_T, b: Max_T) -> Max_T { return Max_T(max(a.value, b.value)); }

// The largest magnitude tells whether any term was NaN, which takes fewer steps than to test each term.
struct Max_f32 { value: f32, largest_bits: u32 }

fn empty_Max_f32() -> Max_f32 { return Max_f32(-infinity(), 0u); }

fn one_Max_f32(x: f32) -> Max_f32 { return Max_f32(x, magnitude(x)); }

fn join_Max_f32(a: Max_f32, b: Max_f32) -> Max_f32 {
    return Max_f32(max(a.value, b.value), max(a.largest_bits, b.largest_bits));
}

fn largest_of(a: Max_f32) -> f32 { return select(a.value, nan(), a.largest_bits > 0x7f800000u); }

// This integer has the order of the floats, with both zeros equal and with NaN above everything.
fn rank_of(x: f32) -> i32 {
    let size = i32(magnitude(x));
    return select(select(size, -size, has_sign(x)), 0x7fffffff, is_nan(x));
}

// This finds the first position of the largest term.
struct ArgMax_T { value: T, position: index_t }

fn empty_ArgMax_T() -> ArgMax_T { return ArgMax_T(lowest_T(), 0x7fffffff); }

fn one_ArgMax_T(x: T, position: index_t) -> ArgMax_T { return ArgMax_T(x, position); }

fn join_ArgMax_T(a: ArgMax_T, b: ArgMax_T) -> ArgMax_T {
    let b_wins = (b.value > a.value) | ((b.value == a.value) & (b.position < a.position));
    return ArgMax_T(max(a.value, b.value), select(a.position, b.position, b_wins));
}

struct Welford_f32 { mean: f32, m2: f32, weight: f32 }

fn empty_Welford_f32() -> Welford_f32 { return Welford_f32(0.0, 0.0, 0.0); }

fn one_Welford_f32(mean: f32, m2: f32, weight: f32) -> Welford_f32 { return Welford_f32(mean, m2, weight); }

fn join_Welford_f32(a: Welford_f32, b: Welford_f32) -> Welford_f32 {
    let weight = a.weight + b.weight;
    let share = select(b.weight / weight, 0.0, weight == 0.0);
    let delta = opaque(b.mean - a.mean);
    return Welford_f32(a.mean + delta * share, a.m2 + b.m2 + delta * opaque(delta * opaque(a.weight * share)), weight);
}

// The lanes of a row exchange their accumulators here, because a shader cannot choose the size of its sub-groups.
var<workgroup> parts_T: array<T, 256>;

// This joins the accumulators of `count` work-items, two or four, whose numbers lie `apart`. All of them join in the
// same order, and so get the same bits.
fn merged_T(own: T, item: u32, apart: u32, count: u32) -> T {
    parts_T[item] = own;
    workgroupBarrier();
    let first = item & ~((count - 1u) * apart);
    var joined = join_T(parts_T[first], parts_T[first + apart]);
    if count == 4u { joined = join_T(joined, join_T(parts_T[first + 2u * apart], parts_T[first + 3u * apart])); }
    workgroupBarrier();
    return joined;
}

// ---- Checks

// An error of an earlier launch stays, because it may be the cause of this one.
fn fail(code: u32) { if errors[0] == 0u { errors[0] = scalars.earlier_errors + code; } }
