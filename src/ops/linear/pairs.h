// How the GPU's linear kernels pair weight rows, prefetch them, and finish a pair's two sums.
#pragma once

#include "gpu/reduce.h"
#include "ops/linear/kernels.h"

namespace hotops::gpu {

// A gate and its partner, or else two neighbours. Past the end it repeats the last row.
HOTOPS_DEVICE int64_t row_of_pair(const LinearProblem& p, int64_t pair, int half) {
  const int64_t row = p.activation == Activation::none ? 2 * pair + half : pair + half * p.pairs();
  return lesser(row, p.weight_rows - 1);
}

// A pair's two rows. Finding them takes a fifth of the instructions that 2,048 columns do, so a
// block that loops steps on from the last ones for as long as they stay in their tensors.
template <class T>
struct PairRows {
  const T* first;
  const T* second;
  int step = 0;  // in elements
  int steps_left = 0;

  HOTOPS_DEVICE PairRows(const LinearProblem& p, int64_t pair)
      : first(p.weights.row<T>(row_of_pair(p, pair, 0))),
        second(p.weights.row<T>(row_of_pair(p, pair, 1))) {}

  // `pair` lies `distance` after the last one, and exists.
  HOTOPS_DEVICE void move_to(const LinearProblem& p, int64_t pair, int distance) {
    if (steps_left-- > 0) {
      first += step;
      second += step;
      return;
    }
    *this = PairRows(p, pair);
    const int64_t rows[] = {row_of_pair(p, pair, 0), row_of_pair(p, pair, 1)};
    const int row_distance = p.activation == Activation::none ? 2 * distance : distance;
    const int64_t stride = p.weights.part_of(rows[0]).stride;
    if (stride != p.weights.part_of(rows[1]).stride || stride * row_distance > INT32_MAX) return;
    int64_t room = lesser(p.weight_rows - 1 - rows[1], INT32_MAX);
#pragma unroll
    for (const StackedWeights::Part& part : p.weights.parts) {
      for (const int64_t row : rows) {
        if (part.first_row > row) room = lesser(room, part.first_row - 1 - row);
      }
    }
    step = static_cast<int>(stride * row_distance);
    steps_left = static_cast<int>(room) / row_distance;
  }
};

// What is added to a pair's sums, loaded apart so that it can be asked for early.
struct PairAddends {
  float first = 0;
  float second = 0;
};

template <class T>
HOTOPS_DEVICE PairAddends load_biases(const LinearProblem& p, int64_t pair) {
  if (!p.biased) return {};
  return {p.weights.bias<T>(row_of_pair(p, pair, 0)), p.weights.bias<T>(row_of_pair(p, pair, 1))};
}

template <class T>
HOTOPS_DEVICE PairAddends add_residual(const LinearProblem& p, int64_t token, int64_t pair,
                                       PairAddends biases) {
  if (!p.residual) return biases;
  const T* residual = p.residual.at<T>(token);
  return {biases.first + to_float(residual[2 * pair]),
          biases.second + to_float(residual[lesser(2 * pair + 1, p.weight_rows - 1)])};
}

template <class T>
HOTOPS_DEVICE void store_pair(const LinearProblem& p, int64_t token, int64_t pair, float first,
                              float second) {
  T* out = p.out.at<T>(token);
  if (p.activation != Activation::none) {
    out[pair] = from_float<T>(activate(p.activation, first) * second);
    return;
  }
  const auto store = [&](auto* row) {
    using Result = std::remove_pointer_t<decltype(row)>;
    row[2 * pair] = from_float<Result>(first);
    if (2 * pair + 1 < p.weight_rows) row[2 * pair + 1] = from_float<Result>(second);
  };
  p.out.dtype == DType::float32 ? store(p.out.at<float>(token)) : store(out);
}

// Spreads a policy's prefetch over the starts of the rows that the first wave of blocks begins
// with.
class WeightPrefetch {
 public:
  WeightPrefetch(const Hardware& hardware, const LinearShape& shape, const ProductPolicy& policy,
                 int64_t blocks)
      : blocks_(lesser(blocks, hardware.sms * resident_blocks(policy, hardware))),
        tile_pairs_(policy.tile_pairs()) {
    const int64_t share = int64_t{policy.prefetch_kib} * 1024 / (2 * tile_pairs_ * blocks_);
    row_bytes_ = policy.pack > 1
                     ? lesser(round_up(share, kLineBytes), shape.depth * size_of(shape.dtype))
                     : 0;
    // A block that holds its first loads asks for the rest of its rows, if the matrix is small.
    const int64_t bytes = shape.depth * size_of(shape.dtype);
    const int64_t held = policy.depth_groups * policy.packs * kGroupLanes * kPackBytes;
    const bool is_small = shape.weight_rows * bytes <= int64_t{policy.prefetch_kib} * 8 * 1024;
    held_bytes_ = static_cast<int>(held);
    rest_bytes_ = policy.pack > 1 && is_small ? static_cast<int>(bytes - held) : 0;
  }

  HOTOPS_DEVICE bool is_in_first_wave() const { return blockIdx.x < blocks_; }

  template <class T>
  HOTOPS_DEVICE void start(const LinearProblem& p, bool holds_first_loads = false) const {
    const int64_t pair = int64_t{blockIdx.x} * tile_pairs_ + thread_index() / 2;
    const int bytes = holds_first_loads ? rest_bytes_ : row_bytes_;
    if (bytes > 0 && is_in_first_wave() && thread_index() < 2 * tile_pairs_ && pair < p.pairs()) {
      const T* row = p.weights.row<T>(row_of_pair(p, pair, thread_index() % 2));
      prefetch(row + (holds_first_loads ? held_bytes_ / sizeof(T) : 0), bytes);
    }
  }

 private:
  int64_t blocks_;
  int tile_pairs_;
  int row_bytes_;
  int held_bytes_, rest_bytes_;
};

}  // namespace hotops::gpu
