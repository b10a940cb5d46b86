// The two ways to multiply rows of x by packed weights. Each prepares the rows once, in its own
// form.
#pragma once

#include "cpu/simd.h"
#include "ops/matmul/slab.h"

namespace hotops::HOTOPS_ISA {

constexpr int kSlabVectors = kSlabRows / kLanes;

// A band is neighbouring slabs that are read side by side. One core of a Zen 3 read four streams at
// 20 GB/s, and one stream at 13.
constexpr int kBandSlabs = 4;
constexpr int kBandRows = kBandSlabs * kSlabRows;
constexpr int kBandVectors = kBandSlabs * kSlabVectors;

// The rows of x that meet each load of unpacked weights.
constexpr int kTileTokens = 8 / kSlabVectors;

// The inner loops take this much of a band at a time, so that what they unpack stays in L1.
constexpr int kPassSegments = 16;

// A number for each row of a band.
struct BandFloats {
  Floats vectors[kBandVectors];
};

// Some segments of one band.
struct Pass {
  const SlabLayout& layout;
  const char* slabs[kBandSlabs];  // past `slab_count`, they repeat the last
  int slab_count;
  int first_segment;
  int segments;
  bool invariant;  // a lone token adds in the order of a tile's

  // Where a segment of the pass lies in each slab.
  int64_t offset_of(int segment) const { return layout.offset_of(first_segment + segment); }

  // Word `index` of that segment, for the rows of the band's vector `v`.
  HOTOPS_INLINE Words word(int64_t offset, int index, int v) const {
    return load_bits<Words>(slabs[v / kSlabVectors] + offset + index * kSlabLineBytes +
                            v % kSlabVectors * sizeof(Words));
  }
};

// Asks memory for a band, and then for the next, a little ahead of a loop over its segments. The
// requests are spread over the quads, because a burst of them stalls the core. They go as far as
// L1, since the loop has no time to spare for a wait on L2.
class BandPrefetch {
 public:
  explicit BandPrefetch(const Pass& pass)
      : slab_bytes_(pass.layout.bytes),
        step_(ceil_div(slab_bytes_, pass.layout.segments)),
        slab_end_(pass.slabs[0] + slab_bytes_),
        next_(pass.slabs[0] + pass.layout.codes_start + kLeadBytes +
              step_ * (pass.first_segment - 1)) {
    next_segment();
  }

  // For a band that follows no other.
  static void start(const Pass& pass) {
    for (int64_t offset = 0; offset < lesser(pass.layout.codes_start, kLeadBytes) + kLeadBytes;
         offset += kCacheLine) {
      for (const char* slab : pass.slabs) prefetch(slab + offset, 1);
    }
  }

  // One line more than a segment's codes covers the scales of the usual formats.
  template <int Bits>
  HOTOPS_INLINE void request(int slab, int quad) const {
    HOTOPS_UNROLLED
    for (int line = quad * (Bits + 1) / kSegmentQuads;
         line < (quad + 1) * (Bits + 1) / kSegmentQuads; ++line) {
      __builtin_prefetch(next_ + slab * slab_bytes_ + line * kSlabLineBytes);
    }
  }

  HOTOPS_INLINE void next_segment() {
    next_ += step_;
    if (next_ < slab_end_) return;
    // This step ends a little way into the next band's slabs, and would skip their first lines.
    const char* next_band = slab_end_ + (kBandSlabs - 1) * slab_bytes_;
    for (int slab = 0; slab < kBandSlabs; ++slab) prefetch(next_band + slab * slab_bytes_, step_);
    next_ += (kBandSlabs - 1) * slab_bytes_;
    slab_end_ += kBandSlabs * slab_bytes_;
  }

 private:
  static constexpr int kLeadBytes = 1280;

  int64_t slab_bytes_, step_;
  const char* slab_end_;
  const char* next_;
};

struct FloatSegment {
  float values[kSegmentColumns];
};

// The sums are those of the first half, of the second, and of both.
struct alignas(kCacheLine) Int8Segment {
  int8_t codes[kSegmentColumns];
  uint32_t code_sums[3];  // each as a lane of ByteSums
  float sums[3];
  float scale;
};

// `row` has zeros up to a whole number of segments, each in the order of its quads.
void prepare_row(FloatSegment* to, const float* row, int segments);
void prepare_row(Int8Segment* to, const float* row, int segments);

// Adds the pass's part of the products with x[0] ... x[tokens - 1] to their `sums`.
void multiply_pass(BandFloats* sums, const Pass& pass, const FloatSegment* const* x, int tokens);
void multiply_pass(BandFloats* sums, const Pass& pass, const Int8Segment* const* x, int tokens);

}  // namespace hotops::HOTOPS_ISA
