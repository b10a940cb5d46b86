// A block's product of some bands of packed weights with a few tokens, on tensor cores.
//
// Each lane group streams its own codes through a ring of stages in shared memory, at its own pace,
// so every band may have its own format, or be plain. The scales become a table of factors, once.
// NVFP4 has so many that they stream with the codes. x lies in shared memory, a panel at a time.
//
// Instructions bound this kernel as much as memory does, and a loop of over 200 waits to be
// fetched.
#pragma once

#include "gpu/divisor.h"
#include "gpu/stages.h"
#include "ops/matmul/factors.h"
#include "ops/matmul/slab_plan.h"

namespace hotops::gpu {

struct SlabLaunch : SlabPlan {
  Divisor groups_of_band;

  SlabLaunch(const SlabNeeds& needs, const SlabPolicy& policy)
      : SlabPlan(needs, policy), groups_of_band(depth_groups) {}
};

// Where a loop gets its factors, and when it applies them.
enum class Scaling : uint8_t {
  often,     // from the table, for each least_group()
  by_step,   // from the table, once in a step
  on_sums,   // likewise, but after the products, which takes no addend
  streamed,  // from the stage
};

template <class T, int Index>
class SlabTile {
  static constexpr SlabTileShape kShape = kSlabTiles[Index];

 public:
  using Element = T;
  static constexpr int kMostThreads = kShape.most_threads();
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kBandRows = kShape.band_rows();

  // `memory` has the plan's shared bytes, and is aligned to 128.
  HOTOPS_DEVICE SlabTile(char* memory, const SlabLaunch& plan)
      : memory_(held_in_register(memory, 0)),
        plan_(plan),
        group_(shuffle(group_index(), 0)),
        place_(plan.groups_of_band.split(group_)) {}

  HOTOPS_DEVICE int band() const { return place_.quotient; }

  // At the rows of this group's band, as far as the weight has `rows` more. It may have none.
  HOTOPS_DEVICE void aim_at_weights(const WeightView& weight, int expert, int first_row, int rows) {
    weight_ = &weight;
    rows_ = lesser(greater(rows, 0), kBandRows);
    slab_ = weight.slab(expert, static_cast<uint32_t>(rows_ > 0 ? first_row : 0));
  }

  // A null row is not read. The block must meet before fetch_tokens().
  template <class InputRow>
  HOTOPS_DEVICE void aim_at_tokens(int tokens, InputRow input_row) {
    tokens_ = tokens;
    if (thread_index() < tokens) addresses()[thread_index()] = input_row(thread_index());
  }

  // Starts the first copies of weights, and makes the table. The block meets in it. It may come
  // before the wait for the previous kernel, which cannot have written a packed weight.
  HOTOPS_DEVICE void fetch_weights() const {
    const int band_lane = place_.remainder * kGroupLanes + lane_index();
    const int band_lanes = plan_.depth_groups * kGroupLanes;
    char* planes = memory_ + plan_.planes_at + band() * kSlabs * plan_.plane_bytes;
    const SlabLayout& layout = weight_->layout;
    const bool has_table = is_packed() && !layout.streams_scales;
    if (has_table) {
#pragma unroll 1
      for (int offset = band_lane * kPackBytes; offset < static_cast<int>(layout.codes_start);
           offset += band_lanes * kPackBytes) {
        copy_from_each_slab(planes + offset, plan_.plane_bytes, slab_ + offset);
      }
    } else if (weight_->is_plain()) {
#pragma unroll 1
      for (int row = band_lane; row < rows_; row += band_lanes) {
        prefetch(plain_row(row), plan_.depth * sizeof(T));
      }
    }
    commit_copies();
    Cursor cursor = cursor_at(0);
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      char* stage = own_ring() + step * plan_.stage_bytes;
      if (is_packed()) copy_step(cursor, stage, layout.segment_bytes, layout.streams_scales);
      commit_copies();
    }
    await_copies<kStages - 1>();
    block_barrier();
    if (has_table) make_table(planes, band_lane, band_lanes);
  }

