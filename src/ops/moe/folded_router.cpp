#include "ops/moe/folded_router.h"

#include <random>

namespace hotops {

std::optional<FoldedRouter> fold_router(Call& call, const LinearProblem& product,
                                        ProductPolicy& policy) {
  const Hardware& hardware = call.hardware();
  // With the float32 logits of a sigmoid, GLM-4.7-Flash gained nothing on an H200.
  if (product.out.dtype != product.dtype) return {};
  if (hardware.tier != GpuTier::sm90 || hardware.batch_invariant || product.rows != 1 ||
      !suits_columns(hardware, product) || policy.threads * policy.pack < product.depth ||
      policy.pack == 1) {
    return {};
  }
  FoldedRouter router;
  router.pairs = static_cast<int>(product.pairs());
  router.blocks = ceil_div(router.pairs, FoldedRouter::kBlockPairs);
  router.sums_at = policy.shared_bytes;
  const int sums = policy.threads / kGroupLanes * (2 * FoldedRouter::kBlockPairs + 1);
  router.logits_at = round_up(router.sums_at + sums * 4, kPackBytes);
  router.input_at = round_up(router.logits_at + router.pairs * 4, kPackBytes);
  const auto end = static_cast<int>(router.input_at + product.depth * size_of(product.dtype));
  if (end > hardware.shared_bytes_per_block) return {};
  policy.shared_bytes = end;
  policy.leading_blocks = router.blocks;

  thread_local std::mt19937_64 tickets(std::random_device{}());
  for (uint64_t& half : router.ticket) half = tickets() >> 16;
  router.letters = call.scratch<char>(int64_t{FoldedRouter::kCopies} * router.pairs * kPackBytes);
  router.product = product;
  return router;
}

}  // namespace hotops
