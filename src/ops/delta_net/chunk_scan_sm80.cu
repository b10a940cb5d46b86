// The scan of chunk.h with mma.sync. Each group of lanes carries 16 rows of the state.
//
// A chunk first meets the state (queries, keys, values) and then changes it (reads, writes). Each
// half's inputs are fetched while the other half runs, so one buffer serves, and fits any card.
#include "ops/delta_net/chunk.h"

namespace hotops::gpu {
namespace {

constexpr int kBlocks = Chunks::kBlocks;

constexpr int kRows = Chunks::kScanRows;
constexpr int kThreads = kRows / kSide * kGroupLanes;

template <int Bytes>
HOTOPS_DEVICE void copy_bytes(void* to, const void* from) {
#pragma unroll
  for (int done = 0; done < Bytes; done += kThreads * kPackBytes) {
    const int at = done + thread_index() * kPackBytes;
    if (done + kThreads * kPackBytes <= Bytes || at < Bytes)
      copy_async(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, true);
  }
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads)
    scan(DeltaRuleProblem p, const ChunkTerms<T, Width>* all_terms) {
  using Terms = ChunkTerms<T, Width>;
  constexpr int kPitch = Chunks::pitch(Width);
  constexpr int kColumnBlocks = Width / kSide;
  Terms& terms = *shared_memory<Terms>();
  T* keys = reinterpret_cast<T*>(&terms + 1);
  T* queries = keys + Chunks::kTokens * kPitch;
  T* values = queries + Chunks::kTokens * kPitch;
  await_previous_kernel();

  const Slab slab(p, kRows);
  if (slab.slot < 0) return slab.write_zeros<T>(p, kRows);
  if (slab.begin >= slab.end) return;
  const int key_head = slab.head / p.heads_per_key();
  const int my_row = slab.first_row + group_index() * kSide;
  const auto tokens_from = [&](int64_t first) {
    return static_cast<int>(lesser(slab.end - first, Chunks::kTokens));
  };
  const Terms* next_terms = all_terms + slab.first_terms(p, Chunks::kTokens);
  const auto fetch_inputs = [&](int64_t first) {
    const int tokens = tokens_from(first);
    copy_tile<kThreads, Width>(keys, p.k.at<T>(first, key_head), p.k.stride[0], tokens, p.key_size);
    copy_tile<kThreads, Width>(queries, p.q.at<T>(first, key_head), p.q.stride[0], tokens,
                               p.key_size);
    copy_tile<kThreads, kRows>(values, p.v.at<T>(first, slab.head) + slab.first_row, p.v.stride[0],
                               tokens, p.value_size - slab.first_row);
    copy_bytes<sizeof(Terms::scales)>(&terms.scales, &next_terms->scales);
    commit_copies();
  };

  fetch_inputs(slab.begin);
  Block state[kColumnBlocks];
  slab.load<T>(p, my_row, state);

  for (int64_t first = slab.begin; first < slab.end; first += Chunks::kTokens) {
    await_copies<0>();
    block_barrier();
    copy_bytes<sizeof(Terms::writes) + sizeof(Terms::reads)>(terms.writes, next_terms->writes);
    commit_copies();
    next_terms += p.value_heads;

    Block recalled[kBlocks] = {};  // a column for each token
    Block out[kBlocks] = {};       // a row for each token
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      const auto memory = Factor<T>::round(state[n]);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const int corner = (i * kPitch + n) * kSide;
        add_product(recalled[i], memory, Factor<T>::load_right(keys + corner, kPitch));
        add_product(out[i], Factor<T>::load_left(queries + corner, kPitch), memory);
      }
      state[n] =
          make_block([&](int q, int e) { return state[n].at(q, e) * terms.scales.state[0]; });
    }
    Factor<T> lacking[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      constexpr int kValuePitch = Chunks::pitch(kRows);
      const auto v = Factor<T>::load_transposed(values + (i * kValuePitch + group_index()) * kSide,
                                                kValuePitch);
      lacking[i] = Factor<T>::round(make_block([&](int q, int e) {
        return v.at(q, e) / kHeadroom<T> -
               recalled[i].at(q, e) * for_column(terms.scales.keys + i * kSide, q, e);
      }));
      out[i] = make_block([&](int q, int e) {
        return out[i].at(q, e) * terms.scales.queries[i * kSide + row_of(q)];
      });
    }

    await_copies<0>();
    block_barrier();
    if (first + Chunks::kTokens < slab.end) fetch_inputs(first + Chunks::kTokens);

    T* results = p.out.at<T>(first + row_of(0), slab.head) + my_row + column_of(0);
    const int live_rows = tokens_from(first) - row_of(0);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
      for (int i = j; i < kBlocks; ++i) {
        const auto reads = Factor<T>::load_stored(terms.reads[Terms::read_index(i, j)]);
        add_product(out[i], reads, lacking[j]);
      }
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n)
        add_product(state[n], lacking[j], Factor<T>::load_stored(terms.writes[j][n]));

      const auto result = round_result<T>(out[j]);
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const int down = j * kSide + q % 2 * 8;
        const int across = q / 2 * 8;
        T* word = results + down * p.out.stride[0] + across;
        if (down < live_rows && my_row + across < p.value_size)
          *reinterpret_cast<uint32_t*>(word) = result.quarters[q];
      }
    }
    if (first + Chunks::kTokens == slab.checkpoint.end)
      slab.store<T>(p, slab.checkpoint.slot, my_row, state);
  }
  slab.store<T>(p, slab.slot, my_row, state);
}

void run(Call& call, const DeltaRuleProblem& problem, const DeltaRulePolicy& policy) {
  const void* terms = compute_chunk_terms(call, problem);
  with_chunk_types(problem, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int kWidth = decltype(width)::value;
    launch(call, scan<T, kWidth>, Slab::count(problem, kRows), policy, problem,
           static_cast<const ChunkTerms<T, kWidth>*>(terms));
  });
}

HOTOPS_PROVIDE(delta_rule_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
