// A pool is reduced in two steps, both in vectors. The first step reduces contiguous runs of the input into each other.
// With many channels last, a run is one position, and the first step is the only one. Otherwise it leaves a row of
// reduced columns. The second step transposes several such rows, so that their windows lie side by side.
#ifndef INDUCTOR_EXT_POOL
#define INDUCTOR_EXT_POOL
namespace inductor_ext {

enum class Fold { average, maximum, maximum_with_indices };

template <Fold fold, typename T> struct Folder {
  using Value = Wide<T>;
  using Values = Vector<T>;
  // Positions in a plane are held as the bits of values, so that the same masks and transposes serve both.
  using Position = at::vec::int_same_size_t<Value>;
  using Positions = at::vec::Vectorized<Position>;
  static constexpr bool with_indices = fold == Fold::maximum_with_indices;
  static constexpr int64_t lanes = Values::size();

  struct Partial {
    Values values, positions;
  };

  struct Row {
    Value *values, *positions;

    Row operator+(int64_t offset) const { return {values + offset, positions + (with_indices ? offset : 0)}; }
    Partial get() const { return {Values::loadu(values), with_indices ? Values::loadu(positions) : Values(0)}; }
    void set(const Partial& partial) const {
      partial.values.store(values);
      if constexpr (with_indices) partial.positions.store(positions);
    }
  };

  static Partial choose(const Partial& held, const Partial& next, const Values& mask) {
    return {Values::blendv(held.values, next.values, mask), Values::blendv(held.positions, next.positions, mask)};
  }

  // Eager picks the last NaN, or else the first of the largest.
  static Partial combine(const Partial& held, const Partial& next, bool is_in_order) {
    if constexpr (fold == Fold::average) return {held.values + next.values, held.positions};
    if constexpr (fold == Fold::maximum) return {at::vec::maximum(held.values, next.values), held.positions};
    const Values is_larger = next.values > held.values, is_nan = next.values != next.values;
    if (is_in_order) return choose(held, next, is_larger | is_nan);
    const Positions before = at::vec::cast<Position>(held.positions), now = at::vec::cast<Position>(next.positions);
    const Values is_earlier = at::vec::cast<Value>(now < before), is_later = at::vec::cast<Value>(now > before);
    const Values wins_as_nan = is_nan & (is_later | (held.values == held.values));
    return choose(held, next, is_larger | wins_as_nan | ((next.values == held.values) & is_earlier));
  }

  // Returns how many bytes ahead to prefetch, if the next loads are `elements` further on.
  static int64_t lead_for(int64_t elements) {
    const int64_t bytes = elements * sizeof(T);
    return bytes > 16 * usual_lead ? usual_lead : std::max(bytes, usual_lead / 4);
  }

  // Reduces runs of `run` positions into `row`. The position that each lane keeps is that of the start of its run.
  static C10_ALWAYS_INLINE void fold_runs(const Shape& shape, const T* plane, const T* end, Span layers, Span rows,
                                          Span columns, int64_t run, int64_t lead, Row row) {
    const int64_t channels = shape.channels;
    const auto for_each_run = [&](auto replace, auto merge) C10_ALWAYS_INLINE_ATTRIBUTE {
      const auto whole = [](const Partial& held, const Partial& next, int64_t) { return combine(held, next, true); };
      const auto part = [](const Partial& held, const Partial& next, int64_t count) {
        return choose(held, combine(held, next, true), Values::arange(0, 1) < Values(count));
      };
      replace((layers.start * shape.height.size + rows.start) * shape.width.size + columns.start);
      for (int64_t d = layers.start, done = run; d < layers.end; ++d) {
        for (int64_t h = rows.start; h < rows.end; ++h, done = 0) {
          const int64_t first = (d * shape.height.size + h) * shape.width.size;
          int64_t column = columns.start + done;
          for (; column + run <= columns.end; column += run) merge(first + column, run * channels, whole);
          if (column < columns.end) merge(first + column, (columns.end - column) * channels, part);
        }
      }
    };
    const auto read = [&](int64_t position, int64_t lane) {
      const T* const from = plane + position * channels + lane;
      prefetch(from, lead);
      return Partial{load_wide(from, end), c10::bit_cast<Value>(Position(position))};
    };
    // Reducing one vector at a time keeps the result in a register, but walks over the window once for each vector.
    const int64_t volume = layers.size() * rows.size() * columns.size() * channels;
    if (run * channels > (volume > 4096 ? lanes : 4 * lanes)) {
      return for_each_run(
          [&](int64_t position) {
            for (int64_t lane = 0; lane < run * channels; lane += lanes) (row + lane).set(read(position, lane));
          },
          [&](int64_t position, int64_t length, auto join) {
            for (int64_t lane = 0; lane < length; lane += lanes)
              (row + lane).set(join((row + lane).get(), read(position, lane), length - lane));
          });
    }
    for (int64_t lane = 0; lane < run * channels; lane += lanes) {
      Partial held;
      for_each_run([&](int64_t position) { held = read(position, lane); },
                   [&](int64_t position, int64_t length, auto join) {
                     if (lane < length) held = join(held, read(position, lane), length - lane);
                   });
      (row + lane).set(held);
    }
  }

  static void by_channel(const Shape& shape, int threads, const T* x, T* out, int64_t* indices) {
    const auto layers = shape.depth.windows(), rows = shape.height.windows(), columns = shape.width.windows();
    const int64_t channels = shape.channels, plane_size = shape.elements() * channels;
    const int64_t lead = lead_for(shape.width.size * channels);  // the window's next row
    // Eager sums a global average in a cascade. To be as accurate, long rows are summed in pieces.
    const int64_t piece = fold == Fold::average ? 4096 : shape.width.size, pitch = ceil_div(channels, lanes) * lanes;
    const Scratch<Value> values(2 * pitch, threads), positions(2 * pitch, threads);
    const std::array<int64_t, 4> grid{shape.planes, shape.depth.bins, shape.height.bins, shape.width.bins};

#pragma omp parallel num_threads(threads)
    {
      const Row row{values.mine(), positions.mine()}, next = row + pitch;
      for (Share bin(grid); bin; ++bin) {
        const Span d = layers[bin[1]], h = rows[bin[2]], w = columns[bin[3]];
        for (int64_t start = w.start; start < w.end; start += piece) {
          const Span part{start, std::min(start + piece, w.end)};
          const Row into = start == w.start ? row : next;
          fold_runs(shape, x + bin[0] * plane_size, x + shape.planes * plane_size, d, h, part, 1, lead, into);
          for (int64_t lane = 0; start != w.start && lane < channels; lane += lanes)
            (row + lane).set(combine((row + lane).get(), (next + lane).get(), true));
        }
        const Values area(d.size() * h.size() * w.size());
        for (int64_t lane = 0; out && lane < channels; lane += lanes) {
          const Values held = (row + lane).get().values;
          store_narrow(out + bin.flat * channels + lane, fold == Fold::average ? held / area : held, channels - lane);
        }
        for (int64_t lane = 0; with_indices && indices && lane < channels; ++lane)
          indices[bin.flat * channels + lane] = c10::bit_cast<Position>(row.positions[lane]);
      }
    }
  }

  static void transpose(Row from, int64_t pitch, int64_t length, Row to) {
    for (int64_t at = 0; at < length; at += lanes) {
      at::vec::transpose_mxn<Value, lanes, lanes>(from.values + at, pitch, to.values + at * lanes, lanes);
      if constexpr (with_indices)
        at::vec::transpose_mxn<Value, lanes, lanes>(from.positions + at, pitch, to.positions + at * lanes, lanes);
    }
  }

  static Partial fold_columns(Row transposed, Span window, int64_t channels) {
    const auto column = [&](int64_t at) {
      const Partial partial = (transposed + at * channels * lanes).get();
      return Partial{partial.values, at::vec::cast<Value>(at::vec::cast<Position>(partial.positions) + Positions(at))};
    };
    Partial held = column(window.start);
    for (int64_t at = window.start + 1; at < window.end; ++at) held = combine(held, column(at), false);
    return held;
  }

  static void store_rows(const Value* columns, int64_t length, int64_t rows, T* out, int64_t pitch) {
    for (int64_t at = 0; at < length; at += lanes) {
      Value square[lanes * lanes];
      at::vec::transpose_mxn<Value, lanes, lanes>(columns + at * lanes, lanes, square, lanes);
      for (int64_t row = 0; row < rows; ++row)
        store_narrow(out + row * pitch + at, Values::loadu(square + row * lanes), length - at);
    }
  }

  static void by_row(const Shape& shape, int threads, const T* x, T* out, int64_t* indices) {
    constexpr int64_t cached = 256;  // elements of a row
    // Long runs are faster to reduce, but leave more to transpose, which only tall windows make up for.
    const int64_t short_run = shape.depth.widest() * shape.height.widest() >= 16 ? 256 : 32;
    const auto layers = shape.depth.windows(), rows = shape.height.windows(), columns = shape.width.windows();
    const int64_t channels = shape.channels, plane_size = shape.elements() * channels, widest = shape.width.widest();
    const bool is_wide = widest > 3 * short_run;  // then a row is one window, which is folded down to a short run
    const int64_t group = is_wide ? 1 : std::clamp<int64_t>(cached / (widest * channels), 1, shape.width.bins);
    const int64_t pitch = ceil_div((is_wide ? short_run : group * widest) * channels, lanes) * lanes;
    const Scratch<Value> values(2 * lanes * pitch, threads), positions(with_indices * 2 * lanes * pitch, threads);
    const bool turns_back = !with_indices && out && group * channels >= lanes;  // or each result is stored alone
    const Scratch<Value> columns_of_results(turns_back * (group * channels + lanes) * lanes, threads);
    const int64_t groups = ceil_div(shape.width.bins, group);
    const int64_t row_count = shape.planes * shape.depth.bins * shape.height.bins;
    const int64_t tile_rows = std::clamp<int64_t>(row_count * groups / (4 * threads), 1, lanes);
    const int64_t lead = lead_for(tile_rows * plane_size / (shape.depth.bins * shape.height.bins));  // the next tile
    const std::array<int64_t, 2> grid{ceil_div(row_count, tile_rows), groups};

#pragma omp parallel num_threads(threads)
    {
      const Row folded{values.mine(), positions.mine()}, transposed = folded + lanes * pitch;
      Value* const results = columns_of_results.mine();
      for (int64_t at = 0; at < lanes * pitch; at += lanes) (folded + at).set({Values(0), Values(0)});
      for (Share tile(grid); tile; ++tile) {
        const Span bins{tile[1] * group, std::min((tile[1] + 1) * group, shape.width.bins)};
        const Span stretch{columns[bins.start].start, columns[bins.end - 1].end};
        const Span mine{tile[0] * tile_rows, std::min((tile[0] + 1) * tile_rows, row_count)};
        const int64_t run = is_wide ? short_run : stretch.size();
        Value heights[lanes] = {};
        for (Share row(std::array{shape.planes, shape.depth.bins, shape.height.bins}, mine); row; ++row) {
          const Span d = layers[row[1]], h = rows[row[2]];
          const Row into = folded + (row.flat - mine.start) * pitch;
          fold_runs(shape, x + row[0] * plane_size, x + shape.planes * plane_size, d, h, stretch, run, lead, into);
          heights[row.flat - mine.start] = d.size() * h.size();
        }
        transpose(folded, pitch, run * channels, transposed);

        for (int64_t bin = bins.start; bin < bins.end; ++bin) {
          const Span window{columns[bin].start - stretch.start, std::min(columns[bin].end - stretch.start, run)};
          const Values area = Values::loadu(heights) * Values(columns[bin].size());
          for (int64_t channel = 0; channel < channels; ++channel) {
            const Partial result = fold_columns(transposed + channel * lanes, window, channels);
            const Values pooled = fold == Fold::average ? result.values / area : result.values;
            if (turns_back) {
              pooled.store(results + ((bin - bins.start) * channels + channel) * lanes);
              continue;
            }
            T narrow[lanes];
            Position found[lanes];
            store_narrow(narrow, pooled, lanes);
            result.positions.store(found);
            for (int64_t lane = 0; lane < mine.size(); ++lane) {
              const int64_t at = ((mine.start + lane) * shape.width.bins + bin) * channels + channel;
              if (out) out[at] = narrow[lane];
              if (with_indices && indices) indices[at] = found[lane];
            }
          }
        }
        if (turns_back)
          store_rows(results, bins.size() * channels, mine.size(),
                     out + (mine.start * shape.width.bins + bins.start) * channels, shape.width.bins * channels);
      }
    }
  }
};

template <Fold fold, typename T>
void pool(const Shape& shape, int threads, const T* x, T* out, int64_t* indices = nullptr) {
  if (shape.is_empty()) return;
  const auto is_kept = [](Axis axis) { return axis.size == axis.bins; };
  if (out && !indices && is_kept(shape.depth) && is_kept(shape.height) && is_kept(shape.width)) {
#pragma omp parallel num_threads(threads)
    {
      const Span share = my_share(shape.planes * shape.elements() * shape.channels);
      std::copy(x + share.start, x + share.end, out + share.start);
    }
  } else if (shape.channels >= 8) {
    Folder<fold, T>::by_channel(shape, threads, x, out, indices);
  } else {
    Folder<fold, T>::by_row(shape, threads, x, out, indices);
  }
}

}  // namespace inductor_ext
#endif
