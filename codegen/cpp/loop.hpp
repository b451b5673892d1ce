// Helpers that every loop needs: vector loads, scratch memory, and a share of the work for each thread.
#ifndef INDUCTOR_EXT_LOOP
#define INDUCTOR_EXT_LOOP
namespace inductor_ext {

template <typename T> using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
template <typename T> using Vector = at::vec::Vectorized<Wide<T>>;

template <typename T> inline Vector<T> load_wide(const T* from) {
  if constexpr (sizeof(T) == 2) {
    Vector<T> values;
    at::vec::load_to_float(from, values);
    return values;
  } else {
    return Vector<T>::loadu(from);
  }
}

// Partial loads are slow, so only the end of the tensor gets one. Elsewhere the spare lanes hold whatever follows.
template <typename T> inline Vector<T> load_wide(const T* from, const T* end) {
  if (C10_LIKELY(end - from >= Vector<T>::size())) return load_wide(from);
  T padded[Vector<T>::size()] = {};
  std::copy(from, end, padded);
  return load_wide(padded);
}

constexpr int64_t usual_lead = 1 << 14;  // bytes

// The CPU's own prefetcher loses track of short rows, and pauses while a loop computes. Prefetching an address outside
// the tensor does no harm.
inline void prefetch(const void* from, int64_t lead = usual_lead) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + lead), 0, 2);
#endif
}

template <typename T> inline void store_narrow(T* to, const Vector<T>& values, int64_t room) {
  if (room >= Vector<T>::size())
    at::vec::convert<T>(values).store(to, Vector<T>::size());
  else
    at::vec::convert<T>(values).store(to, room);
}

inline int64_t ceil_div(int64_t count, int64_t by) { return (count + by - 1) / by; }

struct Span {
  int64_t start, end;
  int64_t size() const { return end - start; }
  bool operator==(const Span& other) const { return start == other.start && end == other.end; }
};

// Uninitialised scratch memory, in whole cache lines for each thread. It is allocated outside the parallel region,
// where a failure can still throw.
template <typename T> class Scratch {
  struct alignas(64) Line {
    T elements[64 / sizeof(T)];
  };
  int64_t lines;
  std::unique_ptr<Line[]> memory;

public:
  // The spare lines take a vector that runs past the end, and keep threads apart.
  Scratch(int64_t size, int threads) : lines(size * sizeof(T) / 64 + 4), memory(new Line[lines * threads]) {}
  T* mine() const { return reinterpret_cast<T*>(memory.get() + lines * omp_get_thread_num()); }
};

inline Span my_share(int64_t count) {
  const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
  return {count * thread / threads, count * (thread + 1) / threads};
}

// Walks over a span of a grid, by default this thread's share, with no division after the first index.
template <size_t rank> class Share {
  std::array<int64_t, rank> grid, index{};
  int64_t end;

public:
  int64_t flat;

  Share(const std::array<int64_t, rank>& grid, Span span) : grid(grid), end(span.end), flat(span.start) {
    for (int64_t dim = rank - 1, rest = flat; dim >= 0 && rest > 0; rest /= grid[dim--]) index[dim] = rest % grid[dim];
  }
  explicit Share(const std::array<int64_t, rank>& grid)
      : Share(grid, my_share(std::accumulate(grid.begin(), grid.end(), int64_t(1), std::multiplies<>()))) {}

  explicit operator bool() const { return flat < end; }
  int64_t operator[](size_t dim) const { return index[dim]; }
  void operator++() {
    ++flat;
    for (int64_t dim = rank - 1; dim >= 0 && ++index[dim] == grid[dim]; --dim) index[dim] = 0;
  }
};

}  // namespace inductor_ext
#endif
