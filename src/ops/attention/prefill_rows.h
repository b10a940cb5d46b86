// What the sm80 and sm90 prefill kernels do alike. In both, a warp holds 16 rows as the C fragments
// of mma.h: a lane has two columns in each eight, of row lane / 4 and of the row 8 below it.
#pragma once

#include "gpu/mma.h"
#include "gpu/reduce.h"
#include "ops/attention/prefill_plan.h"

namespace hotops::gpu {

constexpr int kWarpRows = 16;
constexpr int kPackColumns = 8;

// In shared memory a matrix is a run of panels, each 64 columns wide. The packs of a row are
// permuted by the row's number, which spares the banks; it is what TMA calls a 128-byte swizzle.
constexpr int kPanelColumns = 64;
constexpr int kPanelPacks = kPanelColumns / kPackColumns;

template <class T>
struct Panels {
  T* data;
  int rows;

  // Pack first_pack + index of row first_row + row. The two firsts are the same in all lanes, and
  // are kept apart to become constant offsets: they are multiples of 8, and of index's range.
  HOTOPS_DEVICE T* pack(int row, int index, int first_row, int first_pack) const {
    const int permuted = (row % 8 ^ index) ^ first_pack % kPanelPacks;
    return data + (row * kPanelColumns + permuted * kPackColumns) +
           (first_pack / kPanelPacks * rows + first_row) * kPanelColumns;
  }
};

// A warp starts copying `count` rows, a multiple of 4, of which lane i names the i-th. A null row
// and the columns from p.head_size on become zeros. FP8 codes fill half of each pack, until
// widen_rows().
template <int Columns, class T, class Stored>
HOTOPS_DEVICE void copy_rows(const AnyAttention& p, Panels<T> to, int first, int count,
                             const Stored* own_row) {
  const auto address = reinterpret_cast<uint64_t>(own_row);
  const int lane_pack = lane_index() % kPanelPacks;
  for (int done = 0; done < count; done += kGroupLanes / kPanelPacks) {
    const int row = done + lane_index() / kPanelPacks;
    const uint64_t high = shuffle(static_cast<uint32_t>(address >> 32), row);
    const auto* from =
        reinterpret_cast<const Stored*>(high << 32 | shuffle(static_cast<uint32_t>(address), row));
    const int columns = from != nullptr ? p.head_size : 0;
    if (from == nullptr) from = p.query.at<Stored>();
#pragma unroll
    for (int panel = 0; panel < Columns / kPanelColumns; ++panel) {
      const int column = panel * kPanelColumns + lane_pack * kPackColumns;
      T* pack = to.pack(first + row, lane_pack, 0, panel * kPanelPacks);
      if constexpr (std::is_same_v<Stored, Float8>) {
        copy_half_async(pack, from + column, column < columns);
      } else {
        copy_async(pack, from + column, column < columns);
      }
    }
  }
}

// Each lane widens the codes that it copied itself, so it need wait for no other.
template <int Columns, class T>
HOTOPS_DEVICE void widen_rows(Panels<T> rows, int first, int count) {
  constexpr int kPanels = Columns / kPanelColumns;
#pragma unroll 1
  for (int done = 0; done < count; done += kGroupLanes / kPanelPacks) {
    const int row = first + done + lane_index() / kPanelPacks;
    const auto pack = [&](int panel) {
      return rows.pack(row, lane_index() % kPanelPacks, 0, panel * kPanelPacks);
    };
    Pack<T> codes[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) codes[panel] = Pack<T>::load(pack(panel));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Pack<Float16> halves;
      halves_of_codes(halves.bits.x, halves.bits.y, codes[panel].bits.x);
      halves_of_codes(halves.bits.z, halves.bits.w, codes[panel].bits.y);
      if constexpr (std::is_same_v<T, Float16>) {
        halves.store(pack(panel));
      } else {
        Pack<T>::round(halves.values()).store(pack(panel));
      }
    }
  }
}

