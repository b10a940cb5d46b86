// The dense product of packed weights with a lone row. With an activation, the first half of a
// block's bands are gates. A few plain rows may follow the packed ones, and each of those goes to a
// block, whose threads multiply it as they stage x.
#include "ops/matmul/kernels.h"
#include "ops/matmul/lone_row.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

// Only what the kernel reads: each line of a launch's parameters is a miss of its own.
struct Arguments {
  LoneRowLaunch plan;
  const void* x;
  void* out;
  const void* residual;
  void* norm_out;
  NormFactor norm;
  int columns;  // that packed weights give
  int plain_rows;
  int tile_slabs;  // of the result
  int slab_bytes;
  Activation activation;
  bool biased;
  StackedWeights weights;
};

// Where a band of this block begins.
struct Band {
  int column;
  int row;

  HOTOPS_DEVICE Band(const Arguments& a, int band) {
    const int half = band >= a.tile_slabs ? 1 : 0;
    column = ((static_cast<int>(blockIdx.x) - half) * a.tile_slabs + band) * kSlabRows;
    row = column + half * a.columns;
  }
};

// `meanwhile` runs once the first loads are on their way. Returns this thread's part of the product
// with the `plain` row, unless that is null.
template <class T, Encoding Kind, bool Normed, class Meanwhile>
HOTOPS_DEVICE float stage_input(const Arguments& a, const StagedRow& staged, const T* plain,
                                Meanwhile meanwhile) {
  using P = Pack<T>;
  const int depth = a.plan.depth;
  const int first = 8 * thread_index();
  const int stride = 8 * thread_count();
  const auto pack_of = [&](const void* row, int column) {
    return StagedRow::pack_of(static_cast<const T*>(row), depth, column);
  };
  P input = pack_of(a.x, first);
  P weight = Normed ? pack_of(a.norm.weight.data, first) : P{};
  P next = pack_of(a.x, first + stride);
  P plain_pack = plain != nullptr ? pack_of(plain, first) : P{};
  meanwhile();

  float scale = 1;
  if constexpr (Normed) {
    float squares = dot(input.values(), input.values());
    if (first + stride < depth) squares = dot(next.values(), next.values(), squares);
#pragma unroll 1
    for (int column = first + 2 * stride; column < depth; column += stride) {
      const Floats<8> more = pack_of(a.x, column).values();
      squares = dot(more, more, squares);
    }
    float* exchange = sums_of_group(2 * group_count());
    squares = lane_sum(squares);
    if (lane_index() == 0) exchange[group_index()] = squares;
    block_barrier();
    squares = lane_sum(lane_index() < group_count() ? exchange[lane_index()] : 0);
    scale = inverse_rms(squares, depth, a.norm.eps);
  }
  float plain_sum = 0;
#pragma unroll 1
  for (int column = first; staged.reaches(column); column += stride) {
    if (Normed && column < depth) {
      input = P::round(normalised(input.values(), scale, weight.values(), a.norm.offset));
      weight = pack_of(a.norm.weight.data, column + stride);
      if (a.norm_out != nullptr && blockIdx.x == 0)
        input.store(static_cast<T*>(a.norm_out) + column);
    }
    staged.put<Kind>(column, input);
    if (plain != nullptr) {
      plain_sum = dot(plain_pack.values(), input.values(), plain_sum);
      plain_pack = pack_of(plain, column + stride);
    }
    input = next;
    next = pack_of(a.x, column + 2 * stride);
  }
  return plain_sum;
}

// One group, from each group's sum.
template <class T>
HOTOPS_DEVICE void store_plain_column(const Arguments& a, const float* sums) {
  const int column = a.columns + static_cast<int>(blockIdx.x);
  float y = lane_sum(lane_index() < group_count() ? sums[lane_index()] : 0);
  if (lane_index() != 0) return;
  if (a.biased) y += a.weights.bias<T>(column);
  if (a.residual != nullptr) y += to_float(static_cast<const T*>(a.residual)[column]);
  static_cast<T*>(a.out)[column] = from_float<T>(y);
}