  // Starts the copies of a panel of x. A lone token's packs go to the threads in turn.
  HOTOPS_DEVICE void fetch_tokens(int first_column = 0) const {
    const int lanes = tokens_ == 1 ? thread_count() : kGroupLanes;
    const int first = 8 * (tokens_ == 1 ? thread_index() : lane_index());
#pragma unroll 1
    for (int token = tokens_ == 1 ? 0 : group_; token < tokens_; token += group_count()) {
      const T* row = addresses()[token];
      T* to = panel() + token * plan_.panel_columns;
#pragma unroll 1
      for (int column = first; row != nullptr && column < plan_.panel_columns;
           column += 8 * lanes) {
        copy_async(to + (column ^ token % 8 * 8), row + first_column + column,
                   first_column + column < plan_.depth);
      }
    }
  }

  // Of x, where it has one row and one panel.
  HOTOPS_DEVICE T* staged_row() const { return panel(); }

  // After both fetches, of which the one of tokens must have been awaited if it came last. With
  // `own_token`, band i takes only row i of x, and calls it token 0.
  HOTOPS_DEVICE void multiply(float factor = 1, bool own_token = false) const {
    // Rows of absent tokens hold whatever was there, which reaches only their own sums.
    const auto token_of = [&](int index) {
      return kTokens > 8 ? index : own_token ? band() : lesser(index, tokens_ - 1);
    };
    Sums sums = {};
    float2 row_scales[kSlabs];
    load_row_scales(row_scales);
#pragma unroll 1
    for (int step = 0; step < plan_.steps; step += plan_.panel_steps) {
      if (step > 0) {
        fetch_tokens(step * plan_.step_columns);
        commit_copies();
        await_copies<0>();
      }
      block_barrier();
      if (is_packed()) {
        multiply_packed(sums, step, token_of(lane_index() % 8));
      } else if (rows_ > 0) {
        multiply_plain(sums, step, token_of(lane_index() / 4));
      }
      block_barrier();
    }
    store_sums(sums, row_scales, factor, own_token ? 1 : tokens_);
    block_barrier();
  }

  // After multiply(): a row of the block's bands, added up over `bands` of them.
  HOTOPS_DEVICE float sum(int row, int token, int bands = 1) const {
    const int groups = bands * plan_.depth_groups;
    const float* next =
        sums_of(static_cast<uint32_t>(row) / kBandRows * plan_.depth_groups, token) +
        static_cast<uint32_t>(row) % kBandRows;
    const float* end = next + groups * kSumRow;
    float total = 0;
#pragma unroll 1
    for (; next + 3 * kSumRow < end; next += 4 * kSumRow) {
      total += (next[0] + next[kSumRow]) + (next[2 * kSumRow] + next[3 * kSumRow]);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) total += next + i * kSumRow < end ? next[i * kSumRow] : 0;
    return total;
  }

 private:
  static constexpr int kStages = SlabTileShape::kStages;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kColumns = kShape.step_columns();
  static constexpr int kSegments = kColumns / kSegmentColumns;
  static constexpr int kSumRow = kBandRows + SlabTileShape::kSumPadding;
  static constexpr int kGroupBytes = kGroupLanes * kPackBytes;  // that one copy moves
  static constexpr int kScalesAt = SlabTileShape::kStepSegments * 4 * kSlabLineBytes;  // in a stage
  using Sums = float[kSlabs][kTokens / 8][4];

  HOTOPS_DEVICE const T** addresses() const { return reinterpret_cast<const T**>(memory_); }
  HOTOPS_DEVICE T* panel() const { return reinterpret_cast<T*>(memory_ + SlabPlan::kAddressBytes); }
  HOTOPS_DEVICE char* table() const {
    return memory_ + plan_.tables_at + band() * plan_.table_bytes;
  }
  HOTOPS_DEVICE char* own_ring() const {
    return memory_ + plan_.ring_at + group_ * plan_.group_bytes;
  }
  HOTOPS_DEVICE float* sums_of(int group, int token) const {
    return reinterpret_cast<float*>(panel()) + token * plan_.token_sums + group * kSumRow;
  }

  HOTOPS_DEVICE bool is_packed() const { return rows_ > 0 && !weight_->is_plain(); }
  HOTOPS_DEVICE int own_column(int step) const {
    return step * plan_.step_columns + place_.remainder * kColumns;
  }
  HOTOPS_DEVICE int end_of_panel(int first_step) const {
    return lesser((first_step + plan_.panel_steps) * plan_.step_columns, plan_.depth);
  }

  // Lines two apart would share their banks.
  HOTOPS_DEVICE static int swizzled(int offset) { return offset ^ (offset >> 3 & kPackBytes); }

