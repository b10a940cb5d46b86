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

  HOTOPS_DEVICE const Chunk* chunk(int index) const { return chunks_ + index; }

  // This lane's part of a chunk, as a B fragment, is this word and the fourth after it.
  HOTOPS_DEVICE const uint32_t* fragment(int index) const {
    return reinterpret_cast<const uint32_t*>(values_) + 8 * index + lane_index() % 4;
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
  // A lane's places pass through shuffles, or the compiler would derive them anew in every step.
  HOTOPS_DEVICE explicit LoneRowSlab(const LoneRowLaunch& plan)
      : format_(plan.format),
        first_(plan.first_step()),
        steps_(plan.end_step() - first_),
        offset_(first_ * kStepBytes + lane_index() * kPackBytes) {
    char* const ring = shared_memory<char>() + plan.rings_at + group_index() * plan.ring_bytes;
    const auto place = [&](int offset) { return held_in_register(ring + offset, lane_index()); };
    const auto held = [](int value) { return shuffle(value, lane_index()); };
    codes_to_ = place(swizzled(lane_index() * kPackBytes));
    codes_from_ =
        place(swizzled((lane_index() % 4 + 4 * half()) * kSlabLineBytes + row_quad() * kPackBytes));

    // The first lanes copy a step's scales, and those of the other half its zero points.
    const bool copies_scales = !is_integer(Kind) || half() == 0;
    const int own = lane_index() % (is_integer(Kind) ? 16 : kGroupLanes) * kPackBytes;
    const int shift = copies_scales ? format_.scale_bytes / 2 : 0;  // from a row's to a group's
    const int plane = copies_scales ? 0 : format_.zero_points;
    factor_bytes_ = kSlabRows << shift;
    factor_group_ = held(own / kSlabRows >> shift);
    factor_offset_ = held(plane + (own & (factor_bytes_ - 1)) - format_.codes);
    factors_to_ = place((copies_scales ? kStepBytes : kZeroPointsAt) + own);
    copies_factors_ =
        plane >= 0 && factor_group_ <= (LoneRowTile::kStepColumns - 1) >> format_.group_shift;

    const int quad =
        (own_chunk() * LoneRowTile::kChunkColumns >> format_.group_shift) * 4 + row_quad();
    scales_from_ = place(kStepBytes + quad * 4 * format_.scale_bytes);
    if (is_integer(Kind)) zero_points_from_ = place(kZeroPointsAt + quad * 4);
  }

  // Asks for the first codes, which may come before the wait for the previous kernel. A null slab
  // gives zeros.
  HOTOPS_DEVICE void start(const char* slab) {
    if (slab == nullptr) {
      steps_ = 0;
      return;
    }
    codes_ = slab + format_.codes;
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      if (i < steps_) fetch(i * kStageBytes);
      commit_copies();
    }
    if (format_.row_scales >= 0 && lane_index() == 0) prefetch_line(slab + format_.row_scales);
  }

  // Leaves the sums, times `factor`, in the group's place.
  HOTOPS_DEVICE void multiply(const StagedRow& x, float factor = 1) {
    float row_scale = 1;
    if (steps_ > 0 && format_.row_scales >= 0) {
      const char* row_scales = codes_ + (format_.row_scales - format_.codes);
      row_scale = reinterpret_cast<const float*>(row_scales)[own_row()];
    }
    const int column = lane_index() / 4;  // of B
    const uint32_t* fragment =
        held_in_register(x.fragment(8 * first_ + chunk_of(column / 2, column % 2)), lane_index());
    const StagedRow::Chunk* chunk =
        held_in_register(x.chunk(8 * first_ + own_chunk()), lane_index());
    Floats<4> sums{};
    int stage = 0;
#pragma unroll 1
    for (int left = steps_; left > 0; --left) {
      await_copies<kStages - 1>();
      warp_barrier();
      const Step held = read(stage);
      warp_barrier();
      if (left > kStages) fetch(stage);
      commit_copies();
      add_step(sums, held, {fragment[0], fragment[4]}, *chunk);
      fragment += LoneRowTile::kStepColumns / 2;
      chunk += 8;
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
    // Each exchange halves the rows that a lane is left with.
    const auto exchange = [](float even, float odd, int bit) {
      const bool is_odd = (lane_index() & bit) != 0;
      return (is_odd ? odd : even) + shuffle_xor(is_odd ? even : odd, bit);
    };
    float total = exchange(exchange(sums[0], sums[1], 1), exchange(sums[2], sums[3], 1), 2);
    total += shuffle_xor(total, kGroupLanes / 2);
    if (half() == 0) sums_of_group(group_index())[own_row()] = total * row_scale * factor;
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
  HOTOPS_DEVICE static int own_row() { return lane_index() % kSlabRows; }

  // The chunk of a step that a half of the group has in its `product`-th product.
  HOTOPS_DEVICE static int chunk_of(int product, int half) {
    return kPacks == 4 ? 2 * product + half : product / 2 * 4 + 2 * half + product % 2;
  }
  // The one whose sums this lane gets.
  HOTOPS_DEVICE static int own_chunk() { return chunk_of(lane_index() % 4, half()); }

  // Lines two apart would share their banks.
  HOTOPS_DEVICE static int swizzled(int offset) { return offset ^ (offset >> 2 & 2 * kPackBytes); }

  // The next step that has not been asked for.
  HOTOPS_DEVICE void fetch(int stage) {
    const int bytes_left = format_.code_bytes - offset_;
#pragma unroll
    for (int i = 0; i < kStepBytes; i += kPackStride)
      copy_async(codes_to_ + stage + i, codes_ + offset_ + i, i < bytes_left);
    const int column = static_cast<uint32_t>(offset_) / kStepBytes * LoneRowTile::kStepColumns;
    const int group = lesser((column >> format_.group_shift) + factor_group_, format_.last_group);
    if (copies_factors_)
      copy_async(factors_to_ + stage, codes_ + (group * factor_bytes_ + factor_offset_), true);
    offset_ += kStepBytes;
  }

  HOTOPS_DEVICE Step read(int stage) const {
    Step held;
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      held.codes[i] = *reinterpret_cast<const uint4*>(codes_from_ + stage + i * kPackStride);
    if constexpr (Kind == Encoding::e2m1) {
      held.scales[0] = *reinterpret_cast<const uint32_t*>(scales_from_ + stage);
    } else {
      // Scales of 16 bits leave the second half unused.
#pragma unroll
      for (int i = 0; i < kPacks / 2; ++i) {
        const uint2 words = reinterpret_cast<const uint2*>(scales_from_ + stage)[i];
        held.scales[2 * i] = words.x;
        held.scales[2 * i + 1] = words.y;
      }
    }
    held.zero_points = 0x01010101U << (code_bits(Kind) - 1);
    if (is_integer(Kind) && format_.zero_points >= 0)
      held.zero_points = *reinterpret_cast<const uint32_t*>(zero_points_from_ + stage);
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

  HOTOPS_DEVICE void add_step(Floats<4>& sums, const Step& step, uint2 inputs,
                              StagedRow::Chunk chunk) const {
    if constexpr (Kind == Encoding::e4m3) {  // It is decoded in the order of its bytes.
      inputs = {(inputs.x & 0xffff) | inputs.y << 16, inputs.x >> 16 | (inputs.y & 0xffff0000)};
    }

    float products[2][4] = {};
#pragma unroll
    for (int product = 0; product < 4; ++product) {
      const uint4& codes = step.codes[kPacks == 4 ? product : product / 2];
      const int nibble = kPacks == 4 ? 0 : product % 2;
      const bool is_own = lane_index() / 8 == product;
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
  int first_, steps_;
  const char* codes_ = nullptr;  // of the slab
  int offset_;                   // from there to this lane's first pack of the next fetch

  // This lane's places in the ring's first stage.
  char *codes_to_, *factors_to_;
  const char *codes_from_, *scales_from_, *zero_points_from_ = nullptr;

  bool copies_factors_;
  int factor_group_;   // among those of a step
  int factor_offset_;  // from the codes to this lane's pack of the first group's factors
  int factor_bytes_;   // from there to the next group's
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
