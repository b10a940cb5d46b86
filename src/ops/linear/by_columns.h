// The product of a few rows with a small matrix, such as a router's.
//
// It lasts about as long as one load and two sums. A block spans the depth and takes one row of x
// and a few pairs of weight rows, which it holds before the previous kernel ends. Each thread has
// one pack of every row of both factors, so the normalised x never leaves its registers.
#pragma once

#include "ops/linear/pairs.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {

// Sums each value over the group, with an exchange that halves those that a lane is left with. Lane
// i gets the sum of value i % Count.
template <int Count>
HOTOPS_DEVICE float lane_sums(Floats<Count> values) {
#pragma unroll
  for (int bit = 1; bit < Count; bit *= 2) {
    const bool is_odd = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < Count; i += 2 * bit) {
      const float even = values[i], odd = values[i + bit];
      values[i] = (is_odd ? odd : even) + shuffle_xor(is_odd ? even : odd, bit);
    }
  }
#pragma unroll
  for (int bit = Count; bit < kGroupLanes; bit *= 2) values[0] += shuffle_xor(values[0], bit);
  return values[0];
}

// Returns the block's sum of value thread % Count. `exchange` has `Count` floats for each group.
template <int Count>
HOTOPS_DEVICE float block_sums(const Floats<Count>& values, float* exchange) {
  const float own = lane_sums(values);
  if (lane_index() < Count) exchange[group_index() * Count + lane_index()] = own;
  block_barrier();
  const float* column = exchange + lane_index() % Count;
  float total = 0;
#pragma unroll 4
  for (int group = 0; group < group_count(); group += 2)
    total += column[group * Count] + column[(group + 1) * Count];
  return total;
}

// This thread's pack of a row of the depth, or zeros past its end.
template <class T>
HOTOPS_DEVICE Pack<T> own_columns(const LinearProblem& p, const T* row) {
  const int column = thread_index() * Pack<T>::kLength;
  return column < p.depth ? Pack<T>::load(row + column) : Pack<T>{};
}

// The whole block calls it. `exchange` has a float for each group.
template <class T>
HOTOPS_DEVICE Pack<T> normalised_columns(const LinearProblem& p, Pack<T> x, Pack<T> weight,
                                         float* exchange) {
  const Floats<1> squares{{dot(x.values(), x.values())}};
  const float scale = inverse_rms(block_sums(squares, exchange), p.depth, p.norm.eps);
  return Pack<T>::round(normalised(x.values(), scale, weight.values(), p.norm.offset));
}

// Calls store(pair, first, second) for each of the tile's pairs of sums. `exchange` has
// 2 * Pairs + 1 floats for each group. It pauses between the loads of every two pairs.
template <class T, int Pairs, class Store>
HOTOPS_DEVICE void multiply_by_columns(const LinearProblem& p, int token, int tile, float* exchange,
                                       Store store, int pause_ns = 0) {
  using P = Pack<T>;
  constexpr int kRows = 2 * Pairs;
  const int column = thread_index() * P::kLength;
  const bool inside = column < p.depth;
  const int own_row = lane_index() % kRows;
  const int64_t pair = int64_t{tile} * Pairs + own_row / 2;
  const bool stores = thread_index() < kRows && own_row % 2 == 0 && pair < p.pairs();
  const T* row = p.weights.row<T>(row_of_pair(p, pair, own_row % 2));
  if (!p.settled) await_previous_kernel();
  P weights[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r > 0 && r % 4 == 0 && pause_ns > 0) pause(pause_ns);
    const T* from = shuffle_address(row, r) + column;
    if (inside) weights[r] = P::stream(from);
  }
  const P norm_weight = p.normed ? own_columns(p, p.norm.weight.at<T>()) : P{};
  await_previous_kernel();

  P x = own_columns(p, p.x.at<T>(token));
  const PairAddends addends =
      stores ? add_residual<T>(p, token, pair, load_biases<T>(p, pair)) : PairAddends{};
  if (p.normed) {
    x = normalised_columns(p, x, norm_weight, exchange + group_count() * kRows);
    if (inside && p.norm_out && tile == 0) x.store(p.norm_out.at<T>(token) + column);
  }

  Floats<kRows> sums;
#pragma unroll
  for (int r = 0; r < kRows; ++r) sums[r] = dot(weights[r].values(), x.values());
  const float first = block_sums(sums, exchange);
  const float second = shuffle_xor(first, 1);
  if (!stores) return;
  store(pair, first + addends.first, second + addends.second);
}

}  // namespace hotops::gpu
