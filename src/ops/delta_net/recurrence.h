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

  HOTOPS_DEVICE static KeyColumns load(const float* padded) {
    KeyColumns own;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) own.packs[i] = P::load(padded + column(i)).values();
    return own;
  }

  // Over this lane's columns.
  HOTOPS_DEVICE float partial_dot(const KeyColumns& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kHeldColumns; ++i) {
      sum = fmaf(packs[i / P::kLength][i % P::kLength], other.packs[i / P::kLength][i % P::kLength],
                 sum);
    }
    return sum;
  }
};

// The whole group must call these two.
template <class P, int Lanes>
HOTOPS_DEVICE KeyScalars key_scalars(const KeyColumns<P, Lanes>& q, const KeyColumns<P, Lanes>& k,
                                     float scale, bool l2norm = true) {
  const float qq = lane_sum(q.partial_dot(q), Lanes);
  const float kk = lane_sum(k.partial_dot(k), Lanes);
  return {l2norm ? scale * rsqrtf(qq + kL2NormEps) : scale, l2norm ? rsqrtf(kk + kL2NormEps) : 1,
          lane_sum(q.partial_dot(k), Lanes)};
}

// Moves some rows on by one token, and returns their outputs. q and k are in shared memory.
template <class P, int Lanes, int Rows>
HOTOPS_DEVICE Floats<Rows> advance_rows(KeyColumns<P, Lanes> (&rows)[Rows], const float* q,
                                        const float* k, const KeyScalars& scalars,
                                        const RowInput (&inputs)[Rows]) {
  using Columns = KeyColumns<P, Lanes>;
  const Columns key = Columns::load(k), query = Columns::load(q);
  float recalled[Rows], read[Rows];
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    recalled[r] = rows[r].partial_dot(key);
    read[r] = rows[r].partial_dot(query);
  }
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      recalled[r] += shuffle_xor(recalled[r], mask);
      read[r] += shuffle_xor(read[r], mask);
    }
  }
  Floats<Rows> outputs;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const auto [decay, rate, value] = inputs[r];
    const float lacking = fmaf(-decay * scalars.key_scale, recalled[r], value);
    const float delta = lacking * (rate * scalars.key_scale);
    outputs[r] = scalars.query_scale * fmaf(decay, read[r], delta * scalars.overlap);
#pragma unroll
    for (int i = 0; i < kHeldColumns; ++i) {
      float& held = rows[r].packs[i / P::kLength][i % P::kLength];
      held = fmaf(delta, key.packs[i / P::kLength][i % P::kLength], decay * held);
    }
  }
  return outputs;
}

// Calls body(KeyColumns*) for a policy's pack and a key's size.
template <class Body>
void with_key_columns(int pack, int key_size, Body body) {
  if (pack == 1) return body(static_cast<KeyColumns<Pack<float, 1>, 16>*>(nullptr));
  with_constant<8, 16>(row_lanes(pack, key_size), [&](auto lanes) {
    body(static_cast<KeyColumns<Pack<float>, decltype(lanes)::value>*>(nullptr));
  });
}

}  // namespace hotops::gpu
