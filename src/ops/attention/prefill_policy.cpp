#include "ops/attention/prefill_policy.h"

namespace hotops {
namespace {

constexpr int kElementBytes = 2;

// The plan numbers tokens, rows and work with ints.
bool suits_plan(const PrefillShape& shape) {
  return (shape.tokens + shape.sequences) * shape.query_heads < (1 << 30);
}

// One context may be cut into as many pieces as fill the card once.
AttentionPolicy tiled(const Hardware& hardware, const PrefillShape& shape, const Policy& launch,
                      int rows, int keys) {
  AttentionPolicy policy{launch};
  policy.pack = kPackBytes / kElementBytes;
  policy.rows = rows;
  policy.splits = greater(hardware.sms * resident_blocks(launch, hardware) / shape.kv_heads, 1);
  policy.piece_keys = keys;
  return policy;
}

AttentionPolicy sm80_attention(const Hardware& hardware, const PrefillShape& shape, int threads,
                               int keys) {
  const int columns = padded_head_size(shape.head_size);
  const int rows = threads / kGroupLanes * Sm80Attention::warp_rows(columns, keys);
  const int shared_bytes = (rows + 2 * keys) * columns * kElementBytes;
  const char* why = "the largest tile of mma.sync products that fits in shared memory";
  return tiled(hardware, shape, {GpuTier::sm80, threads, 255, shared_bytes, why}, rows, keys);
}

}  // namespace

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const PrefillShape& shape) {
  std::vector<AttentionPolicy> policies;
  if (suits_tensor_cores(shape) && suits_plan(shape)) {
    const int columns = padded_head_size(shape.head_size);
    if (columns == 256)
      policies.push_back(sm80_attention(hardware, shape, 256, Sm80Attention::kKeys));
    policies.push_back(sm80_attention(hardware, shape, 128, Sm80Attention::kKeys));
    if (columns >= 128)
      policies.push_back(sm80_attention(hardware, shape, 128, Sm80Attention::kFewKeys));
    if (columns == 256)
      policies.push_back(sm80_attention(hardware, shape, 64, Sm80Attention::kFewKeys));
  }
  policies.push_back(portable_attention(hardware, shape));
  return policies;
}

}  // namespace hotops
