// Splitting a context: each block attends to one piece, and merge_pieces() joins the results.
#pragma once

#include "gpu/divisor.h"
#include "ops/attention/rows.h"

namespace hotops::gpu {

// A sequence of a decode. Its queries are few, and share the pieces of its context.
struct DecodedSequence {
  int64_t first_token;
  int queries;
  int keys;

  HOTOPS_DEVICE DecodedSequence(const AnyAttention& p, int sequence)
      : first_token(first_query(p, sequence)),
        queries(
            static_cast<int>(lesser(first_query(p, sequence + 1) - first_token, p.max_queries))),
        keys(key_count(p, sequence)) {}

  // What any of the queries sees.
  HOTOPS_DEVICE KeyRange context(const AnyAttention& p) const {
    return {visible_keys(p, keys - queries, keys).begin, keys};
  }
};

struct Pieces {
  Divisor most;  // the policy's splits
  int unit = 1;  // keys; a piece is a multiple of this power of two
  int launched = 1;
  int columns = 0;          // the values' size, in whole Floats<4>
  float* values = nullptr;  // [T, q_heads, launched, columns]; null in one pass
  Mass* masses = nullptr;   // [T, q_heads, launched]

  HOTOPS_DEVICE int length_for(KeyRange keys) const {
    const int share = most.split(greater(keys.end - keys.begin, 1) + most.value() - 1).quotient;
    return (share + unit - 1) & -unit;
  }

  HOTOPS_DEVICE KeyRange piece(KeyRange keys, int index) const {
    const int length = length_for(keys);
    const int begin = keys.begin + index * length;
    return {begin, lesser(begin + length, keys.end)};
  }

  // Four columns of a row's result over one piece, which is the final one if there is no other.
  template <class T>
  HOTOPS_DEVICE void store(const AnyAttention& p, int64_t token, int head, int index, int column,
                           const Floats<4>& weighted, Mass mass) const {
    if (values == nullptr) {
      return store_result<T>(p, token, head, column, weighted, mass,
                             load_gates<T>(p, token, head, column));
    }
    const int64_t row = (token * p.query_heads + head) * launched + index;
    Pack<float>::round(weighted).store(values + row * columns + column);
    if (column == 0) masses[row] = mass;
  }

  // The same for every `step`-th four from `first` on, which weighted(column) gives. Rows are whole
  // packs of 16-bit values.
  template <class T, class Weighted>
  HOTOPS_DEVICE void store_row(const AnyAttention& p, int64_t token, int head, int index, Mass mass,
                               int first, int step, Weighted weighted) const {
    if (values == nullptr) {
      const RowEnd end = end_row(p, head, mass);
      if (p.lse && first == 0) *p.lse.at<float>(head, token) = end.lse;
      T* const out = p.out.at<T>(token, head);
#pragma unroll 1
      for (int column = first; column < p.value_size; column += step) {
        const Floats<4> gates = load_gates<T>(p, token, head, column);
        Floats<4> x = weighted(column);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = mass.sum == 0 ? 0 : x[i] * end.factor * gates[i];
        *reinterpret_cast<uint2*>(out + column) = {round_to_word<T>(x[0], x[1]),
                                                   round_to_word<T>(x[2], x[3])};
      }
      return;
    }
    const int64_t row = (token * p.query_heads + head) * launched + index;
    if (first == 0) masses[row] = mass;
    float* const to = values + row * columns;
#pragma unroll 1
    for (int column = first; column < p.value_size; column += step)
      Pack<float>::round(weighted(column)).store(to + column);
  }

  // The same by a whole lane group, for sums that lie in shared memory.
  template <class T>
  HOTOPS_DEVICE void store_row(const AnyAttention& p, int64_t token, int head, int index, Mass mass,
                               const float* sums) const {
    store_row<T>(p, token, head, index, mass, 4 * lane_index(), 4 * kGroupLanes,
                 [&](int column) { return Pack<float>::load(sums + column).values(); });
  }
};

Pieces plan_pieces(Call& call, const AttentionShape& shape, const AttentionPolicy& policy);

// Does nothing after one pass.
void merge_pieces(Call& call, const AnyAttention& problem, const Pieces& pieces,
                  bool starts_next_early = false);

}  // namespace hotops::gpu
