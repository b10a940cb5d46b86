// A block's product of some bands of packed weights with a few tokens, on tensor cores.
//
// Each lane group streams its own codes through a ring of stages in shared memory, so every band
// may have its own format, or be plain. The scales become a table of factors, once. NVFP4 has so
// many that they stream with the codes. See slab_plan.h.
#pragma once

#include "gpu/divisor.h"
#include "gpu/stages.h"
#include "ops/matmul/factors.h"
#include "ops/matmul/slab_plan.h"

#include "/work/main/.dev/trace.h" // DEV
namespace hotops::gpu {

struct SlabLaunch : SlabPlan {
  Divisor groups_of_band;
  Divisor copied_packs;  // of a token, at a time
  int prefetched_bytes;  // of each slab

  // The policy's prefetch is shared among this many slabs.
  SlabLaunch(const SlabNeeds& needs, const SlabPolicy& policy, int64_t slabs)
      : SlabPlan(needs, policy),
        groups_of_band(depth_groups),
        copied_packs((resident ? token_stride : step_columns) / 8),
        prefetched_bytes(int64_t{policy.prefetch_kib} * 1024 / slabs / kLineBytes * kLineBytes) {}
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
      : memory_(held_in_register(memory)),
        plan_(plan),
        place_(plan.groups_of_band.split(shuffle(group_index(), 0))),
        own_ring_(memory_ + plan.ring_at + shuffle(group_index(), 0) * plan.group_bytes) {}

  HOTOPS_DEVICE int band() const { return place_.quotient; }

  // At the rows of this group's band, as far as the weight has `rows` more. It may have none.
  HOTOPS_DEVICE void aim_at_weights(const WeightView& weight, int expert, int64_t first_row,
                                    int64_t rows) {
    weight_ = &weight;
    rows_ = static_cast<int>(lesser(greater(rows, 0), kBandRows));
    slab_ = weight.slab(expert, rows_ > 0 ? first_row : 0);
  }

  // A null row is not read. The block must meet before fetch_tokens().
  template <class InputRow>
  HOTOPS_DEVICE void aim_at_tokens(int tokens, InputRow input_row) {
    tokens_ = tokens;
    for (int token = thread_index(); token < tokens; token += thread_count()) {
      addresses()[token] = input_row(token);
    }
  }

  // Before the wait for the previous kernel, which cannot have written a packed weight.
  HOTOPS_DEVICE void fetch_weights_early() {
    start_weights();
    has_weights_ = true;
  }

  // Asks L2 for the start of each slab.
  HOTOPS_DEVICE void prefetch_weights() const {
    const int64_t bytes = lesser(weight_->layout.bytes, plan_.prefetched_bytes);
    if (place_.remainder == 0 && lane_index() * kSlabRows < rows_ && bytes > 0) {
      prefetch(slab_ + lane_index() * weight_->slab_bytes, static_cast<int>(bytes));
    }
  }

  // Starts the first copies of x. Each thread takes every so-manyth pack.
  HOTOPS_DEVICE void fetch_tokens() const {
    for (int step = 0; step < (plan_.resident ? 1 : ahead()); ++step) copy_tokens(step, step);
  }

  // Of x, where it is resident and has one row.
  HOTOPS_DEVICE T* staged_row() const { return token_ring(); }

