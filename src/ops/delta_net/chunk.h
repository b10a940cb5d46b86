// The rule on tensor cores, a chunk of tokens at a time: here 64, and on Hopper 32.
//
// Let a chunk start from the state S, and let d(i) be the decay from there through token i. What S
// lacks of each value is r(j) = v(j) - d(j) S k(j), and the rest is linear in these:
//
//   o(i) = d(i) S q(i) + Σ reads(i, j) r(j)       the next S = d(63) S + Σ r(j) writes(j)ᵀ
//
// `reads` and `writes` depend on neither S nor v. They can be computed for all chunks at once,
// and a scan then carries slabs of S's rows through each sequence, in registers.
//
// The rule's own corrections, beta (v - S k), are never rounded to 16 bits: where keys repeat, each
// cancels the one before, and their errors would not.
#pragma once

#include "ops/delta_net/chunk_blocks.h"

namespace hotops::gpu {

// What the scan needs of one chunk and value head. Matrices are made of stored blocks.
template <class T, int Width>
struct ChunkTerms {
  using Stored = T[kSide * kSide];

  struct Scales {
    float keys[Chunks::kTokens];     // d(i), times the L2 norm's factor
    float queries[Chunks::kTokens];  // the same, times the op's scale
    float state[kGroupLanes];        // d(63), repeated to keep the blocks on cache lines
  } scales;
  Stored writes[Chunks::kBlocks][Width / kSide];  // by block of j, each with a column for a j
  Stored reads[Chunks::kTriangle];

  // Only the blocks with i >= j exist, column after column.
  HOTOPS_INLINE static constexpr int read_index(int i, int j) {
    return j * (2 * Chunks::kBlocks - 1 - j) / 2 + i;
  }
};
static_assert(sizeof(ChunkTerms<BFloat16, 128>) == Chunks::terms_bytes(128));
static_assert(kCheckpointAlignment % Chunks::kTokens == 0);

// Launches the sm80 tier's kernel for the terms. Returns ChunkTerms for [ragged tiles of a chunk
// each, value heads].
const void* compute_chunk_terms(Call& call, const DeltaRuleProblem& problem);

// S and r are rounded to T, and can exceed the values. So that they fit float16 even when the
// values fill it, the scan works on values and states that are divided by this.
template <class T>
constexpr float kHeadroom = std::is_same_v<T, Float16> ? 4 : 1;

template <class T>
HOTOPS_DEVICE Factor<T> round_result(const Block& out) {
  return Factor<T>::round(make_block([&](int q, int e) { return out.at(q, e) * kHeadroom<T>; }));
}

// The rows of one head's state that a block of the scan carries through one sequence.
struct Slab {
  int64_t begin, end;  // tokens
  int64_t slot;
  Checkpoint checkpoint;
  int64_t sequence;
  int head;
  int first_row;
  bool resumes;

  static int64_t count(const DeltaRuleProblem& p, int rows) {
    return p.sequence_count * p.value_heads * ceil_div(p.value_size, rows);
  }

  HOTOPS_DEVICE Slab(const DeltaRuleProblem& p, int rows) {
    const unsigned slabs = ceil_div(p.value_size, rows);
    // Engines put their prompts after their decodes, and a long one should begin first.
    sequence = p.sequence_count - 1 - blockIdx.x / slabs / p.value_heads;
    head = static_cast<int>(blockIdx.x / slabs % p.value_heads);
    first_row = static_cast<int>(blockIdx.x % slabs) * rows;
    begin = p.sequences.start(sequence);
    end = p.sequences.start(sequence + 1);
    slot = p.sequences.slot(sequence);
    checkpoint = p.sequences.checkpoint(sequence);
    resumes = p.sequences.resumes(sequence);
  }

  // Among terms for [ragged tiles of a chunk each, value heads].
  HOTOPS_DEVICE int64_t first_terms(const DeltaRuleProblem& p, int chunk_tokens) const {
    return (begin / chunk_tokens + sequence) * p.value_heads + head;
  }

  // What padding gives. The whole block calls it.
  template <class T>
  HOTOPS_DEVICE void write_zeros(const DeltaRuleProblem& p, int rows) const {
    const int row = first_row + lane_index() * Pack<T>::kLength;
    if (row >= lesser(first_row + rows, p.value_size)) return;
    for (int64_t token = begin + group_index(); token < end; token += group_count())
      Pack<T>{}.store(p.out.at<T>(token, head) + row);
  }

  // A group asks for 16 rows, from `row` on.
  HOTOPS_DEVICE void prefetch_state(const DeltaRuleProblem& p, int row) const {
    row += lane_index();
    if (resumes && p.aligned_state && lane_index() < kSide && row < p.value_size)
      prefetch(p.state.at<float>(slot, head, row), p.key_size * sizeof(float));
  }

  // Each moves 16 rows, from `row` on, between memory and a group's registers.
  template <class T, int N>
  HOTOPS_DEVICE void load(const DeltaRuleProblem& p, int row, Block (&state)[N]) const {
    // ptxas would set constants before the warpgroup has its registers, and spill the state.
    const float zero = shuffle(0.0F, lane_index());
#pragma unroll
    for (int n = 0; n < N; ++n) state[n] = make_block([&](int, int) { return zero; });
    if (!resumes) return;
    visit<N>(p, slot, row, [&](int n, int q, const float* stored, auto aligned) {
      const float2 neighbours = aligned ? *reinterpret_cast<const float2*>(stored)
                                        : float2{stored[0], stored[p.state.stride[3]]};
      state[n].at(q, 0) = neighbours.x / kHeadroom<T>;
      state[n].at(q, 1) = neighbours.y / kHeadroom<T>;
    });
  }
  template <class T, int N>
  HOTOPS_DEVICE void store(const DeltaRuleProblem& p, int64_t to, int row,
                           const Block (&state)[N]) const {
    visit<N>(p, to, row, [&](int n, int q, float* stored, auto aligned) {
      const float2 neighbours{state[n].at(q, 0) * kHeadroom<T>, state[n].at(q, 1) * kHeadroom<T>};
      if (aligned) {
        *reinterpret_cast<float2*>(stored) = neighbours;
      } else {
        stored[0] = neighbours.x;
        stored[p.state.stride[3]] = neighbours.y;
      }
    });
  }

 private:
  // Calls move(block, quarter, address, aligned) for each two neighbours of the lane's that exist.
  template <int N, class Move>
  HOTOPS_DEVICE void visit(const DeltaRuleProblem& p, int64_t in_slot, int row, Move move) const {
    const auto all = [&](auto aligned) {
      const int64_t stride = aligned ? 1 : p.state.stride[3];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int columns = row + row_of(half) < p.value_size ? p.key_size : 0;
        float* stored =
            p.state.at<float>(in_slot, head, row + row_of(half)) + column_of(0) * stride;
#pragma unroll
        for (int i = 0; i < 2 * N; ++i, stored += 8 * stride) {
          if (8 * i < columns) move(i / 2, i % 2 * 2 + half, stored, aligned);
        }
      }
    };
    p.aligned_state ? all(std::true_type{}) : all(std::false_type{});
  }
};

// Calls body(T{}, constant) with the problem's element type and padded key size.
template <class Body>
void with_chunk_types(const DeltaRuleProblem& problem, Body&& body) {
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<64, 128, 256>(Chunks::width(problem.key_size),
                                [&](auto width) { body(element, width); });
  });
}

}  // namespace hotops::gpu
