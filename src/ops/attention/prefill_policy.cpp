#include "ops/attention/prefill_policy.h"

#include <algorithm>

namespace hotops {
namespace {

constexpr int kElementBytes = 2;

// The plan numbers tokens, rows and work with ints.
bool suits_plan(const PrefillShape& shape) {
  return (shape.tokens + shape.sequences) * shape.query_heads < (1 << 30) &&
         shape.group() <= (1 << 15);
}

// A box that lies in two pages is copied key by key, which only pays while such boxes are rare.
bool suits_boxes(const PrefillShape& shape) {
  return shape.block_size % Sm90Attention::kBoxKeys == 0 ||
         shape.block_size >= 4 * Sm90Attention::kBoxKeys;
}

// One context may be cut into as many pieces as fill the card once.
AttentionPolicy tiled(const Hardware& hardware, const PrefillShape& shape, const Policy& launch,
                      int rows, int keys) {
  AttentionPolicy policy{launch};
  policy.pack = kPackBytes / kElementBytes;
  policy.rows = rows;
  policy.splits = greater(hardware.sms * resident_blocks(launch, hardware) / shape.kv_heads, 1);
  policy.piece_keys = keys;
  // Prompts balance without being cut: their tiles come in all weights.
  policy.fewest_piece_keys = static_cast<int>(greater(shape.tokens / shape.sequences, 256));
  return policy;
}

AttentionPolicy sm80_attention(const Hardware& hardware, const PrefillShape& shape, int threads,
                               int keys) {
  const int columns = padded_head_size(shape.head_size);
  const int rows = threads / kGroupLanes * Sm80Attention::warp_rows(columns, keys);
  Policy launch;
  launch.tier = GpuTier::sm80;
  launch.threads = threads;
  launch.registers = 255;
  launch.shared_bytes = (rows + 2 * keys) * columns * kElementBytes;
  launch.why = "the largest tile of mma.sync products that fits in shared memory";
  return tiled(hardware, shape, launch, rows, keys);
}

AttentionPolicy sm90_attention(const Hardware& hardware, const PrefillShape& shape) {
  const auto tile = Sm90Attention::of(padded_head_size(shape.head_size));
  Policy launch;
  launch.tier = GpuTier::sm90;
  launch.threads = tile.threads();
  launch.registers = tile.mean_registers();
  launch.shared_bytes = tile.shared_bytes();
  launch.why = "TMA reads the pages, and warpgroups take turns on the tensor cores";
  return tiled(hardware, shape, launch, tile.rows(), tile.keys);
}

AttentionPolicy spread_attention(const PrefillShape& shape) {
  const SpreadAttention tile{padded_head_size(shape.head_size)};
  AttentionPolicy policy;
  policy.tier = GpuTier::sm90;
  policy.threads = tile.threads();
  policy.registers = SpreadAttention::kRegisters;
  policy.shared_bytes = tile.shared_bytes();
  policy.why = "few rows: a cluster shares the keys by steps, and the values by columns";
  policy.invariant = true;
  policy.pack = kPackBytes / kElementBytes;
  policy.rows = SpreadAttention::kRows;
  policy.piece_keys = tile.keys();
  policy.cluster = tile.cluster();
  return policy;
}

// A row's sums follow the kernel and its steps, so only the first policy that has room will do.
// It takes a context whole, in steps that begin at multiples of their length.
void make_first_invariant(std::vector<AttentionPolicy>& policies, const Hardware& hardware,
                          const PrefillShape& shape) {
  const auto first = std::find_if(policies.begin(), policies.end(),
                                  [&](const Policy& x) { return has_room_for(x, hardware); });
  if (first == policies.end()) return;
  first->invariant = true;
  first->splits = 1;
  // Hopper's sums can also be spread, which pays while most SMs would have no tile.
  const int64_t tiles = shape.sequences * SpreadAttention::sequence_tiles(shape) * shape.kv_heads;
  const AttentionPolicy spread = spread_attention(shape);
  if (first->tier == GpuTier::sm90 && tiles <= hardware.sms)
    policies.insert(tiles * spread.cluster <= 2 * hardware.sms ? first : first + 1, spread);
}

}  // namespace

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const PrefillShape& shape) {
  std::vector<AttentionPolicy> policies;
  if (suits_tensor_cores(shape) && suits_plan(shape)) {
    // TMA hands the tensor cores the bytes as they are, and queries are not rounded to FP8.
    if ((suits_boxes(shape) || hardware.batch_invariant) && !shape.fp8_cache)
      policies.push_back(sm90_attention(hardware, shape));
    const auto add = [&](int threads, int keys) {
      policies.push_back(sm80_attention(hardware, shape, threads, keys));
    };
    // Two blocks on an SM beat one of twice the size, as they wait at different times. On an
    // H200, 8,192 tokens at head size 256 took 1,829 us against 2,051.
    const Policy usual = sm80_attention(hardware, shape, 128, Sm80Attention::kKeys);
    if (resident_blocks(usual, hardware) == 1) add(256, Sm80Attention::kKeys);
    add(128, Sm80Attention::kKeys);
    const int columns = padded_head_size(shape.head_size);
    if (columns >= 128) add(128, Sm80Attention::kFewKeys);
    if (columns == 256) add(64, Sm80Attention::kFewKeys);
  }
  policies.push_back(portable_attention(hardware, shape));
  if (hardware.batch_invariant) make_first_invariant(policies, hardware, shape);
  return policies;
}

}  // namespace hotops
