// Prefill attention on the caller's BLAS, with a product for each KV head in every batch.
//
// For each tile of queries and each step of keys, a kernel copies the keys and values out of their
// pages, the BLAS computes the scores, a kernel turns them into weights, and the BLAS adds up the
// weighted values. The host knows only a bound on the lengths, so it asks for every step up to
// that. Tiles count back from their sequence's end, so that with one sequence the bound falls too.
#include "gpu/divisor.h"
#include "gpu/ragged_tiles.h"
#include "gpu/reduce.h"
#include "gpu/slice.h"
#include "ops/attention/rows.h"
#include "ops/cache/fp8.h"

namespace hotops::gpu {
namespace {

constexpr int kThreads = BlasAttentionPolicy::kThreads;
constexpr int kPassKeys = kGroupLanes * kSliceLength;

enum Matrix : uint8_t { kQueries, kKeys, kValues, kScores, kWeights, kWeighted, kMatrices };

struct Step {
  View<2> matrices[kMatrices];  // [kv_heads, rows or keys], then dense
  void** addresses;             // [kMatrices, kv_heads]
  Mass* masses;                 // [kv_heads, rows]
  Divisor kv_heads, group, head_packs;
  int tile_tokens;
  int keys = 0;   // of a step; a multiple of kPassKeys
  int count = 0;  // of the tile's steps
  int64_t tile = 0;
  int index = 0;

  HOTOPS_INLINE int rows() const { return tile_tokens * group.value(); }
};

struct Tile {
  int64_t sequence;
  int64_t first_token;
  int tokens;
  int first_position;
  int context;
  KeyRange keys;  // that any of its tokens sees

  HOTOPS_DEVICE Tile(const AnyAttention& p, const Step& step) {
    const RaggedTile tile = find_ragged_tile(step.tile, p.sequences, step.tile_tokens,
                                             [&](int64_t s) { return first_query(p, s); });
    sequence = tile.sequence;
    const int64_t begin = first_query(p, sequence), end = first_query(p, sequence + 1);
    first_token = greater(end - tile.first - step.tile_tokens, begin);
    tokens = static_cast<int>(end - tile.first - first_token);
    context = key_count(p, sequence);
    first_position = context - static_cast<int>(end - first_token);
    keys = {visible_keys(p, first_position, context).begin,
            visible_keys(p, first_position + tokens - 1, context).end};
  }

  HOTOPS_DEVICE int first_key(const Step& step) const {
    return keys.begin + step.index * step.keys;
  }
};

// A row of the matrices of queries, scores and results.
struct Row {
  int kv_head, index;
  int token;  // within the tile
  int head;

  HOTOPS_DEVICE Row(const Step& step, int number) {
    const Divisor::Parts place = step.kv_heads.split(number);
    const Divisor::Parts member = step.group.split(place.quotient);
    kv_head = place.remainder;
    index = place.quotient;
    token = member.quotient;
    head = kv_head * step.group.value() + member.remainder;
  }
};

template <class P>
HOTOPS_DEVICE P load_cached(const AnyAttention& p, const View<3>& cache, KeyPlace place,
                            int kv_head, int column) {
  if (!place) return {};
  if (!p.fp8_cache)
    return P::load(cache.at<typename P::Element>(place.block, place.offset, kv_head) + column);
  const P codes = load_codes<P>(cache.at<Float8>(place.block, place.offset, kv_head) + column);
  typename P::Values values;
#pragma unroll
  for (int i = 0; i < P::kLength; ++i) values[i] = code_value(codes, i);
  return P::round(values);
}

// A thread takes one pack of a key and its value and, in a tile's first step, one of a query.
template <class T>
__global__ void __launch_bounds__(kThreads) gather_step(AnyAttention p, Step step) {
  using P = Pack<T>;
  const auto item = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const Divisor::Parts pack = step.head_packs.split(item);
  const int column = pack.remainder * P::kLength;
  const Row row(step, pack.quotient);
  const auto at = [&](Matrix matrix) {
    return step.matrices[matrix].at<T>(row.kv_head, row.index) + column;
  };
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kMatrices; ++i) {
    if (item >= p.kv_heads) break;
    const View<2>& matrix = step.matrices[i];
    step.addresses[i * p.kv_heads + item] = matrix.dtype == DType::float32
                                                ? static_cast<void*>(matrix.at<float>(item))
                                                : matrix.at<T>(item);
  }

