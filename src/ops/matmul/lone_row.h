// A lane group's product of part of a slab with a lone row of x, on tensor cores.
//
// Such a kernel lasts a few microseconds, so every instruction on a group's path shows. Each group
// streams its own codes through a ring, and makes them float16 in one or two instructions,
// unscaled.
//
// With one token, the product's eight columns are free: each takes another chunk of 16 of x's
// columns, and zeros elsewhere. So a step of 128 columns leaves a sum for each chunk, and a lane
// scales only four sums, however small the groups are.
#pragma once

#include "gpu/mma.h"
#include "gpu/reduce.h"
#include "gpu/word_math.h"
#include "ops/matmul/slab_plan.h"

namespace hotops::gpu {

// A row of x in shared memory, as float16. Each chunk of a bfloat16 row has its own power of two.
class StagedRow {
 public:
  struct alignas(8) Chunk {
    float unit;
    float sum;  // of its true values, for the zero points
  };

  HOTOPS_DEVICE StagedRow(char* memory, int steps)
      : values_(reinterpret_cast<Float16*>(memory)),
        chunks_(reinterpret_cast<Chunk*>(values_ + steps * LoneRowTile::kStepColumns)),
        columns_(steps * LoneRowTile::kStepColumns) {}

  // Whether this lane's group has any of the row to put, if the lane's pack starts at `column`.
  HOTOPS_DEVICE bool reaches(int column) const { return column - 8 * lane_index() < columns_; }

  // The whole group calls it, with neighbouring packs. Those past the row's end are zeros.
  template <Encoding Kind, class T>
  HOTOPS_DEVICE void put(int column, const Pack<T>& pack) const {
    Floats<8> x = pack.values();
    Chunk chunk{1, 0};
    if constexpr (is_integer(Kind)) {
      chunk.sum = lane_sum(((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])), 2);
    }
    uint4 halves = pack.bits;
    if constexpr (kIsBFloat16<T>) {
      // All that are at least 2^-31 of the largest stay exact.
      const auto larger = [&](int i) { return fmaxf(fabsf(x[i]), fabsf(x[i + 1])); };
      const float peak = fmaxf(fmaxf(larger(0), larger(2)), fmaxf(larger(4), larger(6)));
      const uint32_t exponent = greater(bit_cast<uint32_t>(lane_max(peak, 2)) >> 23, 15U) - 14;
      chunk.unit = bit_cast<float>(exponent << 23);
#pragma unroll
      for (float& value : x.values) value *= bit_cast<float>((254 - exponent) << 23);
      halves = Pack<Float16>::round(x).bits;
    }
    if (column >= columns_) return;
    Pack<Float16>{halves}.store(values_ + column);
    if (lane_index() % 2 == 0) chunks_[column / LoneRowTile::kChunkColumns] = chunk;
  }

  template <class T>
  HOTOPS_DEVICE static Pack<T> pack_of(const T* row, int depth, int column) {
    return column < depth ? Pack<T>::load(row + column) : Pack<T>{};
  }

  // Whole groups of threads take the packs in turns, and each has loaded its first.
  template <Encoding Kind, class T>
  HOTOPS_DEVICE void copy(Pack<T> pack, const T* row, int depth, int thread, int threads) const {
#pragma unroll 1
    for (int column = 8 * thread; reaches(column); column += 8 * threads) {
      const Pack<T> next = pack_of(row, depth, column + 8 * threads);
      put<Kind>(column, pack);
      pack = next;
    }
  }

  HOTOPS_DEVICE Chunk chunk(int index) const { return chunks_[index]; }

  // This lane's part of a chunk, as a B fragment.
  HOTOPS_DEVICE uint2 fragment(int index) const {
    const auto* words = reinterpret_cast<const uint32_t*>(values_) + 8 * index + lane_index() % 4;
    return {words[0], words[4]};
  }

 private:
  Float16* values_;
  Chunk* chunks_;
  int columns_;
};

// Each group has 16 sums in shared memory.
HOTOPS_DEVICE float* sums_of_group(int group) { return shared_memory<float>() + group * kSlabRows; }

// After a barrier: a row's total over `groups` groups from `first` on.
HOTOPS_DEVICE float total_of_groups(int first, int groups, int row) {
  float total = 0;
#pragma unroll 4
  for (int group = 0; group < groups; ++group) total += sums_of_group(first + group)[row];
  return total;
}

