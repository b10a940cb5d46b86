// Sampling in two kernels, with no sort.
//
// The whole card first finds each chunk's largest logit. One block a row then reads only the chunks
// that can hold top-k's tokens. Top-p and min-p keep a prefix of the order, so the block draws
// without them, and if they reject the token it draws again from those before it. That finds the
// same token as cutting first would, and seldom takes a second round.
#include "gpu/pack.h"
#include "ops/sampling/kernels.h"
#include "ops/sampling/select.h"

namespace hotops::gpu {
namespace {

constexpr int kSummaryThreads = 256;
constexpr int kMostCompared = 128;  // tokens, each with every other

struct Chunks {
  int length;
  int count;
  uint64_t* tops;     // [rows, count]: the highest rank in each
  uint64_t* winners;  // the same shape: the rank of each one's own draw, for rows without top-k
  uint32_t* nans;     // the same shape: whether each holds one
};

// Calls body(logit, token) for this lane's share of a chunk, in order.
template <class P, class Body>
HOTOPS_DEVICE void for_each_in_chunk(const SampleProblem& p, const Chunks& chunks, int64_t row,
                                     int chunk, Body body) {
  constexpr int kStep = kGroupLanes * P::kLength;
  const auto* logits = p.logits_of<typename P::Element>(row);
  const int end = lesser((chunk + 1) * chunks.length, p.vocabulary);
  for (int first = chunk * chunks.length + lane_index() * P::kLength; first < end;
       first += 2 * kStep) {
    const P packs[2] = {P::load(logits + first),
                        first + kStep < end ? P::load(logits + first + kStep) : P{}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i * kStep >= end) break;
      const auto values = packs[i].values();
#pragma unroll
      for (int j = 0; j < P::kLength; ++j) body(values[j], first + i * kStep + j);
    }
  }
}

struct Race {
  GumbelNoise noise;
  float max;
  float temperature;

  HOTOPS_DEVICE Race(const SampleProblem& p, int64_t row, uint64_t top)
      : noise(p.noise(row)), max(value_of(top)), temperature(p.temperature(row)) {}

  HOTOPS_DEVICE bool is_greedy() const { return !(temperature > 0) || fabsf(max) == kInfinity; }
  HOTOPS_DEVICE float exponent(uint64_t rank) const { return (value_of(rank) - max) / temperature; }

  // Out of line, since it is long and has many callers.
  __noinline__ __device__ uint64_t score(uint64_t rank) const {
    return rank_of(exponent(rank) + noise(token_of(rank)), token_of(rank));
  }