  HOTOPS_DEVICE void make_table(const char* planes, int band_lane, int band_lanes) const {
    const SlabLayout& layout = weight_->layout;
    const int first_row = band_lane % 2 * kFactorRows;
    const int slab = band_lane / 2 % kSlabs;
    const int last_group = ((plan_.depth - 1) | (kColumns - 1)) >> layout.group_shift;
#pragma unroll 1
    for (int group = band_lane / (2 * kSlabs); group <= last_group;
         group += band_lanes / (2 * kSlabs)) {
      uint4 packs[2];
      GroupFactors(planes + slab * plan_.plane_bytes, layout, group, first_row).round_to<T>(packs);
      store_factors(table() + (group * kSlabs + slab) * factor_bytes(layout.encoding),
                    layout.encoding, first_row, packs);
    }
  }

  // What the sums of the lane's rows still lack.
  HOTOPS_DEVICE void load_row_scales(float2 (&scales)[kSlabs]) const {
    const SlabLayout& layout = weight_->layout;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto* supers = layout.super_scales.at<float2>(slab_ + slab * weight_->slab_bytes, 0);
      const bool has = layout.streams_scales && slab * kSlabRows < rows_;
      scales[slab] = has ? supers[own_row_pair()] : float2{1, 1};
    }
  }

  HOTOPS_DEVICE void copy_from_each_slab(char* to, int to_stride, const char* from) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab == 0 || slab * kSlabRows < rows_) {
        copy_async(to + slab * to_stride, from + slab * weight_->slab_bytes, true);
      }
    }
  }

  // Where this lane copies from in a step, and how much its slab has from there on. Of streamed
  // scales, the first few lanes take one group of one slab each, in the order of a table.
  struct Cursor {
    const char* codes;
    int bytes_left;
    const char* scales;
    int groups_left;
    int to;  // in a stage
  };

  HOTOPS_DEVICE Cursor cursor_at(int step) const {
    const SlabLayout& layout = weight_->layout;
    const int segment = static_cast<uint32_t>(own_column(step)) / kSegmentColumns;
    const int own = segment * layout.segment_bytes + lane_index() * kPackBytes;
    const int slab = lane_index() % kSlabs;
    const int group = 2 * segment + lane_index() / kSlabs;
    return {slab_ + layout.codes_start + own, layout.segments * layout.segment_bytes - own,
            slab_ + slab * weight_->slab_bytes + group * kSlabRows,
            slab * kSlabRows < rows_ ? layout.groups - group : 0,
            shuffle(swizzled(lane_index() * kPackBytes), lane_index())};
  }

  // What a stage keeps past the weight's end decodes to finite numbers, and meets zeros of x.
  HOTOPS_DEVICE void copy_step(Cursor& cursor, char* stage, int segment_bytes, bool scales) const {
    const int piece_bytes = kSegments * segment_bytes;
    const int own = lane_index() * kPackBytes;
    if (scales && own < SlabTileShape::kStepScaleBytes && cursor.bytes_left + own > 0) {
      copy_async(stage + kScalesAt + own, cursor.scales, cursor.groups_left > 0);
    }
#pragma unroll
    for (int offset = 0; offset < kSegments * kGroupBytes; offset += kGroupBytes) {
      const bool in_piece = offset + kGroupBytes <= piece_bytes || offset + own < piece_bytes;
      if (in_piece && offset < cursor.bytes_left) {
        copy_from_each_slab(stage + cursor.to + offset, piece_bytes, cursor.codes + offset);
      }
    }
    cursor.codes += plan_.depth_groups * piece_bytes;
    cursor.bytes_left -= plan_.depth_groups * piece_bytes;
    cursor.scales += plan_.step_columns;
    cursor.groups_left -= plan_.depth_groups * 2 * kSegments;
  }

  // Into the group's own table, which has room for one step.
  HOTOPS_DEVICE static void convert_scales(const char* stage, char* table) {
    constexpr int kMadeUp = shortfall<T>(Encoding::e2m1) - sum_shortfall<T>(Encoding::e2m1);
    uint32_t words[2];
    halves_of_codes(words[0], words[1],
                    reinterpret_cast<const uint32_t*>(stage + kScalesAt)[lane_index()]);
#pragma unroll
    for (uint32_t& word : words) {
      const Floats<2> scales = floats_of_word<Float16>(word);
      word =
          multiply_words<T>(round_to_word<T>(scales[0], scales[1]), power_of_two_word<T>(kMadeUp));
    }
    reinterpret_cast<uint2*>(table)[lane_index()] = {words[0], words[1]};
    warp_barrier();
  }

  HOTOPS_DEVICE void multiply_packed(Sums& sums, int step, int token) const {
    const SlabLayout& layout = weight_->layout;
    const bool is_wide = layout.group_size >= kColumns;
    with_encoding(layout.encoding, [&](auto kind) {
      constexpr Encoding kKind = decltype(kind)::value;
      if constexpr (kKind == Encoding::int4 && kTokens == 8 && kSlabs == 1) {
        if (plan_.may_scale_sums && is_wide && !layout.zero_points && !layout.mins) {
          return multiply_codes<kKind, Scaling::on_sums>(sums, step, token);
        }
      } else if constexpr (kKind == Encoding::e4m3 && kSegments > 1) {
        if (is_wide) return multiply_codes<kKind, Scaling::by_step>(sums, step, token);
      } else if constexpr (kKind == Encoding::e2m1) {
        if (layout.streams_scales)
          return multiply_codes<kKind, Scaling::streamed>(sums, step, token);
      }
      multiply_codes<kKind, Scaling::often>(sums, step, token);
    });
  }

  template <Encoding Kind, Scaling How>
  HOTOPS_DEVICE void multiply_codes(Sums& sums, int first_step, int token) const {
    constexpr bool kStreamed = How == Scaling::streamed;
    constexpr int kSegmentBytes = code_bits(Kind) * kSlabLineBytes;
    const int shift = kStreamed ? 4 : weight_->layout.group_shift;
    char* own_table =
        table() + (kStreamed ? place_.remainder * 2 * SlabTileShape::kStepScaleBytes : 0);
    const char* own_factors = held_in_register(own_table + own_factor_offset(Kind), lane_index());
    const T* own_row = held_in_register(panel() + token * plan_.panel_columns, lane_index());
    const int own_pack = (lane_index() / 8 ^ (token & 7)) * 8;
    Cursor cursor = cursor_at(first_step + kStages - 1);
    char* const ring = own_ring();
    char* full = ring + first_step % kStages * plan_.stage_bytes;
    char* filling = ring + (first_step + kStages - 1) % kStages * plan_.stage_bytes;
    const int first_column = first_step * plan_.step_columns;
    const int end = end_of_panel(first_step) - first_column;
#pragma unroll 1
    for (int place = own_column(0); place < end; place += plan_.step_columns) {
      await_copies<kStages - 2>();
      warp_barrier();
      copy_step(cursor, filling, kSegmentBytes, kStreamed);
      commit_copies();
      if (kStreamed) convert_scales(full, own_table);
      const int group = kStreamed ? 0 : (first_column + place) >> shift;
      multiply_step<Kind, How>(sums, full, own_factors + group * kSlabs * factor_bytes(Kind), shift,
                               own_row, place ^ own_pack);
      filling = full;
      full = full == ring + (kStages - 1) * plan_.stage_bytes ? ring : full + plan_.stage_bytes;
    }
  }

  template <Encoding Kind, Scaling How>
  HOTOPS_DEVICE void multiply_step(Sums& sums, const char* codes, const char* factors, int shift,
                                   const T* row, int place) const {
    constexpr int kSegmentBytes = code_bits(Kind) * kSlabLineBytes;
    constexpr bool kOnSums = How == Scaling::on_sums;
    constexpr int kSpan = kOnSums || How == Scaling::by_step ? kColumns : least_group(Kind);
    Factor held[kSlabs];
    Sums unscaled = {};
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      uint32_t w[kSlabs][2][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto line = [&](int index) {
          // The swizzle repeats after 256 bytes.
          const int start = segment * kSegmentBytes + index / 4 * 256;
          const int own = start % 256 + index % 4 * kSlabLineBytes + own_row_pair() * 8;
          return *reinterpret_cast<const uint2*>(codes + swizzled(own) + start / 256 * 256 +
                                                 slab * kSegments * kSegmentBytes);
        };
        decode_segment<T, Kind, !kOnSums>(w[slab], line, [&](int within) {
          const int column = segment * kSegmentColumns + within;
          const int entry = (column >> shift) * kSlabs + slab;
          if (column % kSpan == 0) {
            held[slab] = load_factor<Kind>(factors + entry * factor_bytes(Kind));
          }
          return held[slab];
        });
      }
      const T* x = row + (place ^ segment % 2 * kSegmentColumns) + segment / 2 * 64;
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        uint32_t inputs[4];
        load_matrices(inputs, x + 8 * n * plan_.panel_columns);
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i) {
          const int slab = i % kSlabs, half = i / kSlabs;
          mma<T>((kOnSums ? unscaled : sums)[slab][n], w[slab][half], inputs[2 * half],
                 inputs[2 * half + 1]);
        }
      }
    }
    if constexpr (kOnSums) {
      const Floats<2> scales = floats_of_word<T>(held[0].scales);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][0][i] += unscaled[0][0][i] * scales[i / 2];
    }
  }

  HOTOPS_DEVICE const T* plain_row(int row) const {
    return reinterpret_cast<const T*>(slab_ +
                                      lesser(row, rows_ - 1) * (weight_->slab_bytes / kSlabRows));
  }

  // Straight from L2. A lane takes eight neighbouring columns, of the weights and of x alike.
  HOTOPS_DEVICE void multiply_plain(Sums& sums, int first_step, int token) const {
    const int first_column = first_step * plan_.step_columns;
    const T* own_row = panel() + token * plan_.panel_columns;
#pragma unroll 1
    for (int first = own_column(first_step); first < end_of_panel(first_step);
         first += plan_.step_columns) {
      const auto column_of = [&](int segment) {
        return first + segment * kSegmentColumns + lane_index() % 4 * 8;
      };
      Pack<T> w[kSegments][kSlabs][2];
#pragma unroll
      for (int i = 0; i < kSegments * kSlabs * 2; ++i) {
        const int segment = i / (2 * kSlabs), slab = i / 2 % kSlabs;
        const T* row = plain_row(slab * kSlabRows + 2 * own_row_pair() + i % 2);
        if (column_of(segment) < plan_.depth)
          w[segment][slab][i % 2] = Pack<T>::stream(row + column_of(segment));
      }
#pragma unroll
      for (int i = 0; i < kSegments * kTokens / 8; ++i) {
        const int segment = i % kSegments, n = i / kSegments;
        const int place = (column_of(segment) - first_column) ^ token % 8 * 8;
        const uint4 inputs = Pack<T>::load(own_row + 8 * n * plan_.panel_columns + place).bits;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const uint4 even = w[segment][slab][0].bits, odd = w[segment][slab][1].bits;
          mma<T>(sums[slab][n], {even.x, odd.x, even.y, odd.y}, inputs.x, inputs.y);
          mma<T>(sums[slab][n], {even.z, odd.z, even.w, odd.w}, inputs.z, inputs.w);
        }
      }
    }
  }

  HOTOPS_DEVICE void store_sums(const Sums& sums, const float2 (&row_scales)[kSlabs], float factor,
                                int tokens) const {
    factor *= two_to_the(sum_shortfall<T>(weight_->layout.encoding));
    const int first_token = lane_index() % 4 * 2;
    float* own = sums_of(group_, first_token) + 2 * own_row_pair();
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (first_token + token >= tokens) continue;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float* sum = &sums[slab][i / 2][i % 2];
        *reinterpret_cast<float2*>(own + token * plan_.token_sums + slab * kSlabRows) = {
            sum[0] * factor * row_scales[slab].x, sum[2] * factor * row_scales[slab].y};
      }
    }
  }

  char* memory_;
  const SlabLaunch& plan_;
  int group_;
  Divisor::Parts place_;  // the group's band, and its part of the depth
  const WeightView* weight_ = nullptr;
  const char* slab_ = nullptr;
  int rows_ = 0;
  int tokens_ = 0;
};

// Calls body(SlabTile*) for a dtype and one of the tiles from `First` to before `End`.
template <int First, int End, class Body>
void with_slab_tile(DType dtype, int tile, Body body) {
  if constexpr (First + 1 < End) {
    if (tile != First) return with_slab_tile<First + 1, End>(dtype, tile, body);
  }
  with_half_type(dtype, [&](auto element) {
    body(static_cast<SlabTile<decltype(element), First>*>(nullptr));
  });
}

}  // namespace hotops::gpu
