// The rule token by token. The rows of a state never meet, so a block takes some rows of one head
// and keeps them in registers, a few lanes to a row. Tokens arrive through shared memory.
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {
namespace {

using Quad = Pack<float>;
constexpr int kRows = TokenRule::kHeldRows;
constexpr int kQuads = TokenRule::kHeldColumns / Quad::kLength;

// A group of lanes copies q or k as floats, padded with zeros.
template <class T>
HOTOPS_DEVICE void stage_vector(float* to, int width, const T* from, const DeltaRuleProblem& p,
                                float scale) {
  constexpr int kHeld = kMaxDeltaHeadSize / kGroupLanes;
  Floats<kHeld> x;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = i * kGroupLanes + lane_index();
    x[i] = column < p.key_size ? to_float(from[column]) : 0;
  }
  if (p.l2norm) scale /= sqrtf(lane_sum(dot(x, x)) + kL2NormEps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = i * kGroupLanes + lane_index();
    if (column < width) to[column] = x[i] * scale;
  }
}

HOTOPS_DEVICE Quad::Values load_state(const DeltaRuleProblem& p, const float* row, int column) {
  if (p.aligned_state && column < p.key_size) return Quad::load(row + column).values();
  Quad::Values x{};
#pragma unroll
  for (int j = 0; j < Quad::kLength; ++j) {
    if (column + j < p.key_size) x[j] = row[(column + j) * p.state.stride[3]];
  }
  return x;
}

HOTOPS_DEVICE void store_state(const DeltaRuleProblem& p, float* row, int column,
                               const Quad::Values& x) {
  if (p.aligned_state && column < p.key_size) return Quad::round(x).store(row + column);
#pragma unroll
  for (int j = 0; j < Quad::kLength; ++j) {
    if (column + j < p.key_size) row[(column + j) * p.state.stride[3]] = x[j];
  }
}

template <class T>
__global__ void __launch_bounds__(TokenRule::kThreads, TokenRule::kResidentBlocks)
    apply_tokens(DeltaRuleProblem p, TokenRule shape, int chunk) {
  const int lanes = shape.lanes;
  const unsigned slabs = ceil_div(p.value_size, shape.rows());
  const int first_row = static_cast<int>(blockIdx.x % slabs) * shape.rows();
  const int head = static_cast<int>(blockIdx.x / slabs % p.value_heads);
  const int key_head = head / p.heads_per_key();
  const int64_t sequence = blockIdx.x / slabs / p.value_heads;
  const int rows = lesser(shape.rows(), p.value_size - first_row);
  const int my_row = thread_index() / lanes * kRows;
  const auto my_column = [&](int i) {
    return (i * lanes + (thread_index() & (lanes - 1))) * Quad::kLength;
  };
  float* queries = shared_memory<float>();
  float* keys = queries + chunk * shape.width();
  float* values = keys + chunk * shape.width();
  float* decays = values + chunk * shape.rows();
  float* rates = decays + chunk;
  await_previous_kernel();

  const int64_t begin = p.sequences.start(sequence);
  const int64_t end = p.sequences.start(sequence + 1);
  const int64_t slot = p.sequences.slot(sequence);
  if (begin >= end) return;
  if (slot < 0) {
    for (int64_t token = begin + group_index(); token < end; token += group_count()) {
      for (int row = lane_index(); row < rows; row += kGroupLanes)
        p.out.at<T>(token, head)[first_row + row] = T{};
    }
    return;
  }

  Quad::Values state[kRows][kQuads] = {};
  const auto state_row = [&](int r) {
    return p.state.at<float>(slot, head, first_row + my_row + r);
  };
  const bool resumes = p.sequences.resumes(sequence);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (resumes && my_row + r < rows) state[r][i] = load_state(p, state_row(r), my_column(i));
    }
  }

  for (int64_t first = begin; first < end; first += chunk) {
    const int tokens = static_cast<int>(lesser(end - first, chunk));
    block_barrier();
    if (thread_index() < tokens) {
      decays[thread_index()] = expf(p.gates.log_decay(first + thread_index(), head));
      rates[thread_index()] = p.gates.rate(first + thread_index(), head);
    }
    for (int i = thread_index(); i < tokens * shape.rows(); i += thread_count()) {
      const int row = i % shape.rows();
      const T* v = p.v.at<T>(first + i / shape.rows(), head) + first_row;
      values[i] = row < rows ? to_float(v[row]) : 0;
    }
    for (int i = group_index(); i < 2 * tokens; i += group_count()) {
      const bool is_key = i % 2 == 1;
      const T* from =
          is_key ? p.k.at<T>(first + i / 2, key_head) : p.q.at<T>(first + i / 2, key_head);
      stage_vector((is_key ? keys : queries) + i / 2 * shape.width(), shape.width(), from, p,
                   is_key ? 1 : p.scale);
    }
    block_barrier();

    for (int t = 0; t < tokens; ++t) {
      Quad::Values q[kQuads];
      Quad::Values k[kQuads];
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        q[i] = Quad::load(queries + t * shape.width() + my_column(i)).values();
        k[i] = Quad::load(keys + t * shape.width() + my_column(i)).values();
      }
      const float decay = decays[t];
      const auto times = [&](const Quad::Values(&row)[kQuads], const Quad::Values(&x)[kQuads]) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kQuads; ++i) sum += dot(row[i], x[i]);
        return lane_sum(sum, lanes);
      };
      float corrections[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float value = values[t * shape.rows() + my_row + r];
        corrections[r] = rates[t] * (value - decay * times(state[r], k));
      }
      float results[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
#pragma unroll
          for (int j = 0; j < Quad::kLength; ++j)
            state[r][i][j] = decay * state[r][i][j] + corrections[r] * k[i][j];
        }
        results[r] = times(state[r], q);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (my_column(0) == 0 && my_row + r < rows)
          p.out.at<T>(first + t, head)[first_row + my_row + r] = from_float<T>(results[r]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (my_row + r < rows) store_state(p, state_row(r), my_column(i), state[r][i]);
    }
  }
}

void run(Call& call, const DeltaRuleProblem& problem, const DeltaRulePolicy& policy) {
  const TokenRule shape(problem.key_size);
  const int64_t blocks =
      problem.sequence_count * problem.value_heads * ceil_div(problem.value_size, shape.rows());
  with_float_type(problem.dtype, [&](auto element) {
    launch(call, apply_tokens<decltype(element)>, blocks, policy, problem, shape, policy.chunk);
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
