// The functions and accumulators that generated kernels use.
#pragma once

#if __has_include(<sycl/khr/split_headers/math.hpp>) // these take a third of the time to parse
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/kernel_properties.hpp>
#include <sycl/khr/split_headers/atomic.hpp>
#include <sycl/khr/split_headers/group_algorithms.hpp>
#include <sycl/khr/split_headers/groups.hpp>
#include <sycl/khr/split_headers/math.hpp>
#else
#include <sycl/sycl.hpp>
#endif

#define PROPERTY(name) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::name))
#define KERNEL extern "C" SYCL_EXTERNAL PROPERTY(nd_range_kernel<2>)
#define SUB_GROUPS_OF(lanes) PROPERTY(sub_group_size<lanes>)

namespace ext {

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

inline sycl::nd_item<2> this_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<2>(); }

// SYCL's own bfloat16 needs a device library, which a kernel that is loaded from the cache does not get. This type can
// go when the runtime links that library into a loaded image.
struct bfloat16 {
  uint16_t bits;
  explicit bfloat16(float x) {
    uint32_t wide = sycl::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16; // to nearest, ties to even
  }
  explicit operator float() const { return sycl::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T> T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> T minimum(T a, T b) { return a < b || a != a ? a : b; }

// These divisions treat a divisor of -1 apart, because the lowest integer divided by -1 would trap.
template <class T> T trunc_div(T a, T b) {
  return std::is_signed_v<T> && b == T(-1) ? T(0 - uint64_t(a)) : a / b;
}

template <class T> T trunc_mod(T a, T b) {
  if constexpr (std::is_floating_point_v<T>)
    return sycl::fmod(a, b);
  else
    return std::is_signed_v<T> && b == T(-1) ? 0 : a % b;
}

template <class T> bool rounds_down(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }
template <class T> T floor_div(T a, T b) { return trunc_div(a, b) - rounds_down(trunc_mod(a, b), b); }

template <class T> T floor_mod(T a, T b) {
  T rest = trunc_mod(a, b);
  return rounds_down(rest, b) ? rest + b : rest;
}

inline int64_t div32(uint32_t a, uint32_t b) { return a / b; }
inline int64_t mod32(uint32_t a, uint32_t b) { return a % b; }

template <class T> bool shifts_out(T by) { return by < 0 || by >= T(8 * sizeof(T)); }
template <class T> T shift_left(T a, T by) { return shifts_out(by) ? 0 : T(uint64_t(a) << by); }
template <class T> T shift_right(T a, T by) { return shifts_out(by) ? -T(a < 0) : a >> by; }

// Intel's CPU driver can skip a load that some lanes make, if all lanes have the same address. A volatile load is made
// by each lane on its own. This function can go once every supported driver is right.
template <class T> T load_in_each_lane(const T &element) {
  using Narrow = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  using Bits = std::conditional_t<sizeof(T) <= 2, Narrow, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  Bits bits = *reinterpret_cast<const volatile Bits *>(&element);
  return sycl::bit_cast<T>(bits);
}

template <class T> auto atomically(T &target) {
  return sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device>(target);
}

// Every writer of a flag leaves it nonzero, and it is read only once the kernel has ended.
inline bool require(bool holds, const int32_t *flag, int32_t code) {
  if (!holds)
    *const_cast<volatile int32_t *>(flag) = code;
  return holds;
}

// The last, partial iteration is a separate statement, because a mask on every iteration would make a CPU load 16-bit
// values one by one.
template <int lanes, class Index, class Body>
[[gnu::always_inline]] void share_out(Index lane, int64_t length, Body body) {
  Index whole = length / lanes * lanes;
  for (Index start = 0; start < whole; start += lanes)
    [[clang::always_inline]] body(start + lane, start / lanes);
  if (whole < length && whole + lane < length)
    [[clang::always_inline]] body(whole + lane, whole / lanes);
}

// Accumulators. Each work-item calls `add` on its share of a row, and then all that share the row call `merge`.

template <class T> using Widened = std::conditional_t<(sizeof(T) < 4), int32_t, T>;

template <class T, class Op, int identity> struct Fold {
  T value = identity;
  void add(T x) { value = Op()(value, x); }
  template <class Group> void merge(Group group) { value = sycl::reduce_over_group(group, Widened<T>(value), Op()); }
};

template <class T> using Sum = Fold<T, sycl::plus<>, 0>;
template <class T> using Product = Fold<T, sycl::multiplies<>, 1>;
template <class T> using Xor = Fold<T, sycl::bit_xor<>, 0>;
template <class T> using Any = Fold<bool, sycl::bit_or<>, 0>;

// This is Kahan's compensated sum. In a long row, a plain float total would stop growing.
template <class T> struct LongSum : Sum<T> {
  T lost = 0;
  void add(T x) {
    T term = x + lost, total = this->value + term;
    lost = total - total == 0 ? term - (total - this->value) : 0;
    this->value = total;
  }
};

template <class T, bool largest> struct Extreme {
  using Limits = std::numeric_limits<T>;
  static constexpr T top = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr T bottom = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

  T value = largest ? bottom : top;
  void add(T x) { value = largest ? maximum(value, x) : minimum(value, x); }
  template <class Group> void merge(Group group) {
    using Op = std::conditional_t<largest, sycl::maximum<>, sycl::minimum<>>;
    T best = sycl::reduce_over_group(group, Widened<T>(value), Op());
    if constexpr (Limits::has_quiet_NaN)
      best = sycl::any_of_group(group, value != value) ? nan : best;
    value = best;
  }
};

template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// Finds the first position of a NaN, or else the first position of the extreme value.
template <class T, class Index, bool largest> struct ArgExtreme {
  static constexpr Index none = std::numeric_limits<Index>::max();
  static bool same(T a, T b) { return (a == b) | ((a != a) & (b != b)); }

  Extreme<T, largest> best;
  Index position = none;
  void add(T x, Index at) {
    T before = best.value;
    best.add(x);
    position = !same(best.value, before) | (same(x, before) & (at < position)) ? at : position;
  }
  template <class Group> void merge(Group group) {
    T own = best.value;
    best.merge(group);
    position = sycl::reduce_over_group(group, same(own, best.value) ? position : none, sycl::minimum<>());
  }
};

template <class T, class Index> using ArgMax = ArgExtreme<T, Index, true>;
template <class T, class Index> using ArgMin = ArgExtreme<T, Index, false>;

template <class T> struct Welford {
  LongSum<T> running_mean, running_m2, running_weight;
  void add(T other_mean, T other_m2 = 0, T other_weight = 1) {
    T before = weight(), delta = other_mean - mean();
    running_weight.add(other_weight);
    T share = weight() == 0 ? 0 : other_weight / weight();
    running_mean.add(delta * share);
    running_m2.add(other_m2 + delta * (delta * (before * share)));
  }
  template <class Group> void merge(Group group) {
    auto total = [&](T x) { return sycl::reduce_over_group(group, x, sycl::plus<>()); };
    T all = total(weight()), center = total(mean() * (weight() / all)), delta = mean() - center;
    running_m2.value = total(m2() + delta * (delta * weight()));
    running_mean.value = center;
    running_weight.value = all;
  }
  T mean() const { return running_mean.value; }
  T m2() const { return running_m2.value; }
  T weight() const { return running_weight.value; }
};

} // namespace ext