  const Tile tile(p, step);
  if (step.index == 0 && row.token < tile.tokens)
    P::load(p.query.at<T>(tile.first_token + row.token, row.head) + column).store(at(kQueries));
  if (row.index >= step.keys || tile.tokens <= 0) return;
  const int key = tile.first_key(step) + row.index;
  const KeyPlace place = key < tile.keys.end ? find_key(p, tile.sequence, key) : KeyPlace{};
  const P value = load_cached<P>(p, p.value_cache, place, row.kv_head, column);
  load_cached<P>(p, p.key_cache, place, row.kv_head, column).store(at(kKeys));
  value.store(at(kValues));
}

// A lane group takes a row. If its maximum rises, the values that it has weighted so far shrink.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) weigh_scores(AnyAttention p, Step step) {
  constexpr int kPasses = BlasAttentionPolicy::kMostStepKeys / kPassKeys;
  const Row row(step, static_cast<int>(blockIdx.x) * group_count() + group_index());
  await_previous_kernel();
  const Tile tile(p, step);
  if (row.token >= tile.tokens) return;
  const int position = tile.first_position + row.token;
  const KeyRange visible = visible_keys(p, position, tile.context);
  const int own_start = lane_index() * kSliceLength;
  const int own_key = tile.first_key(step) + own_start;
  const int passes = ceil_div(lesser(visible.end - tile.first_key(step), step.keys), kPassKeys);
  const float slope = slope_of(p, row.head);
  Mass& stored_mass = step.masses[row.kv_head * step.rows() + row.index];
  const Mass before = step.index == 0 ? Mass{} : stored_mass;

  Floats<kSliceLength> scores[kPasses];
  const float* products = step.matrices[kScores].at<float>(row.kv_head, row.index) + own_start;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass < passes) scores[pass] = load_floats<kSliceLength>(products + pass * kPassKeys);
  }
  float max = before.max;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass >= passes) break;
    const int first = own_key + pass * kPassKeys;
    Floats<kSliceLength>& x = scores[pass];
    if (p.softcap == 0 && slope == 0 && first >= visible.begin &&
        first + kSliceLength <= visible.end) {
#pragma unroll
      for (int i = 0; i < kSliceLength; ++i) x[i] = x[i] * p.scale * kLog2E;
    } else {
#pragma unroll
      for (int i = 0; i < kSliceLength; ++i) {
        x[i] =
            visible.holds(first + i) ? score_of(p, x[i], slope, position - first - i) : -kInfinity;
      }
    }
#pragma unroll
    for (int i = 0; i < kSliceLength; ++i) max = fmaxf(max, x[i]);
  }
  max = lane_max(max);

  float sum = 0;
  T* weights = step.matrices[kWeights].at<T>(row.kv_head, row.index) + own_start;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    Floats<kSliceLength> shares{};
#pragma unroll
    for (int i = 0; pass < passes && i < kSliceLength; ++i) {
      shares[i] = exp2f(scores[pass][i] - finite_or_zero(max));
      sum += shares[i];
    }
    if (pass * kPassKeys < step.keys) Pack<T>::round(shares).store(weights + pass * kPassKeys);
  }
  const float shrink = exp2f(before.max - finite_or_zero(max));
  sum = lane_sum(sum);
  if (lane_index() == 0) stored_mass = {max, before.sum * shrink + sum};

  if (step.index == 0 || max == before.max) return;
  float* weighted = step.matrices[kWeighted].at<float>(row.kv_head, row.index);
  for (int column = lane_index(); column < p.head_size; column += kGroupLanes)
    weighted[column] *= shrink;
}

template <class T>
__global__ void __launch_bounds__(kThreads) finish_tile(AnyAttention p, Step step) {
  const Row row(step, static_cast<int>(blockIdx.x) * group_count() + group_index());
  await_previous_kernel();
  const Tile tile(p, step);
  if (row.token >= tile.tokens) return;
  const int64_t token = tile.first_token + row.token;
  Mass mass = step.masses[row.kv_head * step.rows() + row.index];
  // The caller's bound was too low, so keys are missing.
  if (tile.keys.end - tile.keys.begin > step.count * step.keys) mass.sum = __builtin_nanf("");
  const float* weighted = step.matrices[kWeighted].at<float>(row.kv_head, row.index);
  for (int column = 4 * lane_index(); column < p.head_size; column += 4 * kGroupLanes) {
    store_result<T>(p, token, row.head, column, load_floats<4>(weighted + column), mass,
                    load_gates<T>(p, token, row.head, column));
  }
}

