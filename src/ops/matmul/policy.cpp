#include "ops/matmul/policy.h"

#include <cstdlib>

namespace hotops {
namespace {

void add_portable(std::vector<PackedPolicy>& policies, const PackedShape& shape) {
  const int64_t segments = ceil_div(shape.depth, kSegmentColumns);
  const bool is_deep = segments >= PackedPolicy::kMaxPortableThreads / kSlabRows;
  for (const int threads : {is_deep ? 256 : 128, is_deep ? 128 : 256}) {
    PackedPolicy policy;
    policy.threads = threads;
    policy.registers = 128;
    policy.why = "a thread decodes its own segments of one weight row";
    policy.tokens = static_cast<int>(lesser(bucket(shape.rows), threads / kSlabRows));
    policy.shared_bytes = 2 * policy.tokens * threads * 4;
    policies.push_back(policy);
  }
}

int64_t rows_per_matrix(const PackedShape& shape) {
  return ceil_div(shape.rows, greater(shape.experts, 1));
}

void add_sm90(std::vector<PackedPolicy>& policies, const PackedShape& shape) {
  PackedPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Sm90PackedTile::kThreads;
  policy.registers = 128;
  policy.shared_bytes = Sm90PackedTile::kSharedBytes;
  policy.why = "persistent blocks, which decode the weights into wgmma's registers";
  policy.fp8_inputs = shape.fp8_activations && rows_per_matrix(shape) >= 32;
  const bool shares_weights = rows_per_matrix(shape) > Sm90PackedTile::kRows / 2;
  for (const bool paired : {shares_weights, !shares_weights}) {
    policy.cluster = paired ? 2 : 1;
    for (int variant = 0; variant < (getenv("HOTOPS_WIDE") ? 2 : 1); ++variant) {
      policy.variant = variant;
      policies.push_back(policy);
    }
  }
}

// Whether Hopper's kernel has enough rows, and enough tiles for the card.
bool suits_sm90(const Hardware& hardware, const PackedShape& shape) {
  const int64_t tiles = ceil_div(shape.weight_rows, Sm90PackedTile::kWeightRows) *
                        ceil_div(shape.rows, Sm90PackedTile::kRows);
  return hardware.tier == GpuTier::sm90 && shape.mappable &&
         (shape.experts > 0 || (shape.rows > 64 && 3 * tiles >= hardware.sms));
}

SlabWork work_of(const PackedShape& shape) {
  return {shape.needs,
          rows_per_matrix(shape),
          shape.experts > 0 ? lesser(shape.rows, shape.experts) : 1,
          shape.weight_rows,
          shape.gated,
          static_cast<int>(lesser(shape.rows, 64)),
          kSlabTileCount,
          kNormExchangeBytes};
}

}  // namespace

bool can_stream(const Hardware& hardware, DType dtype, const SlabNeeds& needs) {
  return has_tensor_cores(hardware, dtype, needs.streamable);
}

std::vector<SlabPolicy> slab_policies(const Hardware& hardware, const SlabWork& work) {
  std::vector<SlabPolicy> policies;
  const bool wide = getenv("HOTOPS_WIDE") != nullptr;
  const int halves = work.gated ? 2 : 1;
  const auto add = [&](int tile, int bands, int depth_groups, int stages, int prefetch, int rows = 8, bool resident = false) {
    const SlabTileShape& shape = kSlabTiles[tile];
    if (tile >= work.tile_count || shape.band_rows() > work.needs.row_alignment) return;
    if (work.tile_count > 4 && shape.slabs == 4) return;
    SlabPolicy policy;
    policy.tile = tile;
    policy.bands = bands;
    policy.depth_groups = depth_groups;
    policy.stages = stages;
    policy.token_rows = shape.tokens > 8 ? shape.tokens : lesser(work.most_token_rows, rows);
    policy.resident = resident || policy.token_rows == 1;
    policy.prefetch_kib = prefetch;
    policy = completed(policy, work.needs, work.other_bytes, "bands of slabs stream through the tensor cores");
    const int steps = SlabPlan(work.needs, policy).steps;
    const int64_t columns = int64_t{depth_groups} * shape.step_columns();
    const int64_t blocks = work.matrices * ceil_div(work.weight_rows, bands * shape.band_rows()) * ceil_div(work.tokens, shape.tokens);
    if (wide && !policies.empty() && (columns > work.needs.depth || stages > steps + 1 || blocks < 100 || policy.threads < 128 || (policy.threads < 256 && blocks < 200) || (blocks > 1000 && depth_groups > 2))) return;
    if (fits(policy, hardware)) policies.push_back(policy);
  };
  const int first = work.tokens <= 8 ? 0 : work.tokens <= 16 && work.tile_count > 4 ? 4 : 3;
  add(first, 2, 2, 2, prefetch_kib(hardware));
  for (int tile = 0; tile < kSlabTileCount; ++tile) {
    const SlabTileShape& shape = kSlabTiles[tile];
    if (!wide) {
      add(tile, 2 + tile % 2 * 2, 1 + tile % 3, 2 + tile % 3, prefetch_kib(hardware), 8, tile % 2);
      continue;
    }
    if (shape.tokens > greater(bucket(work.tokens), 8) || 4 * shape.tokens < lesser(work.tokens, 64) || (shape.tokens == 8 && work.tokens > 8)) continue;
    const int even = round_up(ceil_div(work.matrices * work.weight_rows * ceil_div(work.tokens, shape.tokens), shape.band_rows() * hardware.sms), halves);
    for (const int bands : {1, 2, 4, 8, 16, even > 16 || (even & (even - 1)) == 0 ? 0 : even}) {
      if (bands == 0 || bands % halves != 0) continue;
      for (const int depth_groups : {1, 2, 4, 8, 16}) {
        for (const int stages : {2, 3, 4, 5}) {
          if (work.tile_count == 4 && work.most_token_rows > 1) {
            if (stages == 5) continue;
            add(tile, bands, depth_groups, stages, 0, 8, false);
            add(tile, bands, depth_groups, stages, 0, 8, true);
            if (work.gated) add(tile, bands, depth_groups, stages, 0, 4, true);
            continue;
          }
          for (const int prefetch : {0, 8192, 32768}) {
            add(tile, bands, depth_groups, stages, prefetch);
            if (work.tokens == 16) add(tile, bands, depth_groups, stages, prefetch, 8, true);
          }
        }
      }
    }
  }
  SlabPolicy smallest = smallest_slab_policy(work.needs, halves, lesser(work.most_token_rows, 8), work.other_bytes);
  if (work.most_token_rows > 1) policies.push_back(smallest);
  return policies;
}

std::vector<PackedPolicy> candidates(const Hardware& hardware, const PackedShape& shape) {
  std::vector<PackedPolicy> policies;
  const bool sm90_first = suits_sm90(hardware, shape);
  if (sm90_first) add_sm90(policies, shape);
  if (can_stream(hardware, shape.dtype, shape.needs)) {
    for (const SlabPolicy& policy : slab_policies(hardware, work_of(shape))) policies.push_back({policy});
  }
  if (shape.normed) return policies;
  if (!sm90_first && shape.mappable && shape.rows > 32) add_sm90(policies, shape);
  add_portable(policies, shape);
  return policies;
}

std::vector<Method<LinearMethod>> candidates(const Hardware& hardware,
                                             const PackedMethodShape& shape) {
  using M = Method<LinearMethod>;
  constexpr M kFusedNorm{LinearMethod::fused_norm, "fused_norm",
                         "repeating the norm in every block is cheaper than one more kernel"};
  constexpr M kKernel{LinearMethod::kernel, "kernel", "the weights are read as they are packed"};
  constexpr M kBlas{LinearMethod::blas, "blas", "bound by arithmetic, so expanding the weights pays"};
  const bool streams = can_stream(hardware, shape.dtype, shape.needs);
  if (shape.normed && shape.rows == 1 && streams && !slab_policies(hardware, work_of(shape)).empty()) {
    return {kFusedNorm, kKernel};
  }
  const int most_kernel_rows = streams ? 256 : 8;
  if (!shape.has_blas || shape.int8_activations || 2 * shape.rows <= most_kernel_rows) return {kKernel};
  if (shape.rows <= most_kernel_rows || suits_sm90(hardware, shape)) return {kKernel, kBlas};
  if (shape.rows <= 2 * most_kernel_rows) return {kBlas, kKernel};
  return {kBlas};
}

}  // namespace hotops