template <class T, Encoding Kind, bool Normed>
__global__ void __launch_bounds__(LoneRowTile::kMostThreads, 1)
    multiply_lone_row(const __grid_constant__ Arguments a) {
  const LoneRowLaunch& plan = a.plan;
  const Band band(a, plan.band());
  int part = 0;
#pragma unroll
  for (int i = 1; i < StackedWeights::kMaxParts; ++i)
    part += band.row >= a.weights.parts[i].first_row;
  const char* codes = static_cast<const char*>(a.weights.parts[part].weight) +
                      (band.row - a.weights.parts[part].first_row) / kSlabRows * a.slab_bytes;
  LoneRowSlab<Kind> slab(plan);
  slab.start(band.column < a.columns ? codes : nullptr);
  const int plain_column = a.columns + static_cast<int>(blockIdx.x);
  const T* plain = blockIdx.x < a.plain_rows ? a.weights.row<T>(plain_column) : nullptr;
  if (plain != nullptr && thread_index() == 0) prefetch(plain, plan.depth * sizeof(T));
  if (Normed && blockIdx.x == 0 && thread_index() == 0)
    prefetch(a.norm.weight.data, plan.depth * sizeof(T));
  await_previous_kernel();

  // A thread for each row of each band leaves what is added to it behind the groups' sums.
  float* addends = sums_of_group(group_count());
  const int own_band = thread_index() / kSlabRows, own_row = thread_index() % kSlabRows;
  const int own_column = Band(a, own_band).column + own_row;
  const bool has_row = own_band < group_count() >> plan.split_shift && own_column < a.columns;
  T residual{};
  const StagedRow x = plan.staged_row();
  const float plain_sum = stage_input<T, Kind, Normed>(a, x, plain, [&] {
    if (has_row && a.residual != nullptr) residual = static_cast<const T*>(a.residual)[own_column];
  });
  if (has_row) {
    const float bias = a.biased ? a.weights.bias<T>(Band(a, own_band).row + own_row) : 0;
    addends[thread_index()] = bias + to_float(residual);
  }
  block_barrier();
  float* const plain_sums = sums_of_group(2 * group_count());
  if (plain != nullptr) {
    const float of_group = lane_sum(plain_sum);
    if (lane_index() == 0) plain_sums[group_index()] = of_group;
  }
  slab.multiply(x);
  block_barrier();
  if (blockIdx.x < a.plain_rows && group_index() == group_count() - 1)
    store_plain_column<T>(a, plain_sums);

  const int column = static_cast<int>(blockIdx.x) * a.tile_slabs * kSlabRows + thread_index();
  if (own_band >= a.tile_slabs || column >= a.columns) return;
  const auto total = [&](int of_band) {
    return addends[of_band * kSlabRows + own_row] + plan.total_of_band(of_band, own_row);
  };
  float y = total(own_band);
  if (a.activation != Activation::none)
    y = activate(a.activation, y) * total(own_band + a.tile_slabs);
  static_cast<T*>(a.out)[column] = from_float<T>(y);
}

}  // namespace

void run_lone_row(Call& call, const PackedProblem& p, const SlabPolicy& policy) {
  const int tile_slabs = policy.bands / (p.gated ? 2 : 1);
  const auto plain_rows = static_cast<int>(p.needs.last_plain_rows);
  const int columns = static_cast<int>(p.columns()) - plain_rows;
  const int64_t blocks = greater(ceil_div(columns, tile_slabs * kSlabRows), plain_rows);
  const LoneRowFormat& format = p.needs.lone_row_format;
  const Arguments a{LoneRowLaunch(p.needs, policy),
                    p.x.data,
                    p.out.data,
                    p.residual.data,
                    p.norm_out.data,
                    p.norm,
                    columns,
                    plain_rows,
                    tile_slabs,
                    static_cast<int>(p.views[0].slab_bytes),
                    p.activation,
                    p.biased,
                    p.weights};
  with_lone_row_types(p.dtype, format.encoding, [&](auto element, auto kind) {
    using T = decltype(element);
    constexpr Encoding kKind = decltype(kind)::value;
    launch(call, p.normed ? multiply_lone_row<T, kKind, true> : multiply_lone_row<T, kKind, false>,
           blocks, policy, a);
  });
}

}  // namespace hotops::gpu
