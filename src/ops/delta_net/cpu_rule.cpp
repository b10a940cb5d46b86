// A task is one value head of one sequence. The rows of its state never mix, so a few at a time
// stay in L1 for a whole chunk of tokens.
#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/delta_net/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kChunkTokens = 16;
constexpr int kRows = 4;

// In whole vectors, padded with zeros.
struct alignas(kCacheLine) Token {
  float q[kMaxDeltaHeadSize];
  float k[kMaxDeltaHeadSize];
  float values[kMaxDeltaHeadSize];  // v, which the output replaces
  float decay;
  float rate;
  float overlap;  // q . k
};

template <class T>
void prepare(const DeltaRuleProblem& p, int64_t t, int head, Token& token) {
  const T* q = p.q.at<T>(t, head / p.heads_per_key());
  const T* k = p.k.at<T>(t, head / p.heads_per_key());
  const auto unit_factor = [&](const T* x) {
    return p.l2norm ? 1 / sqrtf(sum_of_squares(x, p.key_size) + kL2NormEps) : 1;
  };
  const float q_factor = p.scale * unit_factor(q);
  const float k_factor = unit_factor(k);
  Floats overlap = {};
  for_each_vector(p.key_size, [&](int64_t i, auto count) {
    const Floats query = load(q + i, count) * q_factor;
    const Floats key = load(k + i, count) * k_factor;
    overlap += query * key;
    store(token.q + i, query);
    store(token.k + i, key);
  });
  widen(token.values, p.v.at<T>(t, head), p.value_size);
  token.decay = expf(p.gates.log_decay(t, head));
  token.rate = p.gates.rate(t, head);
  token.overlap = sum_of(overlap);
}

using StateRows = float[kRows][kMaxDeltaHeadSize];

// One token's step on the rows from `first_row` on. Both products come from the old state, in one
// pass: the new state times q is decay * (S q) + correction * (k . q).
HOTOPS_INLINE void step(StateRows& state, int key_size, int first_row, Token& token) {
  Floats with_k[kRows] = {};
  Floats with_q[kRows] = {};
  for (int i = 0; i < key_size; i += kLanes) {
    HOTOPS_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      with_k[r] += load(state[r] + i) * load(token.k + i);
      with_q[r] += load(state[r] + i) * load(token.q + i);
    }
  }
  const float decay = token.decay;
  const float* v = token.values + first_row;
  const Floats correction = token.rate * (Floats{v[0], v[1], v[2], v[3]} - decay * sums_of(with_k));
  const Floats out = decay * sums_of(with_q) + correction * token.overlap;
  memcpy(token.values + first_row, &out, kRows * sizeof(float));
  for (int i = 0; i < key_size; i += kLanes) {
    const Floats k = load(token.k + i);
    HOTOPS_UNROLLED
    for (int r = 0; r < kRows; ++r)
      store(state[r] + i, load(state[r] + i) * decay + correction[r] * k);
  }
}

void copy_row(float* to, int64_t to_stride, const float* from, int64_t from_stride, int length) {
  if (to_stride == 1 && from_stride == 1) {
    memcpy(to, from, length * sizeof(float));
  } else {
    for (int i = 0; i < length; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

void advance(const DeltaRuleProblem& p, int64_t slot, int head, bool resumes, Token* tokens,
             int count) {
  const int64_t stride = p.state.stride[3];
  for (int first = 0; first < p.value_size; first += kRows) {
    const int rows = lesser(p.value_size - first, kRows);
    alignas(kCacheLine) StateRows state;
    for (int r = 0; r < kRows; ++r) {
      const int stored = resumes && r < rows ? p.key_size : 0;
      if (stored > 0)
        copy_row(state[r], 1, p.state.at<float>(slot, head, first + r), stride, stored);
      std::fill(state[r] + stored, state[r] + round_up(p.key_size, kLanes), 0.F);
    }
    for (int t = 0; t < count; ++t) step(state, p.key_size, first, tokens[t]);
    for (int r = 0; r < rows; ++r) {
      copy_row(p.state.at<float>(slot, head, first + r), stride, state[r], 1, p.key_size);
    }
  }
}

template <class T>
void run_head(const DeltaRuleProblem& p, int64_t sequence, int head) {
  const int64_t begin = p.sequences.start(sequence);
  const int64_t end = p.sequences.start(sequence + 1);
  const int64_t slot = p.sequences.slot(sequence);
  if (slot < 0) {
    for (int64_t t = begin; t < end; ++t) std::fill_n(p.out.at<T>(t, head), p.value_size, T{});
    return;
  }
  Token tokens[kChunkTokens];
  bool resumes = p.sequences.resumes(sequence);
  for (int64_t first = begin; first < end || !resumes; first += kChunkTokens, resumes = true) {
    const auto count = static_cast<int>(lesser(end - first, kChunkTokens));
    for (int t = 0; t < count; ++t) prepare<T>(p, first + t, head, tokens[t]);
    advance(p, slot, head, resumes, tokens, count);
    for (int t = 0; t < count; ++t) {
      T* out = p.out.at<T>(first + t, head);
      for_each_vector(p.value_size, [&](int64_t i, auto lanes) {
        store(out + i, load(tokens[t].values + i), lanes);
      });
    }
  }
}

void run(Call& call, const DeltaRuleProblem& p) {
  const int64_t work = p.tokens * p.value_heads * p.value_size * p.key_size;
  Workers(call, p.sequences.count * p.value_heads, work).run([&](int64_t task, int64_t /*worker*/) {
    with_float_type(p.dtype, [&](auto type) {
      run_head<decltype(type)>(p, task / p.value_heads, task % p.value_heads);
    });
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