  // In fixed point, so that sums are exact.
  HOTOPS_DEVICE uint64_t mass(uint64_t rank) const {
    return static_cast<uint64_t>(expf(exponent(rank)) * 0x1p38F);
  }
};

template <class P>
HOTOPS_DEVICE uint64_t rank_of_token(const SampleProblem& p, int64_t row, int token) {
  return rank_of(to_float(p.logits_of<typename P::Element>(row)[token]), token);
}

template <class P>
__global__ void __launch_bounds__(kSummaryThreads) summarise(SampleProblem p, Chunks chunks) {
  const int64_t item = int64_t{blockIdx.x} * group_count() + group_index();
  const int64_t row = item / chunks.count;
  const int chunk = static_cast<int>(item - row * chunks.count);
  await_previous_kernel();
  if (row >= p.rows) return;

  float largest = -kInfinity;
  int its_token = chunk * chunks.length;
  uint32_t nan = 0;
  for_each_in_chunk<P>(p, chunks, row, chunk, [&](float logit, int token) {
    its_token = logit > largest ? token : its_token;
    largest = logit > largest ? logit : largest;
    nan |= logit != logit ? 1 : 0;
  });
  const uint64_t top = group_max(rank_of(largest, its_token));
  nan = group_max(nan);
  if (lane_index() == 0) {
    chunks.tops[item] = top;
    chunks.nans[item] = nan;
  }
  if (p.top_k(row) < p.vocabulary) return;

  const Race race(p, row, top);
  uint64_t best = top;
  if (!race.is_greedy()) {
    best = 0;
    for_each_in_chunk<P>(p, chunks, row, chunk, [&](float logit, int token) {
      best = greater(best, race.score(rank_of(logit, token)));
    });
    best = rank_of_token<P>(p, row, token_of(group_max(best)));
  }
  if (lane_index() == 0) chunks.winners[item] = best;
}

struct Pool {
  uint64_t tops[SamplePolicy::kMaxChunks];
  uint64_t shortlist[SamplePolicy::kShortlist];
  uint16_t live_chunks[SamplePolicy::kMaxChunks];
  int live_count;
  int listed;
  int nans;
  Selector selector;
};
static_assert(sizeof(Pool) <= SamplePolicy::kSharedBytes);

template <class P>
__global__ void __launch_bounds__(SamplePolicy::kMaxThreads) draw(SampleProblem p, Chunks chunks) {
  Pool& pool = *shared_memory<Pool>();
  const int64_t row = blockIdx.x;
  const auto for_each_chunk = [&](auto body) {
    for (int chunk = thread_index(); chunk < chunks.count; chunk += thread_count()) body(chunk);
  };
  if (thread_index() == 0) pool.live_count = pool.listed = pool.nans = 0;
  block_barrier();
  await_previous_kernel();

  uint64_t top = 0;
  for_each_chunk([&](int chunk) {
    const uint32_t nan = chunks.nans[row * chunks.count + chunk];
    top = greater(top, pool.tops[chunk] = chunks.tops[row * chunks.count + chunk]);
    if (nan != 0) atomic_add(&pool.nans, 1);
  });
  top = pool.selector.max(top);
  if (p.peaks && thread_index() == 0) p.store_peak(row, value_of(top), pool.nans > 0);
  const Race race(p, row, top);
  const int k = p.top_k(row);
  if (race.is_greedy()) {
    if (thread_index() == 0) p.id(row) = token_of(top);
    return;
  }

  // The tokens in play are those whose rank reaches `floor`. At least k reach the k-th highest top.
  // Reading a few chunks more is quicker than breaking the ties among their tops.
  uint64_t floor = 0;
  if (k < chunks.count) {
    floor = pool.selector.floor_of_top(
        k, [&](auto body) { for_each_chunk([&](int chunk) { body(pool.tops[chunk]); }); },
        group_count());
  }
  for_each_chunk([&](int chunk) {
    if (pool.tops[chunk] >= floor)
      pool.live_chunks[atomic_add(&pool.live_count, 1)] = static_cast<uint16_t>(chunk);
  });
  block_barrier();
  const auto for_each_in_memory = [&](auto body) {
    for (int i = group_index(); i < pool.live_count; i += group_count()) {
      if (pool.tops[pool.live_chunks[i]] < floor) continue;
      for_each_in_chunk<P>(p, chunks, row, pool.live_chunks[i], [&](float logit, int token) {
        if (const uint64_t rank = rank_of(logit, token); rank >= floor) body(rank);
      });
    }
  };
  bool shortlisted = false;
  if (k < chunks.count) {
    for_each_in_memory([&](uint64_t rank) {
      const int place = atomic_add(&pool.listed, 1);
      if (place < SamplePolicy::kShortlist) pool.shortlist[place] = rank;
    });
    block_barrier();
    shortlisted = pool.listed <= SamplePolicy::kShortlist;
  }
  const auto for_each_in_play = [&](auto body) {
    if (!shortlisted) return for_each_in_memory(body);
    for (int i = thread_index(); i < pool.listed; i += thread_count()) {
      if (pool.shortlist[i] >= floor) body(pool.shortlist[i]);
    }
  };
  if (shortlisted && pool.listed <= kMostCompared) {
    floor = pool.selector.kth_of(pool.shortlist, pool.listed, k);
  } else if (k < p.vocabulary) {
    floor = greater(floor, pool.selector.floor_of_top(k, for_each_in_play));
  }

  const float top_p = p.top_p(row);
  const float min_p = p.min_p(row);
  uint64_t total = 0;
  uint64_t winner = 0;
  for (;; floor = winner + 1) {
    uint64_t best = 0;
    if (floor == 0 && k == p.vocabulary) {
      for_each_chunk([&](int chunk) {
        best = greater(best, race.score(chunks.winners[row * chunks.count + chunk]));
      });
    } else {
      for_each_in_play([&](uint64_t rank) { best = greater(best, race.score(rank)); });
    }
    winner = rank_of_token<P>(p, row, token_of(pool.selector.max(best)));
    if (winner == top) break;

    bool kept = expf(race.exponent(winner)) >= min_p;
    if (top_p < 1) {
      uint64_t all = 0;
      uint64_t before = 0;
      for_each_in_play([&](uint64_t rank) {
        const uint64_t mass = race.mass(rank);
        all += mass;
        before += rank > winner ? mass : 0;
      });
      if (total == 0) total = pool.selector.sum(all);
      kept &= static_cast<float>(pool.selector.sum(before)) < top_p * static_cast<float>(total);
    }
    if (kept) break;
  }
  if (thread_index() == 0) p.id(row) = token_of(winner);
}

__global__ void __launch_bounds__(kSummaryThreads)
    count_accepted(SampleProblem p, int64_t sequences) {
  const int64_t sequence = int64_t{blockIdx.x} * kSummaryThreads + thread_index();
  await_previous_kernel();
  if (sequence < sequences) p.count_accepted(sequence);
}

void run(Call& call, const SampleProblem& problem, const SamplePolicy& policy) {
  const int count = ceil_div(problem.vocabulary, policy.chunk);
  const int64_t items = problem.rows * count;
  auto* summaries = call.scratch<uint64_t>(2 * items);
  const Chunks chunks{policy.chunk, count, summaries, summaries + items,
                      call.scratch<uint32_t>(items)};
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    using P = decltype(pack);
    launch(call, summarise<P>, ceil_div(items, kSummaryThreads / kGroupLanes),
           block_of(kSummaryThreads), problem, chunks);
    launch(call, draw<P>, problem.rows, policy, problem, chunks);
  });
  const int64_t sequences = problem.counts ? problem.rows / problem.width : 0;
  launch(call, count_accepted, ceil_div(sequences, kSummaryThreads), block_of(kSummaryThreads),
         problem, sequences);
}

HOTOPS_PROVIDE(sample_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