// The most keys that the tokens of a tile can see.
int64_t most_seen(const AnyAttention& p, int tile_tokens, int64_t tile) {
  int64_t seen = p.most_keys;
  if (p.window_right < 0) return seen;
  if (p.sequences == 1) seen = lesser(seen, seen - tile * tile_tokens + p.window_right);
  if (p.window_left >= 0)
    seen = lesser(seen, int64_t{p.window_left} + tile_tokens + p.window_right);
  return greater(seen, 1);
}

void divide_keys(Step& step, int64_t seen, const BlasAttentionPolicy& policy) {
  step.count = static_cast<int>(ceil_div(seen, policy.step_keys));
  step.keys = static_cast<int>(round_up(ceil_div(seen, step.count), kPassKeys));
  step.matrices[kScores].stride[1] = step.matrices[kWeights].stride[1] = step.keys;
}

// With memory for the widest step of any tile.
Step plan_steps(Call& call, const AnyAttention& p, const BlasAttentionPolicy& policy) {
  Step step;
  step.kv_heads = Divisor(p.kv_heads);
  step.group = Divisor(p.group());
  step.head_packs = Divisor(p.head_size / kSliceLength);
  step.tile_tokens = policy.tile_tokens;
  const int64_t widest = lesser(most_seen(p, policy.tile_tokens, 0), policy.step_keys);
  step.keys = static_cast<int>(round_up(widest, kPassKeys));
  const auto matrices = [&](DType dtype, int rows, int columns) {
    return call.scratch(dtype, {p.kv_heads, rows, columns});
  };
  step.matrices[kQueries] = matrices(p.dtype, step.rows(), p.head_size);
  step.matrices[kKeys] = matrices(p.dtype, step.keys, p.head_size);
  step.matrices[kValues] = matrices(p.dtype, step.keys, p.head_size);
  step.matrices[kScores] = matrices(DType::float32, step.rows(), step.keys);
  step.matrices[kWeights] = matrices(p.dtype, step.rows(), step.keys);
  step.matrices[kWeighted] = matrices(DType::float32, step.rows(), p.head_size);
  step.addresses = call.scratch<void*>(int64_t{kMatrices} * p.kv_heads);
  step.masses = call.scratch<Mass>(int64_t{p.kv_heads} * step.rows());
  return step;
}

void multiply(Call& call, const AnyAttention& p, const Step& step, Matrix out, Matrix left,
              Matrix right) {
  BlasBatch batch{call.device(), p.kv_heads, step.rows()};
  batch.columns = static_cast<int>(step.matrices[out].stride[1]);
  batch.depth = static_cast<int>(step.matrices[left].stride[1]);
  batch.dtype = p.dtype;
  batch.out_dtype = DType::float32;
  batch.out = step.addresses + out * p.kv_heads;
  batch.left = step.addresses + left * p.kv_heads;
  batch.right = step.addresses + right * p.kv_heads;
  batch.right_stride = p.head_size;
  batch.right_is_transposed = right == kKeys;
  batch.adds_to_out = out == kWeighted && step.index > 0;
  call.context().blas_batch(batch);
}

void run(Call& call, const BlasAttentionProblem& specific, const BlasAttentionPolicy& policy) {
  const AnyAttention p = any_attention(specific);
  Step step = plan_steps(call, p, policy);
  const int64_t tiles = ragged_tile_count(p.tokens - 1, p.sequences, step.tile_tokens);
  const int row_blocks = ceil_div(p.kv_heads * step.rows(), kThreads / kGroupLanes);
  const int pack_blocks =
      ceil_div(p.kv_heads * greater(step.rows(), step.keys) * step.head_packs.value(), kThreads);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    for (step.tile = 0; step.tile < tiles; ++step.tile) {
      divide_keys(step, most_seen(p, step.tile_tokens, step.tile), policy);
      for (step.index = 0; step.index < step.count; ++step.index) {
        launch(call, gather_step<T>, pack_blocks, policy, p, step);
        multiply(call, p, step, kScores, kQueries, kKeys);
        launch(call, weigh_scores<T>, row_blocks, policy, p, step);
        multiply(call, p, step, kWeighted, kWeights, kValues);
      }
      launch(call, finish_tile<T>, row_blocks, policy, p, step);
    }
  });
}

HOTOPS_PROVIDE(blas_attention_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