// What the groups of a launch share.
struct LoneRowLaunch {
  LoneRowFormat format;
  int depth;
  int steps;
  int split_shift;  // the depth groups of a band are two to this power
  int group_steps;  // of each of them
  int ring_bytes;   // likewise
  int rings_at;     // in shared memory, after the sums
  int inputs_at;

  LoneRowLaunch(const SlabNeeds& needs, const SlabPolicy& policy)
      : format(needs.lone_row_format),
        depth(static_cast<int>(needs.depth)),
        steps(ceil_div(depth, LoneRowTile::kStepColumns)),
        split_shift(__builtin_ctz(policy.depth_groups)),
        group_steps(ceil_div(steps, policy.depth_groups)),
        ring_bytes(LoneRowTile::ring_bytes(code_bits(format.encoding), group_steps)),
        rings_at(LoneRowTile::sum_bytes(policy.threads / kGroupLanes)),
        inputs_at(rings_at + policy.threads / kGroupLanes * ring_bytes) {}

  // The place after so many staged rows.
  HOTOPS_DEVICE char* after_rows(int rows) const {
    return shared_memory<char>() + inputs_at + rows * LoneRowTile::staged_bytes(steps);
  }
  HOTOPS_DEVICE StagedRow staged_row(int index = 0) const { return {after_rows(index), steps}; }

  HOTOPS_DEVICE int band() const { return group_index() >> split_shift; }
  HOTOPS_DEVICE int first_step() const {
    return (group_index() & ((1 << split_shift) - 1)) * group_steps;
  }
  HOTOPS_DEVICE int end_step() const { return lesser(first_step() + group_steps, steps); }
  HOTOPS_DEVICE float total_of_band(int band, int row) const {
    return total_of_groups(band << split_shift, 1 << split_shift, row);
  }
};

