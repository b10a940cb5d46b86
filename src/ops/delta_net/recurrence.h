// The delta rule's arithmetic for one token. The decode step and the token-by-token kernel share
// it, and every product that meets a sum is an explicit fmaf, so both give the same bits.
//
// With S the old state, the output is decay * S q + delta * (k . q), so one pass over S does it.
// The L2 norms of q and k are applied as scalars.
#pragma once

#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {

struct KeyScalars {
  float query_scale, key_scale;
  float overlap;  // q . k, as they are stored
};

// What one row of the state needs of a token.
struct RowInput {
  float decay, rate, value;
};

// A lane's share of a vector of keys' size, which `Lanes` lanes hold in packs of P.
template <class P, int Lanes>
struct KeyColumns {
  using Packed = P;
  static constexpr int kLanes = Lanes;
  static constexpr int kPacks = kHeldColumns / P::kLength;

  typename P::Values packs[kPacks];

  HOTOPS_DEVICE static int column(int pack) {
    return (pack * Lanes + thread_index() % Lanes) * P::kLength;
  }

  HOTOPS_DEVICE static auto pack_of(const float* padded, int pack) {
    return P::load(padded + column(pack)).values();
  }
};

template <int N>
HOTOPS_DEVICE void add_products(float& sum, const Floats<N>& a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(a[i], b[i], sum);
}

// q(i) and k(i) give the lane's packs. The whole group must call it.
template <class Columns, class Query, class Key>
HOTOPS_DEVICE KeyScalars key_scalars(Query q, Key k, float scale, bool l2norm = true) {
  float sums[3] = {};
  auto& [qq, kk, qk] = sums;
#pragma unroll
  for (int i = 0; i < Columns::kPacks; ++i) {
    const auto query = q(i), key = k(i);
    add_products(qq, query, query);
    add_products(kk, key, key);
    add_products(qk, query, key);
  }
  lane_sum_each(sums, Columns::kLanes);
  return {l2norm ? scale * rsqrtf(qq + kL2NormEps) : scale, l2norm ? rsqrtf(kk + kL2NormEps) : 1,
          qk};
}

// What a token makes of some rows. q and k are in shared memory, and the whole group must call it.
template <int Rows>
struct RowSteps {
  float outputs[Rows];
  float decays[Rows], deltas[Rows];

  template <class Columns>
  HOTOPS_DEVICE RowSteps(const Columns (&rows)[Rows], const float* q, const float* k,
                         const KeyScalars& scalars, const RowInput (&inputs)[Rows]) {
    float sums[2 * Rows] = {};
    float *const recalled = sums, *const read = sums + Rows;
#pragma unroll
    for (int i = 0; i < Columns::kPacks; ++i) {
      const auto query = Columns::pack_of(q, i), key = Columns::pack_of(k, i);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        add_products(recalled[r], rows[r].packs[i], key);
        add_products(read[r], rows[r].packs[i], query);
      }
    }
    lane_sum_each(sums, Columns::kLanes);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const auto [decay, rate, value] = inputs[r];
      const float lacking = fmaf(-decay * scalars.key_scale, recalled[r], value);
      decays[r] = decay;
      deltas[r] = lacking * (rate * scalars.key_scale);
      outputs[r] = scalars.query_scale * fmaf(decay, read[r], deltas[r] * scalars.overlap);
    }
  }

  template <class Columns>
  HOTOPS_DEVICE void apply_to(Columns (&rows)[Rows], const float* k) const {
#pragma unroll
    for (int i = 0; i < Columns::kPacks; ++i) {
      const auto key = Columns::pack_of(k, i);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
#pragma unroll
        for (int j = 0; j < Columns::Packed::kLength; ++j)
          rows[r].packs[i][j] = fmaf(deltas[r], key[j], decays[r] * rows[r].packs[i][j]);
      }
    }
  }
};

// Calls body(KeyColumns*) for a policy's pack and a key's size.
template <class Body>
void with_key_columns(int pack, int key_size, Body body) {
  if (pack == 1) return body(static_cast<KeyColumns<Pack<float, 1>, 16>*>(nullptr));
  with_constant<8, 16>(row_lanes(pack, key_size), [&](auto lanes) {
    body(static_cast<KeyColumns<Pack<float>, decltype(lanes)::value>*>(nullptr));
  });
}

}  // namespace hotops::gpu