template <class T>
HOTOPS_DEVICE const T* query_row(const AnyAttention& p, const Tile& tile, int kv_head, int row) {
  const Row at = row_of(tile, kv_head, row);
  return row < tile.rows ? p.query.at<T>(at.token, at.head) : nullptr;
}

HOTOPS_DEVICE float fast_sigmoid(float x) { return fast_inverse(1 + fast_exp2(-kLog2E * x)); }

// A lane's two rows of a tile.
struct LaneRows {
  const Tile& tile;
  int kv_head;
  int first;

  HOTOPS_DEVICE int index(int half) const { return first + 8 * half; }
};

// The softmax of a lane's two rows, over the keys so far. Each lane sums its own columns only.
class RunningSoftmax {
 public:
  // Turns products with the keys from `key` on into weights. `masked` may be false only if all
  // those keys are clear.
  template <int Blocks>
  HOTOPS_DEVICE void weigh(const AnyAttention& p, const LaneRows& rows, int key, bool masked,
                           float (&x)[Blocks][4]) {
    follow(find_peaks(p, rows, key, masked, x));
    add(exponentiate(p, x));
  }

  // The four parts of weigh(), for warps that share the steps. This one scores and masks, and
  // returns the highest of the lane's own scores in each row.
  template <int Blocks>
  HOTOPS_DEVICE static Floats<2> find_peaks(const AnyAttention& p, const LaneRows& rows, int key,
                                            bool masked, float (&x)[Blocks][4]) {
    const int lane_key = key + lane_index() % 4 * 2;
    if (__builtin_expect(!is_plain(p), 0)) score(p, rows, lane_key, x);
    if (masked) mask(p, rows, lane_key, x);

    float peaks[4] = {x[0][0], x[0][1], x[0][2], x[0][3]};
#pragma unroll
    for (int block = 1; block < Blocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) peaks[i] = fmaxf(peaks[i], x[block][i]);
    }
    return {{fmaxf(peaks[0], peaks[1]) * factor(p), fmaxf(peaks[2], peaks[3]) * factor(p)}};
  }

  // Only a rise is worth an exchange.
  HOTOPS_DEVICE void follow(Floats<2> peaks) {
    shrunk_ = warp_any(peaks[0] > mass_[0].max + kSlack || peaks[1] > mass_[1].max + kSlack);
    if (!shrunk_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float max = lane_max(peaks[half], 4);
      Mass& mass = mass_[half];
      const bool outgrown = max > mass.max + kSlack;
      shrink_[half] = outgrown ? fast_exp2(mass.max - max) : 1;
      // A plain product might be fused with add() in one kernel and not in another.
      mass = {outgrown ? max : mass.max, fmaf(mass.sum, shrink_[half], 0)};
    }
  }

  // Returns the sum of the lane's weights in each row.
  template <int Blocks>
  HOTOPS_DEVICE Floats<2> exponentiate(const AnyAttention& p, float (&x)[Blocks][4]) const {
    Floats<2> sums;
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[block][i] = fast_exp2(fmaf(x[block][i], factor(p), -finite_or_zero(mass_[i / 2].max)));
        sums[i / 2] = block == 0 && i % 2 == 0 ? x[0][i] : sums[i / 2] + x[block][i];
      }
    }
    return sums;
  }

  HOTOPS_DEVICE void add(Floats<2> sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) mass_[half].sum += sums[half];
  }

  // Brings the sum of the earlier keys' values to the scale of the newest weights.
  template <int Blocks>
  HOTOPS_DEVICE void rescale(float (&weighted)[Blocks][4]) const {
    if (!shrunk_) return;
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) weighted[block][i] *= shrink_[i / 2];
    }
  }

  // The factor of rescale(), for sums that another warp holds.
  HOTOPS_DEVICE float shrink(int half) const { return shrunk_ ? shrink_[half] : 1; }

  HOTOPS_DEVICE Mass total(int half) const {
    return {mass_[half].max, lane_sum(mass_[half].sum, 4)};
  }

 private:
  // Scores may pass `max` by this much before it follows, so most steps rescale nothing.
  static constexpr float kSlack = 3;

  // A plain score is a positive multiple of its product, so the scale can wait for exp2's argument.
  HOTOPS_DEVICE static bool is_plain(const AnyAttention& p) {
    return p.scale > 0 && p.softcap == 0 && !p.alibi_slopes;
  }
  HOTOPS_DEVICE static float factor(const AnyAttention& p) {
    return is_plain(p) ? p.scale * kLog2E : kLog2E;
  }

  template <int Blocks>
  HOTOPS_DEVICE static void score(const AnyAttention& p, const LaneRows& rows, int lane_key,
                                  float (&x)[Blocks][4]) {
    float scale = p.scale;
    if (p.softcap > 0) {
      const float exponent = 2 * p.scale / p.softcap;
      scale = p.softcap;
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
#pragma unroll
        for (float& value : x[block]) value = 2 * fast_sigmoid(value * exponent) - 1;  // tanh
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(rows.tile, rows.kv_head, rows.index(half));
      const float slope = slope_of(p, row.head);
      const auto distance = static_cast<float>(row.position - lane_key);
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        float& value = x[i / 2][2 * half + i % 2];
        value = value * scale - slope * fabsf(distance - static_cast<float>(i / 2 * 8 + i % 2));
      }
    }
  }

  // A bit for each of a lane's keys, which lie 0, 1, 8, 9, 16 ... after its first.
  HOTOPS_DEVICE static uint32_t bits_before(int distance) {
    const int within = lesser(greater(distance, 0), 128);
    return static_cast<uint32_t>((uint64_t{1} << (within / 8 * 2 + lesser(within % 8, 2))) - 1);
  }

  template <int Blocks>
  HOTOPS_DEVICE static void mask(const AnyAttention& p, const LaneRows& rows, int lane_key,
                                 float (&x)[Blocks][4]) {
    static_assert(2 * Blocks <= 32);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(rows.tile, rows.kv_head, rows.index(half));
      const KeyRange seen = visible_keys(p, row.position, rows.tile.live.end);
      const uint32_t visible =
          bits_before(seen.end - lane_key) & ~bits_before(seen.begin - lane_key);
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        if ((visible & 1U << i) == 0) x[i / 2][2 * half + i % 2] = -kInfinity;
      }
    }
  }

  Mass mass_[2];
  bool shrunk_ = false;  // in the last step, any of the warp's rows
  float shrink_[2] = {1, 1};
};