// A lane has four rows, with a quad of each for the chunks of one half of the group. It is an A
// fragment's rows g and g + 8 twice over, so each product is made twice.
template <Encoding Kind>
class LoneRowSlab {
 public:
  // A null slab gives zeros. This may come before the wait for the previous kernel.
  HOTOPS_DEVICE LoneRowSlab(const LoneRowLaunch& plan, const char* slab)
      : format_(plan.format),
        slab_(slab),
        ring_(shared_memory<char>() + plan.rings_at + group_index() * plan.ring_bytes),
        first_(plan.first_step()),
        end_(slab != nullptr ? plan.end_step() : 0) {
    // The first lanes copy a step's scales, and those of the other half its zero points.
    const int offset = lane_index() % 16 * kPackBytes;
    factor_bytes_ = half() == 0 ? kSlabRows * format_.scale_bytes : kSlabRows;
    const bool copies =
        (half() == 0 || format_.zero_points >= 0) &&
        offset < factor_bytes_ * greater(LoneRowTile::kStepColumns >> format_.group_shift, 1);
    factors_ = copies ? offset + (half() == 0 ? 0 : format_.zero_points) : -1;
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) fetch(first_ + i, ring_ + i * kStageBytes);
    if (slab != nullptr && format_.row_scales >= 0 && lane_index() == 0)
      prefetch_line(slab + format_.row_scales);
  }

  // Leaves the sums, times `factor`, in the group's place.
  HOTOPS_DEVICE void multiply(const StagedRow& x, float factor = 1) {
    const bool has_row_scale = slab_ != nullptr && format_.row_scales >= 0;
    const int row = 4 * row_quad() + lane_index() % 4;
    const float row_scale =
        has_row_scale ? reinterpret_cast<const float*>(slab_ + format_.row_scales)[row] : 1;
    Floats<4> sums{};
    char* stage = ring_;
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      await_copies<kStages - 1>();
      warp_barrier();
      const Step held = read(stage, step);
      warp_barrier();
      fetch(step + kStages, stage);
      add_step(sums, held, x, step);
      stage = stage == ring_ + (kStages - 1) * kStageBytes ? ring_ : stage + kStageBytes;
    }
    // Each exchange halves the rows that a lane is left with.
    const auto exchange = [](float even, float odd, int bit) {
      const bool is_odd = (lane_index() & bit) != 0;
      return (is_odd ? odd : even) + shuffle_xor(is_odd ? even : odd, bit);
    };
    float total = exchange(exchange(sums[0], sums[1], 1), exchange(sums[2], sums[3], 1), 2);
    total += shuffle_xor(total, kGroupLanes / 2);
    if (half() == 0) sums_of_group(group_index())[row] = total * row_scale * factor;
  }

 private:
  static constexpr int kPacks = code_bits(Kind) / 2;  // of a lane in a step
  static constexpr int kPackStride = kGroupLanes * kPackBytes;
  static constexpr int kStepBytes = kPacks * kPackStride;
  static constexpr int kStages = LoneRowTile::stages(code_bits(Kind));
  static constexpr int kStageBytes = LoneRowTile::stage_bytes(code_bits(Kind));
  static constexpr int kZeroPointsAt = kStageBytes - LoneRowTile::kZeroPointBytes;

  struct Step {
    uint4 codes[kPacks];
    uint32_t scales[Kind == Encoding::e2m1 ? 1 : kPacks];
    uint32_t zero_points;
  };

  HOTOPS_DEVICE static int half() { return lane_index() / 16; }
  HOTOPS_DEVICE static int row_quad() { return lane_index() / 4 % 4; }

  // The chunk of a step that a half of the group has in its `product`-th product.
  HOTOPS_DEVICE static int chunk_of(int product, int half) {
    return kPacks == 4 ? 2 * product + half : product / 2 * 4 + 2 * half + product % 2;
  }
  // The one whose sums this lane gets.
  HOTOPS_DEVICE static int own_chunk() { return chunk_of(lane_index() % 4, half()); }

  // Lines two apart would share their banks.
  HOTOPS_DEVICE static int swizzled(int offset) { return offset ^ (offset >> 2 & 2 * kPackBytes); }

  HOTOPS_DEVICE int group_of(int column) const {
    return lesser(column >> format_.group_shift, format_.last_group);
  }

  HOTOPS_DEVICE void fetch(int step, char* stage) const {
    if (step < end_) {
      const int own = lane_index() * kPackBytes;
      const int start = step * kStepBytes + own;
#pragma unroll
      for (int i = 0; i < kStepBytes; i += kPackStride) {
        copy_async(stage + swizzled(own) + i, slab_ + format_.codes + start + i,
                   start + i < format_.code_bytes);
      }
      if (factors_ >= 0) {
        copy_async(stage + (half() == 0 ? kStepBytes : kZeroPointsAt) + own % 256,
                   slab_ + factors_ + group_of(step * LoneRowTile::kStepColumns) * factor_bytes_,
                   true);
      }
    }
    commit_copies();
  }

  HOTOPS_DEVICE Step read(const char* stage, int step) const {
    const int own =
        swizzled((lane_index() % 4 + 4 * half()) * kSlabLineBytes + row_quad() * kPackBytes);
    Step held;
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      held.codes[i] = *reinterpret_cast<const uint4*>(stage + own + i * kPackStride);

    const int first_column = step * LoneRowTile::kStepColumns;
    const int group = group_of(first_column + own_chunk() * LoneRowTile::kChunkColumns);
    const int quad = (group - group_of(first_column)) * 4 + row_quad();
    if constexpr (Kind == Encoding::e2m1) {
      held.scales[0] = reinterpret_cast<const uint32_t*>(stage + kStepBytes)[quad];
    } else {
      const bool is_wide = kPacks == 4 && format_.scale_dtype == DType::float32;
      const auto* scales = reinterpret_cast<const uint2*>(stage + kStepBytes);
#pragma unroll
      for (int i = 0; i < kPacks / 2; ++i) {
        const uint2 words = scales[is_wide ? 2 * quad + i : quad];
        held.scales[2 * i] = words.x;
        held.scales[2 * i + 1] = words.y;
      }
    }
    held.zero_points = 0x01010101U << (code_bits(Kind) - 1);
    if (is_integer(Kind) && format_.zero_points >= 0)
      held.zero_points = reinterpret_cast<const uint32_t*>(stage + kZeroPointsAt)[quad];
    return held;
  }

  // The two words of float16 for a quad. Integers become subnormal numbers, as they are.
  HOTOPS_DEVICE static void decode(uint32_t& first, uint32_t& second, uint32_t word, int nibble) {
    if constexpr (Kind == Encoding::e4m3) {
      halves_of_codes(first, second, word);
    } else if constexpr (Kind == Encoding::e2m1) {
      // Each byte becomes the upper one of its float16.
      word = nibble == 0 ? (word & 0x07070707) * 2 + (word & 0x08080808) * 16
                         : (word >> 3 & 0x0e0e0e0e) | (word & 0x80808080);
      first = word << 8 & 0xff00ff00;
      second = word & 0xff00ff00;
    } else {
      const uint32_t mask = in_both_halves(Kind == Encoding::int8 ? 0xff : 0xf << 4 * nibble);
      first = word & mask;
      second = word >> 8 & mask;
    }
  }

  // What decode() divides this lane's own chunk by.
  HOTOPS_DEVICE static float decoded_unit() {
    if (Kind == Encoding::int4 && lane_index() % 2 == 1) return 0x1p20F;
    return is_integer(Kind) ? 0x1p24F : Kind == Encoding::e2m1 ? 0x1p14F : 1;
  }

  HOTOPS_DEVICE Floats<4> scales_of(const Step& step) const {
    const auto widened = [](auto type, uint32_t low, uint32_t high) {
      const Floats<2> a = floats_of_word<decltype(type)>(low);
      const Floats<2> b = floats_of_word<decltype(type)>(high);
      return Floats<4>{{a[0], a[1], b[0], b[1]}};
    };
    const DType dtype = format_.scale_dtype;
    if constexpr (Kind == Encoding::e2m1) {
      if (dtype == DType::uint8) {
        const auto power = [&](int i) {
          return power_of_two<float>(step.scales[0] >> 8 * i & 0xff);
        };
        return {{power(0), power(1), power(2), power(3)}};
      }
      uint32_t low = 0, high = 0;
      halves_of_codes(low, high, step.scales[0]);
      return widened(Float16{}, low, high);
    } else {
      if constexpr (kPacks == 4) {
        if (dtype == DType::float32) return bit_cast<Floats<4>>(step.scales);
      }
      if (dtype == DType::float16) return widened(Float16{}, step.scales[0], step.scales[1]);
      return widened(BFloat16{}, step.scales[0], step.scales[1]);
    }
  }

  HOTOPS_DEVICE void add_step(Floats<4>& sums, const Step& step, const StagedRow& x,
                              int index) const {
    const int column = lane_index() / 4;  // of B
    uint2 inputs = x.fragment(8 * index + chunk_of(column / 2, column % 2));
    if constexpr (Kind == Encoding::e4m3) {  // It is decoded in the order of its bytes.
      inputs = {(inputs.x & 0xffff) | inputs.y << 16, inputs.x >> 16 | (inputs.y & 0xffff0000)};
    }
    const StagedRow::Chunk chunk = x.chunk(8 * index + own_chunk());

    float products[2][4] = {};
#pragma unroll
    for (int product = 0; product < 4; ++product) {
      const uint4& codes = step.codes[kPacks == 4 ? product : product / 2];
      const int nibble = kPacks == 4 ? 0 : product % 2;
      const bool is_own = column / 2 == product;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t a[4];
        decode(a[0], a[2], i == 0 ? codes.x : codes.z, nibble);
        decode(a[1], a[3], i == 0 ? codes.y : codes.w, nibble);
        mma<Float16>(products[i], a, is_own ? inputs.x : 0, is_own ? inputs.y : 0);
      }
    }

    const Floats<4> scales = scales_of(step);
    const float unit = chunk.unit * decoded_unit();
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float* pair = &products[row / 2][row % 2 * 2];
      float sum = (half() == 0 ? pair[0] : pair[1]) * unit;
      if constexpr (is_integer(Kind))
        sum -= static_cast<float>(static_cast<uint8_t>(step.zero_points >> 8 * row)) * chunk.sum;
      sums[row] += sum * scales[row];
    }
  }

  const LoneRowFormat& format_;
  const char* slab_;
  char* ring_;
  int first_, end_;
  int factors_;       // where in the slab this lane copies from for the first group, or -1
  int factor_bytes_;  // from there to the next group's
};

// Calls body(element, constant) for a dtype and one of the encodings that LoneRowFormat takes.
template <class Body>
void with_lone_row_types(DType dtype, Encoding encoding, Body body) {
  with_half_type(dtype, [&](auto element) {
    with_encoding(encoding, [&](auto kind) {
      constexpr int kBits = code_bits(decltype(kind)::value);
      if constexpr (kBits == 4 || kBits == 8) body(element, kind);
    });
  });
}

}  // namespace hotops::gpu