  // After fetch_tokens(). With `own_token`, band i takes only row i of x, and calls it token 0.
  HOTOPS_DEVICE void multiply(float factor = 1, bool own_token = false) {
    if (has_weights_) {
      commit_copies();
      await_copies<0>();
    } else {
      start_weights();
    }
    has_weights_ = false;
    MARK(3); // DEV

    // Rows of absent tokens hold whatever was there, which reaches only their own sums.
    const auto token_of = [&](int index) {
      return kTokens > 8 ? index : own_token ? band() : lesser(index, tokens_ - 1);
    };
    Sums sums = {};
    if (is_packed()) {
      const SlabLayout& layout = weight_->layout;
      const int token = token_of(lane_index() % 8);
      with_encoding(layout.encoding, [&](auto kind) {
        constexpr Encoding kKind = decltype(kind)::value;
        if constexpr (kKind == Encoding::int4 || kKind == Encoding::e4m3) {
          if (layout.group_size >= kWideGroup) return multiply_codes<kKind, kWideGroup>(sums, token);
        } else if constexpr (kKind == Encoding::e2m1) {
          if (layout.streams_scales) return multiply_codes<kKind, 16, true>(sums, token);
        }
        multiply_codes<kKind, least_group(kKind)>(sums, token);
      });
    } else {
      multiply_plain(sums, token_of(lane_index() / 4));
    }
    block_barrier();
    MARK(4); // DEV
    store_sums(sums, factor, own_token ? 1 : tokens_);
    block_barrier();
  }

  // After multiply(): a row of the block's bands, added up over `bands` of them.
  HOTOPS_DEVICE float sum(int row, int token, int bands = 1) const {
    const int group_size = lesser(plan_.token_rows, kTokens) * kSumRow;
    const float* first = sums_memory() + row / kBandRows * plan_.depth_groups * group_size +
                         token * kSumRow + row % kBandRows;
    const int groups = bands * plan_.depth_groups;
    float total = *first;
#pragma unroll 1
    for (int group = 1; group < groups; group += 4) {
#pragma unroll
      for (int i = group; i < group + 4; ++i) total += i < groups ? first[i * group_size] : 0;
    }
    return total;
  }

 private:
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kColumns = kShape.step_columns();
  static constexpr int kSegments = kColumns / kSegmentColumns;
  static constexpr int kSumRow = kBandRows + SlabTileShape::kSumPadding;
  static constexpr int kGroupBytes = kGroupLanes * kPackBytes;  // that one copy moves
  static constexpr int kWideGroup = 128;  // the usual formats, which look up fewer factors
  static constexpr int kStepCodeBytes = SlabTileShape::kStepSegments * 4 * kSlabLineBytes;  // of 4 bits
  using Sums = float[kSlabs][kTokens / 8][4];

  HOTOPS_DEVICE const T** addresses() const { return reinterpret_cast<const T**>(memory_); }
  HOTOPS_DEVICE T* token_ring() const {
    return reinterpret_cast<T*>(memory_ + SlabPlan::kAddressBytes);
  }
  HOTOPS_DEVICE float* sums_memory() const { return reinterpret_cast<float*>(token_ring()); }
  HOTOPS_DEVICE char* table() const { return memory_ + plan_.tables_at + band() * plan_.table_bytes; }
  HOTOPS_DEVICE char* own_stage(int stage) const {
    return own_ring_ + stage * plan_.stage_bytes;
  }

  HOTOPS_DEVICE bool is_packed() const { return rows_ > 0 && !weight_->is_plain(); }
  HOTOPS_DEVICE int ahead() const { return lesser(plan_.stages - 1, plan_.steps); }
  HOTOPS_DEVICE int own_column() const { return place_.remainder * kColumns; }

  // Lines two apart would share their banks.
  HOTOPS_DEVICE static int swizzled(int offset) { return offset ^ (offset >> 3 & kPackBytes); }

