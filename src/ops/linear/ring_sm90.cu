// The product of up to eight rows on Hopper, with the norm before it.
//
// Each SM has one block, which takes tiles of 16 weight rows. Loading warps copy them piece by
// piece, and run ahead as far as a ring of stages allows: from one tile into the next, and before
// the previous kernel has ended. The other warps share the columns of each stage, and keep x in
// shared memory.
//
// An invariant policy is `InOrder`: it adds up as the norm's kernel and linear_sm90.cu do. A warp
// then takes all columns of one split of the depth, and teams of warps take the tiles in turns.
#include "gpu/hopper.h"
#include "gpu/stages.h"
#include "ops/linear/pairs.h"
#include "ops/linear/ring_policy.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

using Layout = RingLayout;
constexpr int kPairs = Layout::kPairs;
constexpr int kMultiplierThreads = Layout::kMultipliers * kGroupLanes;
constexpr int kLoaderThreads = Layout::kLoaders * kGroupLanes;
constexpr int kStageLength = Layout::kStageBytes / 2;

struct Arguments {
  int tokens, depth, tiles, stages;
  int pitch, sums_at, inputs_at;
  int token_bits;  // two to this power of threads stage each row of x
  int team_bits;   // two to this power of warps share a tile
  bool reuses_stages;
  LinearProblem p;
};

struct Header {
  Barrier full[Layout::kMostStages], empty[Layout::kMostStages];
  float squares[Layout::kMultipliers];
};
static_assert(sizeof(Header) <= Layout::kHeaderBytes);

template <class T>
HOTOPS_DEVICE T* shared_at(int bytes) {
  return reinterpret_cast<T*>(shared_memory<char>() + bytes);
}

HOTOPS_DEVICE void multipliers_barrier() { team_barrier(1, kMultiplierThreads); }

// Rows i and i + 8 of a tile are a pair, and eight lanes copy each.
template <class T>
HOTOPS_DEVICE void load_tiles(const Arguments& a, Header& header) {
  const int row = (thread_index() - kMultiplierThreads) / 8;
  const int pack = lane_index() % 8;
  T* const own = shared_at<T>(Layout::kHeaderBytes) + tile_offset<Layout::kColumns>(row, pack);
  Ring<Layout::kMostStages> ring;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const int64_t index = row_of_pair(a.p, tile * kPairs + row % kPairs, row / kPairs);
    const T* from = a.p.weights.row<T>(index) + pack * Pack<T>::kLength;
#pragma unroll 1
    for (int column = 0; column < a.depth; column += Layout::kColumns, ring.advance(a.stages)) {
      await_copies<Layout::kStagesInFlight - 1>();
      header.empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
      for (int i = 0; i < Layout::kColumns; i += Layout::kChunkColumns) {
        if (column + i < a.depth)
          copy_async(own + ring.stage * kStageLength + i, from + column + i, true);
      }
      header.full[ring.stage].arrive_after_copies();
      commit_copies();
    }
  }
  await_copies<0>();
}

// The rows of x in shared memory, and after them the norm's weight.
template <class T>
class Inputs {
  using P = Pack<T>;

 public:
  HOTOPS_DEVICE explicit Inputs(const Arguments& a)
      : a_(a), token_(thread_index() >> a.token_bits) {}

  HOTOPS_DEVICE T* row(int index) const { return shared_at<T>(a_.inputs_at) + index * a_.pitch; }

  HOTOPS_DEVICE void fetch_norm_weight() const {
#pragma unroll 1
    for (int i = thread_index() * P::kLength; i < a_.depth; i += kMultiplierThreads * P::kLength)
      copy_async(row(a_.tokens) + i, a_.p.norm.weight.template at<T>() + i, true);
  }

  HOTOPS_DEVICE void fetch_tokens() const {
    const T* from = a_.p.x.template at<T>(token_);
    for_each_own_pack([&](int column) { copy_async(row(token_) + column, from + column, true); });
    commit_copies();
  }

  // These two return the sum of the squares of the thread's row.
  HOTOPS_DEVICE float squares(Header& header) const {
    float squares = 0;
    for_each_own_pack([&](int column) {
      const Floats<8> values = P::load(row(token_) + column).values();
      squares = dot(values, values, squares);
    });
    squares = lane_sum(squares);
    if (lane_index() == 0) header.squares[group_index()] = squares;
    multipliers_barrier();
    const int groups = (1 << a_.token_bits) / kGroupLanes;
    squares = 0;
#pragma unroll
    for (int group = 0; group < Layout::kMultipliers; ++group)
      squares += group < groups ? header.squares[token_ * groups + group] : 0;
    return squares;
  }

  HOTOPS_DEVICE float squares_in_order() const {
    constexpr int kGroupColumns = kGroupLanes * P::kLength;
    float* const sums = shared_at<float>(a_.sums_at) + lesser(token_, a_.tokens - 1) * kGroupLanes;
    for_each_own_pack([&](int column) {
      const Floats<8> values = P::load(row(token_) + column).values();
      const float sum = lane_sum(dot(values, values));
      if (lane_index() == 0) sums[column / kGroupColumns] = sum;
    });
    multipliers_barrier();
    float squares = 0;
#pragma unroll 4
    for (int group = 0; group < a_.depth / kGroupColumns; group += 2)
      squares += sums[group] + sums[group + 1];
    return squares;
  }

