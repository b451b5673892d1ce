#ifndef INDUCTOR_EXT_BINS
#define INDUCTOR_EXT_BINS
namespace inductor_ext {

struct Axis {
  int64_t size, bins;

  std::vector<Span> windows() const {
    std::vector<Span> spans(bins);
    for (int64_t bin = 0; bin < bins; ++bin) spans[bin] = {bin * size / bins, ceil_div((bin + 1) * size, bins)};
    return spans;
  }
  std::vector<Span> covering_bins() const { return Axis{bins, size}.windows(); }
  int64_t widest() const { return std::min(size / bins + 2, size); }
};

// The sizes of a dense tensor, from the slowest in memory to the fastest. Channels that are not last count as planes.
struct Shape {
  int64_t planes;
  Axis depth, height, width;
  int64_t channels;

  int64_t elements() const { return depth.size * height.size * width.size; }
  int64_t bins() const { return depth.bins * height.bins * width.bins; }
  bool is_empty() const { return !(planes && elements() && bins() && channels); }
};

}  // namespace inductor_ext
#endif