// Two C fragments side by side are one A fragment.
template <class T, int Steps>
HOTOPS_DEVICE void round_weights(uint32_t (&to)[Steps][4], const float (&from)[2 * Steps][4]) {
#pragma unroll
  for (int block = 0; block < 2 * Steps; ++block) {
    to[block / 2][block % 2 * 2] = round_to_word<T>(from[block][0], from[block][1]);
    to[block / 2][block % 2 * 2 + 1] = round_to_word<T>(from[block][2], from[block][3]);
  }
}

// Among four neighbouring lanes, word j of lane i goes to word i of lane j.
HOTOPS_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t got = shuffle_xor(upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

template <int Blocks>
HOTOPS_DEVICE void store_piece(const AnyAttention& p, const Plan& plan, const LaneRows& rows,
                               int half, Mass mass, const float (&weighted)[Blocks][4]) {
  if (rows.index(half) >= rows.tile.rows) return;
  const int64_t row = plan.partial_row(p, rows.tile.slot, rows.kv_head, rows.index(half));
  if (lane_index() % 4 == 0) plan.masses[row] = mass;
  auto* to = reinterpret_cast<uint64_t*>(plan.weighted + row * p.head_size) + lane_index() % 4;
#pragma unroll
  for (int block = 0; block < Blocks; ++block) {
    const Floats<2> neighbours{{weighted[block][2 * half], weighted[block][2 * half + 1]}};
    if (block * kPackColumns < p.head_size) to[4 * block] = bit_cast<uint64_t>(neighbours);
  }
}

// The four lanes of a row trade words, so that each reads the gate and writes in whole packs.
template <class T, bool Gated, int Blocks>
HOTOPS_DEVICE void store_row(const AnyAttention& p, const LaneRows& rows, int half, float factor,
                             const float (&weighted)[Blocks][4], int first_column) {
  constexpr int kPacks = Blocks / 4;
  constexpr int kStride = 4 * kPackColumns;
  const Row row = row_of(rows.tile, rows.kv_head, rows.index(half));
  const int first = first_column + lane_index() % 4 * kPackColumns;
  const int columns = rows.index(half) < rows.tile.rows ? p.head_size - first : 0;
  Pack<T> gates[kPacks];
  if constexpr (Gated) {
    const T* gate = p.gate.at<T>(row.token, row.head) + first;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * kStride < columns && factor != 0) gates[i] = Pack<T>::stream(gate + i * kStride);
    }
  }
  T* out = p.out.at<T>(row.token, row.head) + first;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* neighbours = &weighted[4 * i + j][2 * half];
      words[j] = round_to_word<T>(neighbours[0] * factor, neighbours[1] * factor);
    }
    transpose_quad(words);
    Pack<T> result{{words[0], words[1], words[2], words[3]}};
    if constexpr (Gated) {
      auto values = result.values();
      const auto gate = gates[i].values();
#pragma unroll
      for (int j = 0; j < kPackColumns; ++j) values[j] *= fast_sigmoid(gate[j]);
      result = Pack<T>::round(values);
    }
    if (i * kStride < columns) result.store(out + i * kStride);
  }
}

