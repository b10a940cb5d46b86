// What all GPU attention kernels share: where a sequence's queries and keys are, how a dot product
// becomes a score, and how a row ends. Scores are kept in base 2.
#pragma once

#include "gpu/pack.h"
#include "ops/attention/kernels.h"

namespace hotops::gpu {

using AnyAttention = AttentionProblem<AttentionShape>;

// Whatever the index tensors hold, the result stays within the other tensors.
HOTOPS_DEVICE int64_t first_query(const AnyAttention& p, int64_t sequence) {
  return p.cu_seqlens ? lesser(greater(p.cu_seqlens.integer(sequence), 0), p.tokens) : sequence;
}
HOTOPS_DEVICE int key_count(const AnyAttention& p, int64_t sequence) {
  return static_cast<int>(lesser(greater(p.seq_lens.integer(sequence), 0), p.table_keys));
}

struct KeyRange {
  int begin;
  int end;

  HOTOPS_DEVICE bool holds(int key) const { return key >= begin && key < end; }
};

HOTOPS_DEVICE KeyRange visible_keys(const AnyAttention& p, int position, int keys) {
  return {p.window_left < 0 ? 0 : greater(position - p.window_left, 0),
          p.window_right < 0 ? keys : lesser(position + p.window_right + 1, keys)};
}

// Where a key lies in the cache. A page outside the cache has no place.
struct KeyPlace {
  int block = -1;
  int offset = 0;

  HOTOPS_DEVICE explicit operator bool() const { return block >= 0; }
};

HOTOPS_DEVICE KeyPlace find_key(const AnyAttention& p, int64_t sequence, int key) {
  const int page = key / p.block_size;
  const int64_t block = p.block_tables.integer(sequence, page);
  return {block >= 0 && block < p.blocks ? static_cast<int>(block) : -1, key - page * p.block_size};
}

HOTOPS_DEVICE float score_of(const AnyAttention& p, float product, float slope, int distance) {
  float score = product * p.scale;
  if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
  return (score - slope * fabsf(static_cast<float>(distance))) * kLog2E;
}

HOTOPS_DEVICE float slope_of(const AnyAttention& p, int head) {
  return p.alibi_slopes ? p.alibi_slopes.load(head) : 0;
}

// Subtracted from scores before exp2. It keeps a row with no visible key free of NaN.
HOTOPS_DEVICE float finite_or_zero(float max) { return max == -kInfinity ? 0 : max; }

// A softmax so far: the sum of exp2(score - max).
struct Mass {
  float max = -kInfinity;
  float sum = 0;
};

// The factor that turns a row's weighted sum of values into its result, and its log-sum-exp.
struct RowEnd {
  float factor;
  float lse;
};

HOTOPS_DEVICE RowEnd end_row(const AnyAttention& p, int head, Mass mass) {
  if (mass.sum == 0) return {0, -kInfinity};
  float shrink = 1;
  if (p.sinks) {
    const float sink = p.sinks.load(head) * kLog2E;
    const float max = fmaxf(mass.max, sink);
    shrink = exp2f(mass.max - max);
    const float sink_weight = sink == max ? 1 : exp2f(sink - max);  // inf - inf would be NaN
    mass = {max, mass.sum * shrink + sink_weight};
  }
  return {shrink / mass.sum * p.value_scale, (mass.max + log2f(mass.sum)) / kLog2E};
}

// Their sigmoids, or ones.
template <class T>
HOTOPS_DEVICE Floats<4> load_gates(const AnyAttention& p, int64_t token, int head, int column) {
  Floats<4> gates{{1, 1, 1, 1}};
  if (!p.gate) return gates;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    gates[i] = sigmoid(to_float(p.gate.at<T>(token, head)[lesser(column + i, p.value_size - 1)]));
  return gates;
}

// Finishes four columns of a row, from `column`, as far as the head has them.
template <class T>
HOTOPS_DEVICE void store_result(const AnyAttention& p, int64_t token, int head, int column,
                                const Floats<4>& weighted, Mass mass, const Floats<4>& gates) {
  const RowEnd end = end_row(p, head, mass);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float value = weighted[i] * end.factor * gates[i];
    if (column + i < p.value_size)
      p.out.at<T>(token, head)[column + i] = from_float<T>(mass.sum == 0 ? 0 : value);
  }
  if (p.lse && column == 0) *p.lse.at<float>(head, token) = end.lse;
}

template <class Shape>
AnyAttention any_attention(const AttentionProblem<Shape>& problem) {
  return {static_cast<const AttentionShape&>(problem),
          static_cast<const AttentionArguments&>(problem)};
}

}  // namespace hotops::gpu
