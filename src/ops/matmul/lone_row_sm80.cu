// The dense product of packed weights with a lone row. With an activation, the first half of a
// block's bands are gates.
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
  int columns;
  int tile_slabs;  // of the result
  int slab_bytes;
  unsigned plain_parts;  // a bit for each
  Activation activation;
  bool biased;
  StackedWeights weights;
};

// Where a band of this block begins.
struct Band {
  int column;
  int row;
  int last_row;  // of its half of the weights

  HOTOPS_DEVICE Band(const Arguments& a, int band) {
    const int half = band >= a.tile_slabs ? 1 : 0;
    column = ((static_cast<int>(blockIdx.x) - half) * a.tile_slabs + band) * kSlabRows;
    row = column + half * a.columns;
    last_row = (half + 1) * a.columns - 1;
  }
};

// Where a block has plain weights, x also lies behind the staged row as it is.
template <class T>
HOTOPS_DEVICE T* plain_copy(const LoneRowLaunch& plan) {
  return reinterpret_cast<T*>(plan.after_rows(1));
}

// `meanwhile` runs once the first loads are on their way.
template <class T, Encoding Kind, bool Normed, class Meanwhile>
HOTOPS_DEVICE void stage_input(const Arguments& a, const StagedRow& staged, Meanwhile meanwhile) {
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
#pragma unroll 1
  for (int column = first; staged.reaches(column); column += stride) {
    if (Normed && column < depth) {
      input = P::round(normalised(input.values(), scale, weight.values(), a.norm.offset));
      weight = pack_of(a.norm.weight.data, column + stride);
      if (a.norm_out != nullptr && blockIdx.x == 0)
        input.store(static_cast<T*>(a.norm_out) + column);
    }
    if (a.plain_parts != 0 && column < depth) input.store(plain_copy<T>(a.plan) + column);
    staged.put<Kind>(column, input);
    input = next;
    next = pack_of(a.x, column + 2 * stride);
  }
}

// A group's part of a band of plain weights. A lane takes eight neighbouring columns, of the
// weights and of x alike.
template <class T>
HOTOPS_DEVICE void multiply_plain(const Arguments& a, const Band& band) {
  const int row = band.row + lane_index() / 4;
  const T* rows[2] = {a.weights.row<T>(lesser(row, band.last_row)),
                      a.weights.row<T>(lesser(row + 8, band.last_row))};
  float sums[4] = {};
#pragma unroll 1
  for (int step = a.plan.first_step(); step < a.plan.end_step(); ++step) {
    const auto load = [&](const T* from, int i) {
      const int column = step * LoneRowTile::kStepColumns + i * 32 + lane_index() % 4 * 8;
      return StagedRow::pack_of(from, a.plan.depth, column).bits;
    };
    uint4 w[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) w[i / 2][i % 2] = load(rows[i % 2], i / 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 x = load(plain_copy<T>(a.plan), i);
      mma<T>(sums, {w[i][0].x, w[i][1].x, w[i][0].y, w[i][1].y}, x.x, x.y);
      mma<T>(sums, {w[i][0].z, w[i][1].z, w[i][0].w, w[i][1].w}, x.z, x.w);
    }
  }
  if (lane_index() % 4 < 2)
    sums_of_group(group_index())[lane_index() / 4 + lane_index() % 2 * 8] =
        lane_index() % 2 == 0 ? sums[0] : sums[2];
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
  const bool is_plain = band.column < a.columns && (a.plain_parts >> part & 1) != 0;
  const char* codes = static_cast<const char*>(a.weights.parts[part].weight) +
                      (band.row - a.weights.parts[part].first_row) / kSlabRows * a.slab_bytes;
  LoneRowSlab<Kind> slab(plan);
  slab.start(band.column < a.columns && !is_plain ? codes : nullptr);
  if (is_plain && plan.first_step() == 0 && lane_index() < kSlabRows) {
    prefetch(a.weights.row<T>(lesser(band.row + lane_index(), band.last_row)),
             plan.depth * sizeof(T));
  }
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
  stage_input<T, Kind, Normed>(a, x, [&] {
    if (has_row && a.residual != nullptr) residual = static_cast<const T*>(a.residual)[own_column];
  });
  if (has_row) {
    const float bias = a.biased ? a.weights.bias<T>(Band(a, own_band).row + own_row) : 0;
    addends[thread_index()] = bias + to_float(residual);
  }
  block_barrier();
  is_plain ? multiply_plain<T>(a, Band(a, plan.band())) : slab.multiply(x);
  block_barrier();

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
  const int64_t blocks = ceil_div(p.columns(), tile_slabs * kSlabRows);
  const LoneRowFormat& format = p.needs.lone_row_format;
  Arguments a{LoneRowLaunch(p.needs, policy),
              p.x.data,
              p.out.data,
              p.residual.data,
              p.norm_out.data,
              p.norm,
              static_cast<int>(p.columns()),
              tile_slabs,
              0,
              0,
              p.activation,
              p.biased,
              p.weights};
  for (int i = 0; i < StackedWeights::kMaxParts; ++i) {
    if (!p.views[i].is_plain()) a.slab_bytes = static_cast<int>(p.views[i].slab_bytes);
    if (p.views[i].is_plain() && p.views[i].rows > 0) a.plain_parts |= 1U << i;
  }
  with_lone_row_types(p.dtype, format.encoding, [&](auto element, auto kind) {
    using T = decltype(element);
    constexpr Encoding kKind = decltype(kind)::value;
    launch(call, p.normed ? multiply_lone_row<T, kKind, true> : multiply_lone_row<T, kKind, false>,
           blocks, policy, a);
  });
}

}  // namespace hotops::gpu
