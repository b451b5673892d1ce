#ifndef INDUCTOR_EXT_POOL_BACKWARD
#define INDUCTOR_EXT_POOL_BACKWARD
namespace inductor_ext {

template <typename T> std::vector<Wide<T>> inverse_widths(Axis axis) {
  std::vector<Wide<T>> inverses;
  for (Span window : axis.windows()) inverses.push_back(Wide<T>(1) / window.size());
  return inverses;
}

// A stretch is a range of elements that lie in the same bins, and so get the same gradient from an average.
struct Stretch {
  Span elements, bins;
};

inline std::vector<Stretch> stretches(Axis axis) {
  std::vector<Stretch> found;
  int64_t element = 0;
  for (Span bins : axis.covering_bins()) {
    if (found.empty() || !(found.back().bins == bins)) found.push_back({{element, element}, bins});
    found.back().elements.end = ++element;
  }
  return found;
}

// Writes one row from `shares`, which holds what each column of bins gives to it.
template <typename T> inline void spread(const Wide<T>* shares, const std::vector<Stretch>& columns,
                                         const Wide<T>* inverses, int64_t channels, T* row) {
  if (channels == 1) {
    for (const auto& [elements, bins] : columns) {
      Wide<T> sum = 0;
      for (int64_t bin = bins.start; bin < bins.end; ++bin) sum += shares[bin] * inverses[bin];
      std::fill(row + elements.start, row + elements.end, T(sum));
    }
    return;
  }
  for (const auto& [elements, bins] : columns) {
    T* const first = row + elements.start * channels;
    for (int64_t lane = 0; lane < channels; lane += Vector<T>::size()) {
      Vector<T> sum(0);
      for (int64_t bin = bins.start; bin < bins.end; ++bin)
        sum = sum + load_wide(shares + bin * channels + lane) * Vector<T>(inverses[bin]);
      store_narrow(first + lane, sum, channels - lane);
    }
    for (int64_t copy = 1; copy < elements.size(); ++copy) std::copy_n(first, channels, first + copy * channels);
  }
}

// Works out the first row of each stretch of rows, and copies it to the others.
template <typename T> void average_gradient(const Shape& shape, int threads, const T* grad, T* out) {
  if (shape.is_empty()) return;
  const auto layers = stretches(shape.depth), rows = stretches(shape.height), columns = stretches(shape.width);
  const auto by_layer = inverse_widths<T>(shape.depth), by_row = inverse_widths<T>(shape.height);
  const auto by_column = inverse_widths<T>(shape.width);
  const int64_t lane_count = shape.width.bins * shape.channels, row_size = shape.width.size * shape.channels;
  const Scratch<Wide<T>> scratch(lane_count, threads);
  const T* const end = grad + shape.planes * shape.bins() * shape.channels;
  const std::array<int64_t, 3> grid{shape.planes, int64_t(layers.size()), int64_t(rows.size())};

#pragma omp parallel num_threads(threads)
  {
    Wide<T>* const shares = scratch.mine();
    for (Share index(grid); index; ++index) {
      const Stretch layer = layers[index[1]], row = rows[index[2]];
      for (int64_t lane = 0; lane < lane_count; lane += Vector<T>::size()) {
        Vector<T> sum(0);
        for (int64_t d = layer.bins.start; d < layer.bins.end; ++d) {
          for (int64_t h = row.bins.start; h < row.bins.end; ++h) {
            const int64_t bins = (index[0] * shape.depth.bins + d) * shape.height.bins + h;
            sum = sum + load_wide(grad + bins * lane_count + lane, end) * Vector<T>(by_layer[d] * by_row[h]);
          }
        }
        sum.store(shares + lane);
      }
      const T* first = nullptr;
      for (int64_t d = layer.elements.start; d < layer.elements.end; ++d) {
        for (int64_t h = row.elements.start; h < row.elements.end; ++h) {
          T* const here = out + ((index[0] * shape.depth.size + d) * shape.height.size + h) * row_size;
          if (first) {
            std::copy_n(first, row_size, here);
          } else {
            spread(shares, columns, by_column.data(), shape.channels, here);
            first = here;
          }
        }
      }
    }
  }
}

// Visits the bins of some channels of a plane, in order. An index outside the plane is skipped.
template <typename Update> C10_ALWAYS_INLINE void for_each_bin(const Shape& shape, int64_t plane, int64_t first,
                                                               int64_t count, const int64_t* indices, Update update) {
  const int64_t channels = shape.channels, elements = shape.elements(), bins = shape.bins();
  const auto visit = [&](int64_t from, int64_t channel) C10_ALWAYS_INLINE_ATTRIBUTE {
    prefetch(indices + from);
    if (uint64_t(indices[from]) < uint64_t(elements)) update(from, indices[from], channel);
  };
  for (int64_t bin = plane * bins; bin < (plane + 1) * bins; ++bin) {
    if (channels == 1)
      visit(bin, 0);
    else
      for (int64_t channel = 0; channel < count; ++channel) visit(bin * channels + first + channel, channel);
  }
}

// With small windows it is faster to round a whole plane of sums than to test which elements have one.
template <typename T>
void dense_max_gradient(const Shape& shape, int threads, int64_t block, const T* grad, const int64_t* indices, T* out) {
  const int64_t channels = shape.channels, elements = shape.elements();
  const Scratch<Wide<T>> scratch(elements * block, threads);
  const std::array<int64_t, 2> grid{shape.planes, ceil_div(channels, block)};

#pragma omp parallel num_threads(threads)
  {
    Wide<T>* const sums = scratch.mine();
    for (Share part(grid); part; ++part) {
      const int64_t first = part[1] * block, count = std::min(block, channels - first);
      std::memset(sums, 0, elements * count * sizeof(*sums));
      for_each_bin(shape, part[0], first, count, indices, [&](int64_t from, int64_t at, int64_t channel) {
        sums[at * count + channel] += Wide<T>(grad[from]);
      });
      const int64_t run = count == channels ? elements * count : count;
      T* to = out + part[0] * elements * channels + first;
      for (int64_t done = 0; done < elements * count; done += run, to += channels)
        for (int64_t at = 0; at < run; at += Vector<T>::size()) {
          prefetch(to + at);
          store_narrow(to + at, load_wide(sums + done + at), run - at);
        }
    }
  }
}

// One thread scatters all the bins of a channel, so every run adds them in the same order. The sizes tell whether the
// bins of an adaptive pool overlap. For a fixed pool, the caller says so.
template <bool windows_overlap = false, typename T>
void max_gradient(const Shape& shape, int threads, const T* grad, const int64_t* indices, T* out) {
  if (shape.is_empty()) return;
  constexpr int64_t cached_sums = 1 << 18;
  const int64_t channels = shape.channels, elements = shape.elements(), bins = shape.bins();
  const auto overlaps = [](Axis axis) { return windows_overlap || axis.size % axis.bins != 0; };
  const bool keeps_sums = sizeof(T) == 2 && (overlaps(shape.depth) || overlaps(shape.height) || overlaps(shape.width));
  const int64_t widest = shape.planes >= 4 * threads ? channels : std::min<int64_t>(channels, 64);
  const int64_t block = keeps_sums ? std::clamp<int64_t>(cached_sums / elements, 1, widest) : widest;
  const std::array<int64_t, 2> grid{shape.planes, ceil_div(channels, block)};
  const bool zeroes_as_it_goes = block == channels && shape.planes >= threads;
  if (keeps_sums && elements <= (channels == 1 ? 64 : 24) * bins)
    return dense_max_gradient(shape, threads, block, grad, indices, out);
  const Scratch<Wide<T>> scratch(keeps_sums ? elements * block : 0, threads);

#pragma omp parallel num_threads(threads)
  {
    if (!zeroes_as_it_goes) {
      const Span share = my_share(shape.planes * elements * channels);
      std::memset(static_cast<void*>(out + share.start), 0, share.size() * sizeof(T));
#pragma omp barrier
    }
    Wide<T>* const sums = scratch.mine();
    for (Share part(grid); part; ++part) {
      const int64_t first = part[1] * block, count = std::min(block, channels - first);
      T* const plane = out + part[0] * elements * channels + first;
      if (zeroes_as_it_goes) std::memset(static_cast<void*>(plane), 0, elements * channels * sizeof(T));
      const auto scatter = [&](auto update) C10_ALWAYS_INLINE_ATTRIBUTE {
        for_each_bin(shape, part[0], first, count, indices, update);
      };
      if (!keeps_sums) {
        scatter([&](int64_t from, int64_t at, int64_t channel) {
          T& result = plane[at * channels + channel];
          if constexpr (sizeof(T) == 2)
            result = result.x == 0 ? grad[from] : result + grad[from];  // which spares three conversions
          else
            result += grad[from];
        });
        continue;
      }
      scatter([&](int64_t, int64_t at, int64_t channel) { sums[at * block + channel] = 0; });
      scatter([&](int64_t from, int64_t at, int64_t channel) {
        plane[at * channels + channel] = sums[at * block + channel] += Wide<T>(grad[from]);
      });
    }
  }
}

}  // namespace inductor_ext
#endif
