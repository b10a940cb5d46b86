#include "ops/matmul/slab_plan.h"

#include <numeric>

namespace hotops {

void SlabNeeds::include(const Tensor& weight, const WeightView& view) {
  depth = weight.size(-1);
  if (view.is_plain()) {
    streamable &= in_whole_packs(weight);
    has_plain = true;
    if (last_plain_rows >= 0) last_plain_rows += view.rows;
    return;
  }
  if (has_plain) last_plain_rows = -1;
  const SlabLayout& layout = view.layout;
  streamable &= layout.suits_tensor_cores() && !weight.format.int8_activations && depth <= 1 << 20;
  if (!streamable) return;
  suits_lone_rows &= lone_row_format.include(layout);
  const int64_t groups =
      ((round_up(depth, kSlabTiles[kOneSlabTile].step_columns()) - 1) >> layout.group_shift) + 1;
  bits = greater(bits, code_bits(layout.encoding));
  streams_scales |= layout.streams_scales;
  if (layout.streams_scales) return;
  plane_bytes = greater(plane_bytes, layout.codes_start);
  table_bytes = greater(table_bytes, groups * factor_bytes(layout.encoding));
}

void SlabNeeds::align_to(int64_t row) {
  row_alignment = static_cast<int>(std::gcd(row, row_alignment));
  streamable &= row_alignment >= kSlabRows;
}

SlabPlan::SlabPlan(const SlabNeeds& needs, const SlabPolicy& policy)
    : depth(static_cast<int>(needs.depth)),
      depth_groups(policy.depth_groups),
      token_rows(policy.token_rows),
      may_scale_sums(!policy.invariant) {
  const SlabTileShape& tile = kSlabTiles[policy.tile];
  const int groups = policy.bands * depth_groups;
  const int scale_bytes = needs.streams_scales ? SlabTileShape::kStepScaleBytes : 0;
  step_columns = depth_groups * tile.step_columns();
  steps = ceil_div(depth, step_columns);
  // The swizzle of x spans 64 columns.
  panel_steps = round_up(ceil_div(steps, policy.panels), step_columns % 64 == 0 ? 1 : 2);
  panel_columns = panel_steps * step_columns;
  token_sums = groups * (tile.band_rows() + SlabTileShape::kSumPadding) + 2;
  group_bytes = SlabTileShape::kStepSegments * needs.bits * kSlabLineBytes + scale_bytes;
  stage_bytes = groups * group_bytes;
  plane_bytes = static_cast<int>(needs.plane_bytes);
  const int64_t band_table =
      round_up(greater(tile.slabs * needs.table_bytes, depth_groups * 2 * scale_bytes), kLineBytes);
  table_bytes = static_cast<int>(band_table);

  // The planes pass through the stage that is filled last, and the sums take the place of it all.
  const int64_t tables = kAddressBytes + int64_t{token_rows} * panel_columns * 2;
  const int64_t ring = tables + policy.bands * band_table;
  const int64_t planes = ring + int64_t{lesser(SlabTileShape::kStages - 1, steps)} * stage_bytes;
  const int64_t last_stage = greater(steps >= SlabTileShape::kStages ? stage_bytes : 0,
                                     needs.plane_bytes * policy.bands * tile.slabs);
  const int64_t sums = int64_t{lesser(token_rows, tile.tokens)} * token_sums * 4;
  tables_at = static_cast<int>(tables);
  ring_at = static_cast<int>(ring);
  planes_at = static_cast<int>(planes);
  shared_bytes = greater(planes + last_stage, kAddressBytes + sums);
}

SlabPolicy completed(SlabPolicy policy, const SlabNeeds& needs, int other_bytes, const char* why) {
  policy.tier = GpuTier::sm80;
  policy.threads = policy.bands * policy.depth_groups * kGroupLanes;
  policy.registers = kSlabTiles[policy.tile].registers();
  policy.shared_bytes =
      static_cast<int>(lesser(other_bytes + SlabPlan(needs, policy).shared_bytes, INT32_MAX));
  policy.why = why;
  return policy;
}

SlabPolicy lone_row_policy(const SlabNeeds& needs, int bands, int depth_groups, int rows,
                           int other_bytes) {
  const auto steps = static_cast<int>(ceil_div(needs.depth, LoneRowTile::kStepColumns));
  const int64_t rings = int64_t{bands} * depth_groups *
                        LoneRowTile::ring_bytes(needs.bits, ceil_div(steps, depth_groups));
  const int64_t staged = int64_t{rows} * LoneRowTile::staged_bytes(steps);
  SlabPolicy policy;
  policy.tier = GpuTier::sm80;
  policy.threads = bands * depth_groups * kGroupLanes;
  policy.registers = LoneRowTile::kRegisters;
  policy.shared_bytes = static_cast<int>(lesser(
      LoneRowTile::sum_bytes(bands * depth_groups) + rings + staged + other_bytes, INT32_MAX));
  policy.why = "a lone row: each chunk of x has a column of the product";
  policy.bands = bands;
  policy.depth_groups = depth_groups;
  policy.lone_row = true;
  return policy;
}

SlabPolicy smallest_slab_policy(const SlabNeeds& needs, int bands, int token_rows,
                                int other_bytes) {
  SlabPolicy policy;
  policy.bands = bands;
  policy.panels = static_cast<int>(ceil_div(needs.depth, 1024));
  policy.token_rows = token_rows;
  return completed(policy, needs, other_bytes, "the least shared memory");
}

}  // namespace hotops