  HOTOPS_DEVICE void start_weights() const {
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
    CodeCursor cursor = cursor_at(0);
#pragma unroll 1
    for (int step = 0; step < plan_.stages - 1; ++step) {
      if (is_packed()) copy_codes(cursor, own_stage(step), layout.segment_bytes);
      if (is_packed() && layout.streams_scales) copy_scales(step, own_stage(step));
      commit_copies();
    }
    await_all_but(plan_.stages - 1);
    block_barrier();
    if (!has_table) return;

    const int first_row = band_lane % 2 * kFactorRows;
    const int slab = band_lane / 2 % kSlabs;
    const int last_group = (round_up(plan_.depth, kColumns) - 1) >> layout.group_shift;
#pragma unroll 1
    for (int group = band_lane / (2 * kSlabs); group <= last_group;
         group += band_lanes / (2 * kSlabs)) {
      uint4 packs[2];
      GroupFactors(planes + slab * plan_.plane_bytes, layout, group, first_row).round_to<T>(packs);
      store_factors(table() + (group * kSlabs + slab) * factor_bytes(layout.encoding),
                    layout.encoding, first_row, packs);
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

  // Where this lane copies from in a step, and how many bytes of codes the slab has from there on.
  struct CodeCursor {
    const char* from;
    int left;
  };

  HOTOPS_DEVICE CodeCursor cursor_at(int step) const {
    const SlabLayout& layout = weight_->layout;
    const int segment = (step * plan_.step_columns + own_column()) / kSegmentColumns;
    const int own = lane_index() * kPackBytes;
    return {slab_ + layout.offset_of(segment) + own,
            (layout.segments - segment) * layout.segment_bytes - own};
  }

  // What a stage keeps past the weight's end decodes to finite numbers, and meets zeros of x.
  HOTOPS_DEVICE void copy_codes(CodeCursor& cursor, char* stage, int segment_bytes) const {
    const int piece_bytes = kSegments * segment_bytes;
    const int own = lane_index() * kPackBytes;
#pragma unroll
    for (int offset = 0; offset < kSegments * kGroupBytes; offset += kGroupBytes) {
      const bool in_piece = offset + kGroupBytes <= piece_bytes || offset + own < piece_bytes;
      if (in_piece && offset < cursor.left) {
        copy_from_each_slab(stage + swizzled(own) + offset, piece_bytes, cursor.from + offset);
      }
    }
    cursor.from += plan_.depth_groups * piece_bytes;
    cursor.left -= plan_.depth_groups * piece_bytes;
  }

  // Half of the lanes copy one group of one slab each, in the order of a table.
  HOTOPS_DEVICE void copy_scales(int step, char* stage) const {
    const int slab = lane_index() % kSlabs;
    const int group = (step * plan_.step_columns + own_column()) / 16 + lane_index() / kSlabs;
    const bool live = slab * kSlabRows < rows_ && group < weight_->layout.groups;
    if (lane_index() < SlabTileShape::kStepScaleBytes / kPackBytes && step < plan_.steps) {
      copy_async(stage + kStepCodeBytes + lane_index() * kPackBytes,
                 slab_ + slab * weight_->slab_bytes + group * kSlabRows, live);
    }
  }

  // Into the group's own table, which has room for one step.
  HOTOPS_DEVICE void convert_scales(const char* stage, char* table) const {
    constexpr int kMadeUp = shortfall<T>(Encoding::e2m1) - sum_shortfall<T>(Encoding::e2m1);
    RowNumbers scales = read_e4m3(stage + kStepCodeBytes + lane_index() * kFactorRows);
#pragma unroll
    for (float& scale : scales.values) scale *= two_to_the(kMadeUp);
    Pack<T>::round(scales).store(reinterpret_cast<T*>(table) + lane_index() * kFactorRows);
    warp_barrier();
  }

  HOTOPS_DEVICE void copy_tokens(int step, int stage) const {
#pragma unroll 1
    for (int i = thread_index(); i < tokens_ * plan_.copied_packs.value(); i += thread_count()) {
      const auto [token, pack] = plan_.copied_packs.split(i);
      const int column = step * plan_.step_columns + pack * 8;
      const T* row = addresses()[token];
      T* to = token_ring() + token * plan_.token_stride + stage * plan_.step_columns;
      if (row != nullptr) {
        copy_async(to + (pack ^ (token & 7)) * 8, row + column, column < plan_.depth);
      }
    }
  }

  // Each group runs this loop in the branch for its own format. fetch(step, stage) starts its next copies,
  // and use(column, stage, place) multiplies, where x has that column at `place` in its ring.
  template <class Fetch, class Use>
  HOTOPS_DEVICE void run_steps(Fetch fetch, Use use) const {
    int full = 0;
    int filling = plan_.stages - 1;
#pragma unroll 1
    for (int step = 0; step < plan_.steps; ++step) {
      await_all_but(plan_.stages - 2);
      step > 0 && plan_.resident ? warp_barrier() : barrier_of_branches();
      const int coming = step + plan_.stages - 1;
      fetch(coming, filling);
      if (!plan_.resident && coming < plan_.steps) copy_tokens(coming, filling);
      commit_copies();
      const int column = step * plan_.step_columns + own_column();
      const int place = plan_.resident ? column : full * plan_.step_columns + own_column();
      if (column < plan_.depth) use(column, full, place);
      filling = full;
      full = full + 1 == plan_.stages ? 0 : full + 1;
    }
  }

  // A factor holds for at least `Span` columns.
  template <Encoding Kind, int Span, bool StreamsScales = false>
  HOTOPS_DEVICE void multiply_codes(Sums& sums, int token) const {
    constexpr int kSegmentBytes = code_bits(Kind) * kSlabLineBytes;
    constexpr int kGroupFactorBytes = kSlabs * factor_bytes(Kind);
    const SlabLayout& layout = weight_->layout;
    const int shift = StreamsScales ? 4 : layout.group_shift;
    char* own_table = table() + (StreamsScales ? place_.remainder * 2 * SlabTileShape::kStepScaleBytes : 0);
    const T* own_row = token_ring() + token * plan_.token_stride;
    const int own_pack = lane_index() / 8 ^ (token & 7);
    float2 super_scales[kSlabs];
#pragma unroll
    for (int slab = 0; StreamsScales && slab < kSlabs; ++slab) {
      const auto* scales = layout.super_scales.at<float2>(slab_ + slab * weight_->slab_bytes, 0);
      super_scales[slab] = slab * kSlabRows < rows_ ? scales[own_row_pair()] : float2{};
    }

    // A lone chain of sums would wait for each product before it.
    constexpr bool kHasSpare = kSlabs * kTokens == 8;
    Sums spare = {};
    CodeCursor cursor = cursor_at(plan_.stages - 1);
    const auto fetch = [&](int step, int stage) {
      copy_codes(cursor, own_stage(stage), kSegmentBytes);
      if (StreamsScales) copy_scales(step, own_stage(stage));
    };
    run_steps(fetch, [&](int column, int stage, int place) {
      const char* codes = own_stage(stage);
      const char* factors = own_table + own_factor_offset(Kind);
      if (StreamsScales) convert_scales(codes, own_table);
      if (!StreamsScales) factors += (column >> shift) * kGroupFactorBytes;
      Factor held[kSlabs];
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
          decode_segment<T, Kind>(w[slab], line, [&](int within) {
            const int offset = segment * kSegmentColumns + within;
            if (offset % Span == 0) {
              held[slab] = load_factor<Kind>(factors + (offset >> shift) * kGroupFactorBytes + slab * factor_bytes(Kind));
            }
            return held[slab];
          });
        }
        const T* x = own_row + (own_pack ^ segment % 2 * 4) * 8 + place + segment / 2 * 64;
#pragma unroll
        for (int n = 0; n < kTokens / 8; ++n) {
          uint32_t inputs[4];
          load_matrices(inputs, x + 8 * n * plan_.token_stride);
#pragma unroll
          for (int i = 0; i < 2 * kSlabs; ++i) {
            const int slab = i % kSlabs, half = i / kSlabs;
            mma<T>((kHasSpare && half == 1 ? spare : sums)[slab][n], w[slab][half], inputs[2 * half], inputs[2 * half + 1]);
          }
        }
      }
    });

#pragma unroll
    for (int i = 0; i < kSlabs * kTokens / 2; ++i) {
      const int slab = i % kSlabs, n = i / kSlabs / 4, j = i / kSlabs % 4;
      if (kHasSpare) sums[slab][n][j] += spare[slab][n][j];
      sums[slab][n][j] *= two_to_the(sum_shortfall<T>(Kind));
      if (StreamsScales) sums[slab][n][j] *= j < 2 ? super_scales[slab].x : super_scales[slab].y;
    }
  }

