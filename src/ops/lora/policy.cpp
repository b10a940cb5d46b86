#include "ops/lora/policy.h"

namespace hotops {
namespace {

// Up to here a batch may be one of decode, where a tile's tokens would each need their own pass.
constexpr int kMostMixedTokens = 256;
constexpr int kMostUniformTokens = 32;
constexpr int kMostSpans = 16;

LoraPolicy with_tile(const Hardware& hardware, const LoraShape& shape, int tile) {
  LoraPolicy policy;
  policy.tile = tile;
  // A wide tile has many sums to reduce, so each thread takes a longer run of the depth.
  policy.threads = tile == 1 ? LoraPolicy::kMaxThreads : 128;
  policy.registers = 255;
  policy.packs = hardware.load_bytes >= kPackBytes;
  policy.why = tile == 1 ? "a block for each token" : "neighbouring tokens share the weights";
  policy.invariant = hardware.batch_invariant && tile == 1;

  const int64_t tiles = policy.invariant ? 1 : ceil_div(shape.tokens, tile);
  const int64_t blocks = tiles * (shape.ranks / LoraPolicy::kRows);
  const int64_t passes = ceil_div(shape.depth, policy.threads * LoraPolicy::kThreadDepth);
  // One wave of blocks, in both launches.
  const int64_t wave = int64_t{hardware.sms} * (tile == 1 ? 3 : 4);
  const int64_t wanted = wave / greater(blocks, 1);
  const int64_t pieces = greater(lesser(lesser(passes, wanted), LoraPolicy::kMaxPieces), 1);
  policy.pieces = static_cast<int>(pieces);
  const int64_t spans =
      ceil_div(ceil_div(shape.width, policy.threads), greater(wave / greater(shape.tokens, 1), 1));
  if (tile == 1) policy.spans = static_cast<int>(lesser(spans, kMostSpans));

  const int exchanged = policy.threads / kGroupLanes * LoraPolicy::kRows;
  policy.shared_bytes = tile * greater(shape.ranks, exchanged) * size_of(DType::float32);
  return policy;
}

}  // namespace

std::vector<LoraPolicy> candidates(const Hardware& hardware, const LoraShape& shape) {
  const LoraPolicy narrow = with_tile(hardware, shape, 1);
  const LoraPolicy wide = with_tile(hardware, shape, LoraPolicy::kWideTile);
  if (shape.tokens > (shape.is_mixed ? kMostMixedTokens : kMostUniformTokens))
    return {wide, narrow};
  return {narrow, wide};
}

}  // namespace hotops
