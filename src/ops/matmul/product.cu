// The portable product with packed weights, dense or grouped. A block takes 16 columns and a few
// tokens. Each thread decodes its own segments of one weight row, so a slab's lines load whole.
#include "gpu/launch.h"
#include "ops/matmul/tiles.h"

namespace hotops::gpu {
namespace {

template <class T>
HOTOPS_DEVICE float segment_product(const PackedProblem& p, const T* x, int segment,
                                    const float (&weights)[kSegmentColumns]) {
  float inputs[kSegmentColumns];
  uint32_t largest = 0;  // As integers, NaN is larger than any magnitude.
#pragma unroll
  for (int i = 0; i < kSegmentColumns; ++i) {
    const int column = segment * kSegmentColumns + i;
    inputs[i] = column < p.depth ? to_float(x[column]) : 0;
    largest = greater(largest, bit_cast<uint32_t>(fabsf(inputs[i])));
  }
  const float scale = p.int8_activations ? int8_scale(bit_cast<float>(largest)) : 1;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSegmentColumns; ++i) {
    sum += weights[i] * (p.int8_activations ? rintf(inputs[i] / scale) : inputs[i]);
  }
  return sum * scale;
}

template <class T>
HOTOPS_DEVICE void read_weights(const PackedProblem& p, int expert, int64_t row, int segment,
                                float (&weights)[kSegmentColumns]) {
  const int part = p.part_of(row);
  const WeightView& view = p.views[part];
  if (!view.is_plain()) {
    const PackedRow packed(view.slab(expert, 0), view.layout,
                           row - p.weights.parts[part].first_row);
    return packed.dequantise(segment, weights);
  }
#pragma unroll
  for (int i = 0; i < kSegmentColumns; ++i) {
    const int column = segment * kSegmentColumns + i;
    weights[i] = column < p.depth ? to_float(p.weights.row<T>(row)[column]) : 0;
  }
}

template <class T>
__global__ void __launch_bounds__(PackedPolicy::kMaxPortableThreads, 2)
    multiply_packed(PackedProblem p, GroupGemmProblem groups, Tiling tiling) {
  await_previous_kernel();
  const GroupTile tile = own_tile(groups, tiling);
  if (!tile) return;
  const int slices = thread_count() / kSlabRows;
  const int slice = thread_index() / kSlabRows;
  const int64_t column = int64_t{tile.column_tile} * kSlabRows + thread_index() % kSlabRows;
  const int halves = p.gated ? 2 : 1;
  const auto partial = [&](int half, int token, int thread) -> float& {
    return shared_memory<float>()[(half * tiling.tile_rows + token) * thread_count() + thread];
  };

  for (int half = 0; half < halves; ++half) {
    for (int token = 0; token < tile.rows; ++token) partial(half, token, thread_index()) = 0;
    const int64_t row = lesser(column, p.columns() - 1) + half * p.columns();
    for (int segment = slice; segment * int64_t{kSegmentColumns} < p.depth; segment += slices) {
      float weights[kSegmentColumns];
      read_weights<T>(p, tile.expert, row, segment, weights);
      for (int token = 0; token < tile.rows; ++token) {
        const T* x = input_row<T>(groups, tile.first_row + token);
        partial(half, token, thread_index()) += segment_product(p, x, segment, weights);
      }
    }
  }
  block_barrier();

  // Each slice of threads now finishes one token.
  if (slice >= tile.rows || column >= p.columns()) return;
  const auto total = [&](int half) {
    float sum = p.weights.bias<T>(column + half * p.columns());
    for (int thread = thread_index() % kSlabRows; thread < thread_count(); thread += kSlabRows) {
      sum += partial(half, slice, thread);
    }
    return sum;
  };
  const int token = tile.first_row + slice;
  float y = total(0);
  if (p.gated) y = activate(p.activation, y) * total(1);
  if (p.residual) y += to_float(p.residual.at<T>(token)[column]);
  p.out.at<T>(token)[column] = from_float<T>(y);
}

void run(Call& call, const PackedProblem& p, const PackedPolicy& policy) {
  const GroupGemmProblem groups = as_groups(call, p);
  const Tiling tiling(groups, policy.tokens, 1, (p.gated ? 2 : 1) * kSlabRows);
  const int64_t blocks = tile_count(groups, tiling);
  with_float_type(p.dtype, [&](auto type) {
    launch(call, multiply_packed<decltype(type)>, blocks, policy, p, groups, tiling);
  });
}

HOTOPS_PROVIDE(packed_product_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