  HOTOPS_DEVICE const T* plain_row(int row) const {
    return reinterpret_cast<const T*>(slab_ + lesser(row, rows_ - 1) * (weight_->slab_bytes / kSlabRows));
  }

  // Straight from L2. A lane takes eight neighbouring columns, of the weights and of x alike.
  HOTOPS_DEVICE void multiply_plain(Sums& sums, int token) const {
    constexpr int kLoads = kTokens > 16 ? 2 : 4 / kSlabs;  // segments in flight
    const auto multiply_some = [&](int first, int done, const T* x) {
      Pack<T> w[kLoads][kSlabs][2];
#pragma unroll
      for (int i = 0; i < kLoads * kSlabs * 2; ++i) {
        const int segment = i / (2 * kSlabs), slab = i / 2 % kSlabs;
        const int column = first + done + segment * kSegmentColumns + lane_index() % 4 * 8;
        const T* row = plain_row(slab * kSlabRows + 2 * own_row_pair() + i % 2);
        if (column < plan_.depth) w[segment][slab][i % 2] = Pack<T>::stream(row + column);
      }
#pragma unroll
      for (int i = 0; i < kLoads * kTokens / 8; ++i) {
        const int segment = i % kLoads, n = i / kLoads;
        const int pack = (done / 8 + 4 * segment + lane_index() % 4) ^ (token & 7);
        const uint4 inputs = Pack<T>::load(x + 8 * n * plan_.token_stride + pack * 8).bits;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const uint4 even = w[segment][slab][0].bits, odd = w[segment][slab][1].bits;
          mma<T>(sums[slab][n], {even.x, odd.x, even.y, odd.y}, inputs.x, inputs.y);
          mma<T>(sums[slab][n], {even.z, odd.z, even.w, odd.w}, inputs.z, inputs.w);
        }
      }
    };
    run_steps([](int /*step*/, int /*stage*/) {}, [&](int column, int /*stage*/, int place) {
#pragma unroll 1
      for (int done = 0; rows_ > 0 && done < kColumns; done += kLoads * kSegmentColumns) {
        multiply_some(column, done, token_ring() + token * plan_.token_stride + place);
      }
    });
  }

