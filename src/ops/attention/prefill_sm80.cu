// Attention over block tables with mma.sync. A block takes one tile of the plan for one KV head,
// and each warp some of its rows. Values arrive while keys are multiplied, and the next keys while
// values are.
#include "ops/attention/prefill_policy.h"
#include "ops/attention/prefill_rows.h"

namespace hotops::gpu {
namespace {

// products += queries keys^T
template <int Columns, class T, int Parts, int Blocks>
HOTOPS_DEVICE void multiply_keys(float (&products)[Parts][Blocks][4], Panels<T> queries,
                                 Panels<T> keys) {
  const int lane = lane_index();
#pragma unroll
  for (int pack = 0; pack < Columns / kPackColumns; pack += 2) {
    uint32_t a[Parts][4];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      load_matrices(a[part], queries.pack(lane % 16, lane / 16, part * kWarpRows, pack));
    }
#pragma unroll
    for (int block = 0; block < Blocks; block += 2) {
      uint32_t b[4];
      load_matrices(b, keys.pack(lane / 16 * 8 + lane % 8, lane / 8 % 2, 8 * block, pack));
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        mma<T>(products[part][block], a[part], b[0], b[1]);
        mma<T>(products[part][block + 1], a[part], b[2], b[3]);
      }
    }
  }
}

// weighted += weights values
template <class T, int Parts, int Blocks, int Steps>
HOTOPS_DEVICE void multiply_values(float (&weighted)[Parts][Blocks][4],
                                   const uint32_t (&weights)[Parts][Steps][4], Panels<T> values) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
#pragma unroll
    for (int block = 0; block < Blocks; block += 2) {
      uint32_t b[4];
      load_matrices_transposed(b, values.pack(lane % 16, lane / 16, 16 * step, block));
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        mma<T>(weighted[part][block], weights[part][step], b[0], b[1]);
        mma<T>(weighted[part][block + 1], weights[part][step], b[2], b[3]);
      }
    }
  }
}

template <class T, int Columns, int Keys>
__global__ void __launch_bounds__(AttentionPolicy::kMaxThreads)
    attend_tiles(AnyAttention p, Plan plan) {
  constexpr int kRows = Sm80Attention::warp_rows(Columns, Keys);
  constexpr int kParts = kRows / kWarpRows;
  const Panels<T> keys{shared_memory<T>(), Keys};
  const Panels<T> values{keys.data + Keys * Columns, Keys};
  const Panels<T> queries{values.data + Keys * Columns + group_index() * kRows * Columns, kRows};
  const int index = static_cast<int>(blockIdx.x) / p.kv_heads;
  const int kv_head = static_cast<int>(blockIdx.x) % p.kv_heads;
  await_previous_kernel();
  if (index >= plan.counts->tiles) return;
  const Tile& tile = plan.tiles[index];
  const int first_row = group_index() * kRows;
  const bool has_rows = first_row < tile.rows;
  const auto lane_rows = [&](int part) {
    return LaneRows{tile, kv_head, first_row + part * kWarpRows + lane_index() / 4};
  };

  // Each warp copies its share of a step's keys, and each lane looks up one of them.
  const int share = Keys / group_count();
  const auto look_up = [&](int first_key) {
    const int key = first_key + group_index() * share + lane_index() % share;
    return tile.live.holds(key) ? find_key(p, tile.sequence, key) : KeyPlace{};
  };
  const auto copy = [&](Panels<T> to, const View<3>& cache, KeyPlace place) {
    const auto copy_as = [&](auto stored) {
      const auto* row =
          place ? cache.at<decltype(stored)>(place.block, place.offset, kv_head) : nullptr;
      copy_rows<Columns>(p, to, group_index() * share, share, row);
    };
    __builtin_expect(p.fp8_cache, 0) ? copy_as(Float8{}) : copy_as(T{});
    commit_copies();
  };
  const auto receive = [&](Panels<T> copied) {
    await_copies<0>();
    if (__builtin_expect(p.fp8_cache, 0)) widen_rows<Columns>(copied, group_index() * share, share);
    block_barrier();
  };

  const KeyRange range = tile.keys;
  KeyPlace place = look_up(range.begin);
  copy_rows<Columns>(p, queries, 0, kRows,
                     query_row<T>(p, tile, kv_head, first_row + lane_index()));
  copy(keys, p.key_cache, place);

  RunningSoftmax softmax[kParts];
  float weighted[kParts][Columns / 8][4] = {};
  for (int key = range.begin; key < range.end; key += Keys) {
    receive(keys);
    copy(values, p.value_cache, place);
    place = look_up(key + Keys);
    float products[kParts][Keys / 8][4] = {};
    if (has_rows) multiply_keys<Columns>(products, queries, keys);

    receive(values);
    if (key + Keys < range.end) copy(keys, p.key_cache, place);
    if (!has_rows) continue;
    const bool masked = key < tile.clear.begin || key + Keys > tile.clear.end;
    uint32_t weights[kParts][Keys / 16][4];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      softmax[part].weigh(p, lane_rows(part), key, masked, products[part]);
      softmax[part].rescale(weighted[part]);
      round_weights<T>(weights[part], products[part]);
    }
    multiply_values(weighted, weights, values);
  }

  if (!has_rows) return;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    finish_rows<T>(p, plan, lane_rows(part), softmax[part], weighted[part]);
  }
}

void run(Call& call, const PrefillProblem& prefill, const AttentionPolicy& policy) {
  const AnyAttention problem = any_attention(prefill);
  const Plan plan = plan_tiles(call, problem, policy);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<64, 128, 256>(padded_head_size(problem.head_size), [&](auto columns) {
      using T = decltype(element);
      constexpr int kColumns = decltype(columns)::value;
      auto* kernel = attend_tiles<T, kColumns, Sm80Attention::kKeys>;
      if constexpr (kColumns > 64) {
        if (policy.piece_keys == Sm80Attention::kFewKeys) {
          kernel = attend_tiles<T, kColumns, Sm80Attention::kFewKeys>;
        }
      }
      launch(call, kernel, int64_t{plan.most_tiles} * problem.kv_heads, policy, problem, plan);
    });
  });
  merge_pieces(call, problem, plan);
}

HOTOPS_PROVIDE(prefill_attention_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
