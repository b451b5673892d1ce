// A depthwise filter. A block of a row is widened, padded and split into one row for each phase of the stride. In those
// rows, the inputs that one tap reads for neighbouring outputs lie side by side, and load as a vector.
#ifndef INDUCTOR_EXT_CONV
#define INDUCTOR_EXT_CONV
namespace inductor_ext {

template <int count, typename Body> C10_ALWAYS_INLINE void unrolled(Body body) {
#pragma GCC unroll 32
  for (int at = 0; at < count; ++at) body(at);
}

struct Rows {
  int64_t batch, channels, inputs, outputs;
};

template <int64_t taps, int64_t stride, int64_t left, int64_t dilation> struct Depthwise {
  static constexpr int64_t reach = (taps - 1) * dilation, phases = std::min(stride, reach + 1);

  // Each step may write up to one vector too much, which the next step overwrites.
  template <typename T> static void pad(const T* row, int64_t length, const T* end, Span stretch, Wide<T>* padded) {
    const auto write = [&](int64_t start, int64_t stop, auto values) C10_ALWAYS_INLINE_ATTRIBUTE {
      for (int64_t at = start; at < stop; at += Vector<T>::size()) values(at).store(padded + (at - stretch.start));
    };
    const auto zeros = [](int64_t) { return Vector<T>(0); };
    const int64_t first = std::clamp<int64_t>(0, stretch.start, stretch.end);
    const int64_t last = std::clamp(length, first, stretch.end);
    write(stretch.start, first, zeros);
    write(first, last, [&](int64_t at) {
      prefetch(row + at);
      return load_wide(row + at, end);
    });
    write(last, stretch.end, zeros);
  }

  // A perfect shuffle of n values doubles each index, modulo n - 1. Repeated shuffles multiply the index by n / stride,
  // which sorts the values by phase.
  template <typename Value> static void deal(const Value* padded, int64_t steps, Value* dealt, int64_t pitch) {
    using Values = Vector<Value>;
    constexpr int64_t lanes = Values::size();
    for (int64_t step = 0; step < steps; step += 2 * lanes) {
      std::array<Values, 2 * stride> deck;
      unrolled<2 * stride>([&](int at) { deck[at] = Values::loadu(padded + step * stride + at * lanes); });
      if constexpr (stride == 2) {
        const auto old = deck;
        unrolled<2>([&](int at) { std::tie(deck[at], deck[at + 2]) = deinterleave2(old[2 * at], old[2 * at + 1]); });
      } else {
#pragma GCC unroll 8
        for (int64_t factor = 1; factor < 2 * lanes; factor *= 2) {
          const auto old = deck;
          unrolled<stride>(
              [&](int at) { std::tie(deck[2 * at], deck[2 * at + 1]) = interleave2(old[at], old[at + stride]); });
        }
      }
      unrolled<2 * phases>([&](int at) { deck[at].store(dealt + at / 2 * pitch + step + at % 2 * lanes); });
    }
  }

  template <typename T>
  static void apply(const T* weights, Wide<T> bias, const Wide<T>* dealt, int64_t pitch, int64_t count, T* out) {
    Wide<T> filter[taps];
    std::copy_n(weights, taps, filter);
    for (int64_t at = 0; at < count; at += Vector<T>::size()) {
      Vector<T> sum(0);
      unrolled<taps>([&](int64_t tap) {
        const Wide<T>* const met = dealt + tap * dilation % stride * pitch + tap * dilation / stride;
        sum = at::vec::fmadd(Vector<T>::loadu(met + at), Vector<T>(filter[tap]), sum);
      });
      store_narrow(out + at, sum + Vector<T>(bias), count - at);
    }
  }

  template <typename T>
  static void convolve(const Rows& rows, int threads, const T* x, const T* weight, const T* bias, T* out) {
    if (rows.outputs == 0) return;
    constexpr int64_t lanes = Vector<T>::size(),
                      cached = std::max({1024 / stride, 4 * reach / stride, 8 * lanes});  // steps
    // A long row is cut into blocks. Several short rows are split at once, or each load would wait for the stores just
    // before it.
    const int64_t blocks = ceil_div(rows.outputs, cached), block = ceil_div(rows.outputs, blocks);
    const int64_t steps = block + reach / stride, together = std::max<int64_t>(cached / steps, 1);
    const int64_t pitch = (ceil_div(together * steps, 2 * lanes) * 2 + 1) * lanes;
    const Scratch<Wide<T>> scratch(pitch * (stride + phases), threads);
    const T* const end = x + rows.batch * rows.channels * rows.inputs;
    const std::array<int64_t, 3> grid{rows.batch, rows.channels, ceil_div(rows.outputs, block)};

#pragma omp parallel num_threads(threads)
    {
      Wide<T>* const padded = scratch.mine();
      Wide<T>* const dealt = stride == 1 ? padded : padded + pitch * stride;
      std::fill_n(padded, pitch * (stride + phases), 0);
      for (Share read(grid), written(grid); read;) {
        int64_t filled = 0;
        for (; read && filled < together * steps; ++read, filled += steps) {
          const int64_t row = read[0] * rows.channels + read[1], start = read[2] * block * stride - left;
          pad(x + row * rows.inputs, rows.inputs, end, {start, start + steps * stride}, padded + filled * stride);
        }
        if constexpr (stride > 1) deal(padded, filled, dealt, pitch);
        for (int64_t step = 0; step < filled; ++written, step += steps) {
          const int64_t channel = written[1], row = written[0] * rows.channels + channel, first = written[2] * block;
          apply(weight + channel * taps, bias ? Wide<T>(bias[channel]) : 0, dealt + step, pitch,
                std::min(block, rows.outputs - first), out + row * rows.outputs + first);
        }
      }
    }
  }

  template <typename T> static void convolve(const Rows& rows, int threads, const T* x, const T* weight, T* out) {
    convolve<T>(rows, threads, x, weight, nullptr, out);
  }
};

}  // namespace inductor_ext
#endif
