#include "ops/matmul/policy.h"

#include <algorithm>

#include "ops/linear/sm90_policy.h"

namespace hotops {
namespace {

// The kernel for a lone row needs a block for each.
constexpr int kMostPlainRows = 256;

bool can_norm_portably(const PackedShape& shape) {
  return size_of(shape.dtype) == 2 && shape.needs.streamable;
}

// Each block stages x for itself, so the best are as large as still fill the card in even waves.
void add_portable(std::vector<PackedPolicy>& policies, const Hardware& hardware,
                  const PackedShape& shape) {
  using Tile = PortablePackedTile;
  const int64_t units = greater(ceil_div(shape.depth, Tile::kColumnUnit), 1);
  const int room = lesser(hardware.shared_bytes_per_block, hardware.shared_bytes_per_sm / 2 - 1024);
  PackedPolicy policy;
  policy.threads = Tile::kThreads;
  policy.registers = 128;
  policy.shared_bytes = static_cast<int>(
      lesser(Tile::kOtherBytes + units * Tile::unit_bytes(false),
             greater(lesser(room, 48 << 10), Tile::kOtherBytes + Tile::unit_bytes(false))));
  policy.why = "a thread decodes runs of segments of four weight rows";
  policy.invariant = !can_stream(hardware, shape.dtype, shape.needs);
  const int64_t bands = ceil_div(shape.columns(), kSlabRows);
  const int64_t wave = int64_t{hardware.sms} * resident_blocks(policy, hardware);
  const int64_t waves = ceil_div(shape.rows * ceil_div(bands, Tile::kMostBands), wave);
  for (const int64_t more : {1, 2}) {
    const int64_t token_blocks = more * waves * wave / shape.rows;
    policy.bands = static_cast<int>(greater(ceil_div(bands, token_blocks), 4));
    policies.push_back(policy);
  }
}

int64_t rows_per_matrix(const PackedShape& shape) {
  return ceil_div(shape.rows, greater(shape.experts, 1));
}

// With fewer rows, a product is bound by reading the weights.
bool rounds_to_fp8(const PackedShape& shape) {
  return shape.fp8_activations && rows_per_matrix(shape) >= 32;
}

void add_sm90(std::vector<PackedPolicy>& policies, const PackedShape& shape) {
  PackedPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = Sm90PackedTile::kThreads;
  policy.registers = 128;
  policy.shared_bytes = Sm90PackedTile::kSharedBytes;
  policy.why = "persistent blocks, which decode the weights into wgmma's registers";
  policy.fp8_inputs = rounds_to_fp8(shape);
  const bool shares_weights =
      rows_per_matrix(shape) > (shape.experts > 0 ? 64 : Sm90PackedTile::kRows);
  for (const bool paired : {shares_weights, !shares_weights}) {
    policy.cluster = paired ? 2 : 1;
    policies.push_back(policy);
  }
}

void add_splits(std::vector<PackedPolicy>& policies, const Hardware& hardware,
                const PackedShape& shape) {
  const SplitShape dense{shape.dense_shape(), shape.needs.bits};
  for (const ProductPolicy& split : split_policies(hardware, dense)) {
    policies.push_back({{split}});
    policies.back().split = split;
  }
}

// How long a dense product takes, in rows of a 16-bit BLAS. The rates are an H200's.
struct Costs {
  double streamed, expanded, on_hopper = kInfinity, split = kInfinity;

  Costs(const Hardware& hardware, const PackedShape& shape)
      : streamed(4.8 * static_cast<double>(shape.rows)),
        expanded(300 + static_cast<double>(greater(shape.rows, 250))) {
    if (!can_stream(hardware, shape.dtype, shape.needs))
      streamed = 64. * static_cast<double>(shape.rows);
    if (hardware.tier != GpuTier::sm90) return;
    if (shape.suits_splits && shape.experts == 0 && shape.rows > 8 && shape.rows <= 512)
      split = 70 + 1.2 * static_cast<double>(shape.rows);
    if (!shape.mappable || shape.rows <= 64) return;
    const int64_t across = ceil_div(shape.weight_rows, Sm90PackedTile::kWeightRows);
    const int64_t tiles =
        round_up(across * ceil_div(shape.rows, Sm90PackedTile::kRows), hardware.sms);
    on_hopper = static_cast<double>(tiles * Sm90PackedTile::kRows) / static_cast<double>(across) /
                (rounds_to_fp8(shape) ? 1.3 : 0.88);
  }
};

std::vector<SlabPolicy> streaming_policies(const Hardware& hardware, const PackedShape& shape) {
  if (!can_stream(hardware, shape.dtype, shape.needs)) return {};
  SlabWork work{shape.needs};
  work.matrices = shape.experts > 0 ? lesser(shape.rows, shape.experts) : 1;
  work.weight_rows = shape.weight_rows;
  work.tokens = rows_per_matrix(shape);
  work.most_tokens = static_cast<int>(lesser(shape.rows, 32));
  work.gated = shape.gated;
  work.normed = shape.normed;
  const int64_t plain_rows = shape.needs.last_plain_rows;
  work.lone_rows = shape.rows == 1 && shape.experts == 0 && shape.needs.suits_lone_rows &&
                   plain_rows >= 0 && plain_rows <= (shape.gated ? 0 : kMostPlainRows);
  work.other_bytes = kNormExchangeBytes;
  return policies_for_tiles(hardware, work);
}

}  // namespace

std::vector<PackedPolicy> candidates(const Hardware& hardware, const PackedShape& shape) {
  std::vector<PackedPolicy> policies;
  const Costs costs(hardware, shape);
  const bool sm90_first = shape.experts > 0 ? shape.mappable : costs.on_hopper < costs.streamed;
  const bool splits_first = costs.split < lesser(costs.streamed, costs.on_hopper);
  if (splits_first) add_splits(policies, hardware, shape);
  if (sm90_first) add_sm90(policies, shape);
  for (const SlabPolicy& policy : streaming_policies(hardware, shape)) policies.push_back({policy});
  if (!sm90_first && costs.on_hopper < kInfinity) add_sm90(policies, shape);
  if (!splits_first && costs.split < kInfinity) add_splits(policies, hardware, shape);
  if (!shape.normed || can_norm_portably(shape)) add_portable(policies, hardware, shape);
  return policies;
}

std::vector<Method<LinearMethod>> candidates(const Hardware& hardware,
                                             const PackedMethodShape& shape) {
  using M = Method<LinearMethod>;
  constexpr M kFusedNorm{LinearMethod::fused_norm, "fused_norm",
                         "repeating the norm in every block is cheaper than one more kernel"};
  constexpr M kKernel{LinearMethod::kernel, "kernel", "the weights are read as they are packed"};
  constexpr M kBlas{LinearMethod::blas, "blas",
                    "bound by arithmetic, so expanding the weights pays"};
  if (hardware.batch_invariant) return {kKernel};
  if (shape.normed && shape.rows == 1) {
    const bool can_norm = can_stream(hardware, shape.dtype, shape.needs)
                              ? !streaming_policies(hardware, shape).empty()
                              : can_norm_portably(shape);
    if (can_norm) return {kFusedNorm, kKernel};
  }
  // A rival is listed only within a factor of two, where it may win.
  const Costs costs(hardware, shape);
  const double own = std::min({costs.streamed, costs.on_hopper, costs.split});
  if (!shape.has_blas || shape.int8_activations || 2 * own < costs.expanded) return {kKernel};
  if (own < costs.expanded) return {kKernel, kBlas};
  if (own < 2 * costs.expanded) return {kBlas, kKernel};
  return {kBlas};
}

}  // namespace hotops