  HOTOPS_DEVICE void store_sums(const Sums& sums, float factor, int tokens) const {
    const int first_token = lane_index() % 4 * 2;
    float* own = sums_memory() + 2 * own_row_pair() +
                 (group_index() * lesser(plan_.token_rows, kTokens) + first_token) * kSumRow;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (first_token + token >= tokens) continue;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float* sum = &sums[slab][i / 2][i % 2];
        *reinterpret_cast<float2*>(own + token * kSumRow + slab * kSlabRows) = {sum[0] * factor,
                                                                                 sum[2] * factor};
      }
    }
  }

  char* memory_;
  const SlabLaunch& plan_;
  Divisor::Parts place_;  // the group's band, and its part of the depth
  char* own_ring_;
  const WeightView* weight_ = nullptr;
  const char* slab_ = nullptr;
  int rows_ = 0;
  int tokens_ = 0;
  bool has_weights_ = false;
};

// Calls body(SlabTile*) for a dtype and one of the first `Count` tiles.
template <int Count, class Body>
void with_slab_tile(DType dtype, int tile, Body body) {
  if constexpr (Count > 1) {
    if (tile != Count - 1) return with_slab_tile<Count - 1>(dtype, tile, body);
  }
  with_half_type(dtype, [&](auto element) {
    body(static_cast<SlabTile<decltype(element), Count - 1>*>(nullptr));
  });
}

}  // namespace hotops::gpu
