// One token of a delta-net layer: convolution, gates, state update and gated norm.
//
// A block takes one key head of one sequence, with all its value heads or, in a cluster, one of
// them. With S the old state, the output is decay * S q + delta * (k . q), so one pass over S does
// it all.
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

constexpr int kLaneColumns = 16;  // of a row of the state
constexpr int kLaneRows = 2;

struct Staged {
  float* q;  // [kMaxDeltaHeadSize], padded with zeros, as k is
  float* k;
  float* v;  // [heads][Dv], as o is
  float* o;
  float* decay;  // [heads], as beta is
  float* beta;
};

// A block's channels: q, k, then its heads' v.
struct Channels {
  int key_size;
  int count;
  int first_q, first_k, first_v;

  HOTOPS_DEVICE int operator[](int i) const {
    return i < key_size       ? first_q + i
           : i < 2 * key_size ? first_k + i - key_size
                              : first_v + i - 2 * key_size;
  }
};

template <class T>
HOTOPS_DEVICE float convolve(const DeltaStepProblem& p, int64_t token, int64_t slot, bool resumes,
                             int channel) {
  const int past = p.taps - 1;
  float sum = p.conv.bias ? p.conv.bias.load(channel) : 0;
  const float newest = p.conv.weight.load(channel, past) * to_float(p.qkv.at<T>(token)[channel]);
  constexpr int kBatch = 3;  // loads in flight
  for (int first = 0; resumes && first < past; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int tap = lesser(first + i, past - 1);
      const float term =
          p.conv.weight.load(channel, tap) * to_float(*p.conv.state.at<T>(slot, channel, tap));
      sum += first + i < past ? term : 0;
    }
  }
  return rounded<T>(silu(sum + newest));
}

template <class T>
HOTOPS_DEVICE void shift_window(const DeltaStepProblem& p, int64_t token, int64_t slot,
                                bool resumes, int channel) {
  T newer = p.qkv.at<T>(token)[channel];
  for (int tap = p.taps - 2; tap >= 0; --tap) {
    T* place = p.conv.state.at<T>(slot, channel, tap);
    const T older = resumes && tap > 0 ? *place : T{};
    *place = newer;
    newer = older;
  }
}

// `lanes` lanes share a row. Leaves each row's output in staged.o.
template <class T, class P>
HOTOPS_DEVICE void update_state(const DeltaStepProblem& p, const Staged& staged, float* state,
                                bool resumes, int heads) {
  constexpr int N = P::kLength;
  constexpr int kPacks = kLaneColumns / N;
  const int lanes = static_cast<int>(next_power_of_two(ceil_div(p.key_size, kLaneColumns)));
  const int teams = thread_count() / lanes;
  const int lane = thread_index() & (lanes - 1);
  const auto column = [&](int pack) { return (pack * lanes + lane) * N; };
  const int64_t column_stride = N > 1 ? 1 : p.state.stride[3];
  const int rows = heads * p.value_size;

  for (int first = 0; first < rows; first += kLaneRows * teams) {
    P held[kLaneRows][kPacks];
    const auto row_of = [&](int r) { return first + r * teams + thread_index() / lanes; };
    const auto address = [&](int row) {
      return state + row / p.value_size * p.state.stride[1] +
             row % p.value_size * p.state.stride[2];
    };
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float* from = address(row_of(r));
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (resumes && row_of(r) < rows && column(i) < p.key_size)
          held[r][i] = P::stream(from + column(i) * column_stride);
      }
    }

    // The norms of q and k are applied as scalars.
    float qq = 0, kk = 0, qk = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto q = P::load(staged.q + column(i)).values();
      const auto k = P::load(staged.k + column(i)).values();
      qq = dot(q, q, qq);
      kk = dot(k, k, kk);
      qk = dot(q, k, qk);
    }
    const float q_scale = p.scale * rsqrtf(lane_sum(qq, lanes) + kL2NormEps);
    const float k_scale = rsqrtf(lane_sum(kk, lanes) + kL2NormEps);
    qk = lane_sum(qk, lanes);

#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float sq = 0, sk = 0;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        sq = dot(held[r][i].values(), P::load(staged.q + column(i)).values(), sq);
        sk = dot(held[r][i].values(), P::load(staged.k + column(i)).values(), sk);
      }
      sq = lane_sum(sq, lanes);
      sk = lane_sum(sk, lanes);
      const int row = row_of(r);
      if (row >= rows) continue;
      const float decay = staged.decay[row / p.value_size];
      const float delta =
          staged.beta[row / p.value_size] * (staged.v[row] - decay * k_scale * sk) * k_scale;
      if (lane == 0) staged.o[row] = rounded<T>(q_scale * (decay * sq + delta * qk));
      float* to = address(row);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        auto values = held[r][i].values();
        const auto k = P::load(staged.k + column(i)).values();
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = decay * values[j] + delta * k[j];
        if (column(i) < p.key_size) P::round(values).store(to + column(i) * column_stride);
      }
    }
  }
}