  HOTOPS_DEVICE void normalise(float squares) const {
    const LinearProblem& p = a_.p;
    T* const x = row(token_);
    T* const copy = p.norm_out && blockIdx.x == 0 ? p.norm_out.at<T>(token_) : nullptr;
    const float scale = inverse_rms(squares, a_.depth, p.norm.eps);
    for_each_own_pack([&](int column) {
      const Floats<8> weight = P::load(row(a_.tokens) + column).values();
      const P normed =
          P::round(normalised(P::load(x + column).values(), scale, weight, p.norm.offset));
      normed.store(x + column);
      if (copy != nullptr) normed.store(copy + column);
    });
  }

 private:
  template <class Body>
  HOTOPS_DEVICE void for_each_own_pack(Body body) const {
    const int lanes = 1 << a_.token_bits;
    const int end = token_ < a_.tokens ? a_.depth : 0;
#pragma unroll 2
    for (int i = (thread_index() & (lanes - 1)) * P::kLength; i < end; i += lanes * P::kLength)
      body(i);
  }

  const Arguments& a_;
  int token_;
};

// The warps that add up one tile.
struct Team {
  int warps = Layout::kMultipliers;
  int first_warp = 0;

  Team() = default;
  HOTOPS_DEVICE explicit Team(int bits) : warps(1 << bits), first_warp(group_index() & -warps) {}

  HOTOPS_DEVICE int thread() const { return thread_index() - first_warp * kGroupLanes; }
  // Of the block's tiles, counted from 0.
  HOTOPS_DEVICE bool takes(int index) const {
    return index * warps % Layout::kMultipliers == first_warp;
  }
  HOTOPS_DEVICE void barrier() const { team_barrier(2 + first_warp, warps * kGroupLanes); }
};

// A warp's columns of every stage. Weights take the instruction's M side, and tokens its N side.
template <class T, bool InOrder>
class Multiplier {
 public:
  HOTOPS_DEVICE Multiplier(const Arguments& a, Header& header, const Inputs<T>& inputs, Team team)
      : a_(a), header_(*held_in_register(&header, 0)), team_(team) {
    const int lane = lane_index();
    const int chunk = InOrder ? 0 : group_index() * Layout::kChunkColumns;
    T* const stage = shared_at<T>(Layout::kHeaderBytes) + chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights_[i] = held_in_register(
          stage + tile_offset<Layout::kColumns>(lane % 16, 2 * i + lane / 16), lane);
    // Absent tokens repeat the last.
    x_ = held_in_register(inputs.row(lesser(lane % 8, a.tokens - 1)) + chunk + lane / 8 * 8, lane);
    end_ = shuffle(a.depth - chunk, 0);
  }

  // These two give thread t of the team the next tile's sums of pair t % 8 with token t / 8, where
  // there is such a token.
  HOTOPS_DEVICE Floats<2> next_tile() {
    float sums[2][4] = {};
#pragma unroll 1
    for (int column = 0; column < a_.depth; column += Layout::kColumns, ring_.advance(a_.stages)) {
      const bool has_chunk = column < end_;
      uint32_t w[4][4], x[2][4];
#pragma unroll
      for (int i = 0; i < 2 && has_chunk; ++i) load_matrices(x[i], x_ + column + 32 * i);
      header_.full[ring_.stage].wait(ring_.parity);
      if (has_chunk) {
#pragma unroll
        for (int i = 0; i < 4; ++i) load_matrices(w[i], weights_[i] + ring_.stage * kStageLength);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma<T>(sums[i % 2], w[i], x[i / 2][i % 2 * 2], x[i / 2][i % 2 * 2 + 1]);
      }
      if (a_.reuses_stages) header_.empty[ring_.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[0][i] += sums[1][i];
    return add_up(sums[0]);
  }

  // Every warp passes every stage, or it could not tell one filling from the next but one.
  HOTOPS_DEVICE Floats<2> next_tile_in_order(bool is_own) {
    const int length = a_.depth >> a_.team_bits;
    const int first = is_own ? shuffle(group_index() - team_.first_warp, 0) * length : a_.depth;
    float sums[4] = {};
#pragma unroll 1
    for (int column = 0; column < a_.depth; column += Layout::kColumns, ring_.advance(a_.stages)) {
      header_.full[ring_.stage].wait(ring_.parity);
      if (column >= first && column < first + length) add_stage(sums, column);
      if (a_.reuses_stages) header_.empty[ring_.stage].arrive();
    }
    return is_own ? add_up(sums) : Floats<2>{};
  }

 private:
  // Each product waits for the one before, so it must not wait for its factors too.
  HOTOPS_DEVICE void add_stage(float (&sums)[4], int column) const {
    uint32_t w[2][4][4], x[2][2][4];
    const auto load = [&](int buffer, int chunk) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i % 2 == 0) load_matrices(x[buffer][i / 2], x_ + column + chunk + 16 * i);
        load_matrices(w[buffer][i], weights_[i] + ring_.stage * kStageLength + chunk);
      }
    };
    load(0, 0);
#pragma unroll 1
    for (int chunk = 0; chunk < Layout::kColumns;) {
#pragma unroll
      for (int buffer = 0; buffer < 2; ++buffer) {
        chunk += Layout::kChunkColumns;
        load(1 - buffer, chunk % Layout::kColumns);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma<T>(sums, w[buffer][i], x[buffer][i / 2][i % 2 * 2], x[buffer][i / 2][i % 2 * 2 + 1]);
      }
    }
  }

  HOTOPS_DEVICE Floats<2> add_up(const float (&sums)[4]) {
    const int results = a_.tokens * kPairs;
    // Two buffers in turn spare a second barrier.
    float2* shared =
        shared_at<float2>(a_.sums_at) + (buffer_ ^= 1) * Layout::kMultipliers * results;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int result = (lane_index() % 4 * 2 + i) * kPairs + lane_index() / 4;
      if (result < results) shared[group_index() * results + result] = {sums[i], sums[i + 2]};
    }
    team_.barrier();
    Floats<2> total{};
    if (team_.thread() >= results) return total;