// Each option is tested once for both rows, which leaves short prompts a run of straight code.
template <class T, int Blocks>
HOTOPS_DEVICE void store_rows(const AnyAttention& p, const LaneRows& rows, const Mass (&masses)[2],
                              const float (&weighted)[Blocks][4], int first_column = 0) {
  const auto inverse = [&](float sum) { return sum == 0 ? 0 : fast_inverse(sum) * p.value_scale; };
  float factors[2] = {inverse(masses[0].sum), inverse(masses[1].sum)};
  if (__builtin_expect(p.sinks || p.lse, 0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows.index(half) >= rows.tile.rows) continue;
      const Row row = row_of(rows.tile, rows.kv_head, rows.index(half));
      const RowEnd end = end_row(p, row.head, masses[half]);
      if (p.sinks) factors[half] = end.factor;
      if (p.lse && first_column + lane_index() % 4 == 0)
        *p.lse.at<float>(row.head, row.token) = end.lse;
    }
  }
  if (__builtin_expect(!p.gate, 1)) {
    store_row<T, false>(p, rows, 0, factors[0], weighted, first_column);
    store_row<T, false>(p, rows, 1, factors[1], weighted, first_column);
  } else {
    store_row<T, true>(p, rows, 0, factors[0], weighted, first_column);
    store_row<T, true>(p, rows, 1, factors[1], weighted, first_column);
  }
}

template <class T, int Blocks>
HOTOPS_DEVICE void finish_rows(const AnyAttention& p, const Plan& plan, const LaneRows& rows,
                               const RunningSoftmax& softmax, const float (&weighted)[Blocks][4]) {
  const Mass masses[2] = {softmax.total(0), softmax.total(1)};
  if (__builtin_expect(shuffle(rows.tile.slot, 0) >= 0, 0)) {
    store_piece(p, plan, rows, 0, masses[0], weighted);
    store_piece(p, plan, rows, 1, masses[1], weighted);
    return;
  }
  store_rows<T>(p, rows, masses, weighted);
}

}  // namespace hotops::gpu
