// How a block of the streaming tensor-core product divides its work and its shared memory.
//
// A band is the few neighbouring slabs that one lane group multiplies. A block has some bands, and
// for each some groups that share its depth. In a step, a group takes four segments: all of one
// slab, or fewer of each of several.
#pragma once

#include "ops/linear/stream_policy.h"
#include "ops/matmul/lone_row_plan.h"

namespace hotops {

struct SlabTileShape {
  static constexpr int kStages = 4;
  static constexpr int kStepSegments = 4;
  static constexpr int kStepScaleBytes = 128;  // where they stream with the codes
  static constexpr int kSumPadding = 2;        // spreads the sums over the banks

  int tokens;
  int slabs;  // of a band

  constexpr int band_rows() const { return slabs * kSlabRows; }
  constexpr int step_columns() const { return kStepSegments / slabs * kSegmentColumns; }
  constexpr int most_threads() const { return tokens * slabs <= 16 ? 1024 : 512; }
  constexpr int registers() const { return 65536 / most_threads(); }
};

// {tokens, slabs}. The experts' kernel has the first three, and the dense one all but the first.
constexpr SlabTileShape kSlabTiles[] = {{8, 4}, {8, 1}, {32, 2}, {16, 2}, {16, 1}};
constexpr int kSlabTileCount = sizeof(kSlabTiles) / sizeof(SlabTileShape);
constexpr int kFourSlabTile = 0;
constexpr int kOneSlabTile = 1;
constexpr int kManyTokensTile = 2;

// The most that any of a launch's weights needs.
struct SlabNeeds {
  int64_t depth = 0;
  int bits = 0;             // of a packed weight's codes
  int64_t plane_bytes = 0;  // of a slab
  int64_t table_bytes = 0;  // of a slab's factors
  int row_alignment = 128;  // no band of this many rows lies in two weights, or in gate and up
  bool streams_scales = false;
  bool streamable = true;
  bool has_plain = false;
  int64_t last_plain_rows = 0;  // negative if a packed weight follows a plain one
  bool suits_lone_rows = true;  // if it is streamable
  LoneRowFormat lone_row_format;

  void include(const Tensor& weight, const WeightView& view);
  void align_to(int64_t row);
};

struct SlabPolicy : Policy {
  int tile = kOneSlabTile;  // an index into kSlabTiles
  int bands = 0;
  int depth_groups = 1;
  int token_rows = 0;     // of x, in shared memory
  int panels = 1;         // into which x's columns are cut
  int prefetch_kib = 0;   // of weights, asked into L2 while the kernel before still runs
  bool lone_row = false;  // the kernel of lone_row.h, which has only bands and depth groups

  std::string describe() const {
    if (tier == GpuTier::sm90) return fields("teams", bands, "depth_groups", depth_groups);
    if (lone_row) return fields("lone_row", 1, "bands", bands, "depth_groups", depth_groups);
    return fields("tokens", kSlabTiles[tile].tokens, "slabs", kSlabTiles[tile].slabs, "bands",
                  bands, "depth_groups", depth_groups, "token_rows", token_rows, "panels", panels,
                  "prefetch_kib", prefetch_kib);
  }
};

// Places are in bytes from the start of the tile's shared memory, which holds the rows' addresses.
struct SlabPlan {
  static constexpr int kAddressBytes = 256;

  int depth, depth_groups, token_rows;
  int step_columns, steps;
  int panel_steps, panel_columns;
  int group_bytes, stage_bytes;  // of codes, in a stage
  int plane_bytes, table_bytes;  // of a slab, and of a band
  int token_sums;                // floats
  int tables_at, ring_at, planes_at;
  int64_t shared_bytes;
  bool may_scale_sums;  // which only one of the tiles can

  SlabPlan(const SlabNeeds& needs, const SlabPolicy& policy);
};

// Fills in the launch. `other_bytes` of shared memory come before the tile's.
SlabPolicy completed(SlabPolicy policy, const SlabNeeds& needs, int other_bytes, const char* why);

// `rows` of x are staged, and `other_bytes` of shared memory come after them.
SlabPolicy lone_row_policy(const SlabNeeds& needs, int bands, int depth_groups, int rows,
                           int other_bytes);

// The launch with the least shared memory.
SlabPolicy smallest_slab_policy(const SlabNeeds& needs, int bands, int token_rows, int other_bytes);

}  // namespace hotops