#pragma unroll
    for (int warp = 0; warp < Layout::kMultipliers && warp < team_.warps; ++warp) {
      const float2 part = shared[(team_.first_warp + warp) * results + team_.thread()];
      total = {{total[0] + part.x, total[1] + part.y}};
    }
    return total;
  }

  const Arguments& a_;
  Header& header_;
  Team team_;
  const T* weights_[4];  // where this lane loads its matrices from, in the first stage
  const T* x_;           // likewise
  int end_;              // the depth, counted from this warp's first column
  Ring<Layout::kMostStages> ring_;
  int buffer_ = 0;
};

template <class T, bool InOrder>
__global__ void __maxnreg__(Layout::registers(InOrder))
    multiply_ring(const __grid_constant__ Arguments a) {
  const LinearProblem& p = a.p;
  Header& header = *shared_memory<Header>();
  if (thread_index() < a.stages) {
    header.full[thread_index()].init(kLoaderThreads);
    header.empty[thread_index()].init(kMultiplierThreads);
    publish_barriers();
  }
  block_barrier();
  if (!p.settled) await_previous_kernel();
  if (thread_index() >= kMultiplierThreads) return load_tiles<T>(a, header);

  const Team team = InOrder ? Team(a.team_bits) : Team();
  const int token = team.thread() / kPairs;
  int pair = static_cast<int>(blockIdx.x) * kPairs + thread_index() % kPairs;
  int index = 0;
  const auto stores = [&] { return team.takes(index) && token < a.tokens && pair < p.pairs(); };
  const auto load_addends = [&] {
    return stores() ? add_residual<T>(p, token, pair, load_biases<T>(p, pair)) : PairAddends{};
  };
  const Inputs<T> inputs(a);
  Multiplier<T, InOrder> multiplier(a, header, inputs, team);
  if (p.normed) inputs.fetch_norm_weight();
  await_previous_kernel();
  inputs.fetch_tokens();
  PairAddends addends = load_addends();
  await_copies<0>();
  if (p.normed) inputs.normalise(InOrder ? inputs.squares_in_order() : inputs.squares(header));
  multipliers_barrier();
#pragma unroll 1
  for (int tile = blockIdx.x;;) {
    const Floats<2> total =
        InOrder ? multiplier.next_tile_in_order(team.takes(index)) : multiplier.next_tile();
    if (stores())
      store_pair<T>(p, token, pair, total[0] + addends.first, total[1] + addends.second);
    if ((tile += gridDim.x) >= a.tiles) return;
    pair += gridDim.x * kPairs;
    ++index;
    addends = load_addends();
  }
}

}  // namespace

void run_ring(Call& call, const LinearProblem& p, const ProductPolicy& policy) {
  const Layout layout(p, policy.stages);
  const auto tiles = static_cast<int>(ceil_div(p.weight_rows, Layout::kRows));
  const int64_t steps = ceil_div(tiles, policy.blocks) * ceil_div(p.depth, Layout::kColumns);
  const Arguments a{static_cast<int>(p.rows),
                    static_cast<int>(p.depth),
                    tiles,
                    policy.stages,
                    static_cast<int>(layout.pitch),
                    static_cast<int>(layout.sums_at),
                    static_cast<int>(layout.inputs_at),
                    __builtin_ctz(kMultiplierThreads / next_power_of_two(p.rows)),
                    __builtin_ctz(policy.splits),
                    steps > policy.stages,
                    p};
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    launch(call, policy.invariant ? multiply_ring<T, true> : multiply_ring<T, false>, policy.blocks,
           policy, a);
  });
}

}  // namespace hotops::gpu