// What the block will read from memory but its token. The slot may still change, which costs only
// time.
template <class T, class P>
HOTOPS_DEVICE void prefetch_block(const DeltaStepProblem& p, int64_t token,
                                  const Channels& channels, int first_head, int heads) {
  const int channel = channels[lesser(thread_index(), channels.count - 1)];
  const auto line_of = [](const auto& view, int64_t index) {
    prefetch_line(static_cast<const char*>(view.data) +
                  index * view.stride[0] * size_of(view.dtype));
  };
  line_of(p.conv.weight, channel);
  if (thread_index() < p.value_size) line_of(p.norm.weight, thread_index());
  if (thread_index() == 0) line_of(p.gates.a_log, first_head);
  if (thread_index() == 0) line_of(p.gates.dt_bias, first_head);
  const int64_t slot = p.sequences.slot(token);
  if (slot < 0) return;
  for (int tap = 0; tap < p.taps - 1; ++tap) prefetch_line(p.conv.state.at<T>(slot, channel, tap));
  if (P::kLength > 1 && p.state.stride[2] == p.key_size && thread_index() < heads) {
    prefetch(p.state.at<float>(slot, first_head + thread_index()), p.value_size * p.key_size * 4);
  }
}

template <class T, class P>
__global__ void __launch_bounds__(DeltaStepPolicy::kMaxThreads)
    delta_step(DeltaStepProblem p, int cluster) {
  const int rank = static_cast<int>(blockIdx.x % cluster);
  const int key_head = static_cast<int>(blockIdx.x / cluster % p.key_heads);
  const int64_t token = blockIdx.x / cluster / p.key_heads;
  const int heads = p.heads_per_key() / cluster;
  const int first_head = key_head * p.heads_per_key() + rank * heads;
  const int rows = heads * p.value_size;
  const int key_columns = p.key_heads * p.key_size;
  const Channels channels{p.key_size, 2 * p.key_size + rows, key_head * p.key_size,
                          key_columns + key_head * p.key_size,
                          2 * key_columns + first_head * p.value_size};
  float* q = shared_memory<float>();
  float* v = q + 2 * kMaxDeltaHeadSize;
  const Staged staged{q, q + kMaxDeltaHeadSize, v, v + rows, v + 2 * rows, v + 2 * rows + heads};
  for (int i = p.key_size + thread_index(); i < kMaxDeltaHeadSize; i += thread_count())
    staged.q[i] = staged.k[i] = 0;
  prefetch_block<T, P>(p, token, channels, first_head, heads);
  await_previous_kernel();

  const int64_t slot = p.sequences.slot(token);
  const bool resumes = p.sequences.resumes(token);
  if (slot < 0) {
    for (int row = thread_index(); row < rows; row += thread_count()) {
      p.out.at<T>(token, first_head + row / p.value_size)[row % p.value_size] = T{};
    }
    return;
  }

  // The gates, from the far end of the block, and the convolution.
  for (int head = thread_count() - 1 - thread_index(); head < heads; head += thread_count()) {
    const float beta = p.gates.rate(token, first_head + head);
    staged.decay[head] = expf(p.gates.log_decay(token, first_head + head));
    staged.beta[head] = beta;
  }
  for (int i = thread_index(); i < channels.count; i += thread_count()) {
    float* to = i < p.key_size       ? staged.q + i
                : i < 2 * p.key_size ? staged.k + i - p.key_size
                                     : staged.v + i - 2 * p.key_size;
    *to = convolve<T>(p, token, slot, resumes, channels[i]);
  }
  if (cluster > 1) cluster_arrive();
  block_barrier();

  update_state<T, P>(p, staged, p.state.at<float>(slot, first_head), resumes, heads);
  if (cluster > 1) cluster_wait();
  block_barrier();

  // The gated norm, a group to 32 columns of a head.
  const int head_parts = ceil_div(p.value_size, kGroupLanes);
  for (int part = group_index(); part < heads * head_parts; part += group_count()) {
    const int head = part / head_parts;
    const int column = lesser(part % head_parts * kGroupLanes + lane_index(), p.value_size - 1);
    const float factor = (p.norm.weight.load(column) + p.norm.offset) *
                         silu(to_float(p.z.at<T>(token, first_head + head)[column]));
    const float* o = staged.o + head * p.value_size;
    float squares = 0;
    for (int i = lane_index(); i < p.value_size; i += kGroupLanes) squares += o[i] * o[i];
    const float scale = inverse_rms(lane_sum(squares), p.value_size, p.norm.eps);
    if (part % head_parts * kGroupLanes + lane_index() == column) {
      p.out.at<T>(token, first_head + head)[column] = from_float<T>(o[column] * scale * factor);
    }
  }

  // Every block of the cluster has read the window of q and k by now, and the first moves it on.
  const int first_owned = rank == 0 ? 0 : 2 * p.key_size;
  for (int i = first_owned + thread_count() - 1 - thread_index(); i < channels.count;
       i += thread_count()) {
    shift_window<T>(p, token, slot, resumes, channels[i]);
  }
}

void run(Call& call, const DeltaStepProblem& problem, const DeltaStepPolicy& policy) {
  const int64_t blocks = problem.tokens * problem.key_heads * policy.cluster;
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    auto* kernel = policy.pack > 1 ? delta_step<T, Pack<float>> : delta_step<T, Pack<float, 1>>;
    launch_clusters(call, kernel, blocks, policy.cluster, policy, problem, policy.cluster);
  });
}

HOTOPS_PROVIDE(delta_step_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
