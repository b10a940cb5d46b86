// How the step kernel takes a block's rows of the recurrent state through one token.
//
// A row is one column of v of one of the block's heads. With S the old state, the output is
// decay * S q + delta * (k . q), so one pass over S does it.
#pragma once

#include "gpu/divisor.h"
#include "gpu/pack.h"
#include "gpu/reduce.h"
#include "ops/delta_net/kernels.h"

namespace hotops::gpu {

struct StepGrid {
  Divisor cluster;
  Divisor key_heads;
  Divisor value_size;
  int heads;              // value heads a block
  int token_floats;       // of a StagedToken
  unsigned early_blocks;  // those that may start while the kernel before still runs
  int early_rows;
  int hint_floats;
};

// In shared memory.
struct StagedToken {
  float* q;  // [kMaxDeltaHeadSize], padded with zeros, as k is
  float* k;
  float* v;       // [rows], as the next two are
  float* factor;  // the norm's weight times its gate
  float* o;
  float* decay;  // [heads], as beta is
  float* beta;

  HOTOPS_DEVICE StagedToken(const StepGrid& grid, int token)
      : q(shared_memory<float>() + token * grid.token_floats),
        k(q + kMaxDeltaHeadSize),
        v(k + kMaxDeltaHeadSize),
        factor(v + grid.heads * grid.value_size.value()),
        o(factor + grid.heads * grid.value_size.value()),
        decay(o + grid.heads * grid.value_size.value()),
        beta(decay + grid.heads) {}
};

// A round of rows in registers: `Lanes` lanes share each of `Rows`.
template <class P, int Lanes, int Rows>
class StateRows {
 public:
  HOTOPS_DEVICE StateRows(const DeltaStepProblem& p, const StepGrid& grid, int first_head)
      : p_(p), grid_(grid), first_head_(first_head) {}

  // Whether this lane's group has any row in the round.
  HOTOPS_DEVICE bool is_busy(int first) const {
    return exists(first + group_index() * (kGroupLanes / Lanes * Rows));
  }

  HOTOPS_DEVICE static int round_rows() { return Rows * (thread_count() / Lanes); }

  HOTOPS_DEVICE void prefetch_row(int64_t slot, int row) const {
    if (P::kLength > 1) prefetch(address(slot, row), p_.key_size * 4);
  }

  HOTOPS_DEVICE void prefetch_round(int64_t slot, int first) const {
    const int column = thread_index() % Lanes * grid_.hint_floats;
    const bool hints = P::kLength > 1 && grid_.hint_floats > 0 && column < p_.key_size;
#pragma unroll 1
    for (int r = 0; hints && r < Rows && exists(row_of(first, r)); ++r) {
      const float* row = address(slot, row_of(first, r));
      grid_.hint_floats < p_.key_size ? prefetch_line(row + column)
                                      : prefetch(row, p_.key_size * 4);
    }
  }

  HOTOPS_DEVICE void load(int64_t slot, int first, bool resumes) {
    for_each_pack(slot, first, [&](P& held, const float* at, bool is_inside) {
      held = resumes && is_inside ? P::load(at) : P{};
    });
  }

  HOTOPS_DEVICE void store(int64_t slot, int first) {
    for_each_pack(slot, first, [](const P& held, float* at, bool is_inside) {
      if (is_inside) held.store(at);
    });
  }

  // Also stages the rows' outputs.
  template <class T>
  HOTOPS_DEVICE void update(int first, const StagedToken& token) {
    // The L2 norms of q and k are applied as scalars.
    float qq = 0, kk = 0, qk = 0, sq[Rows] = {}, sk[Rows] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto q = own_pack(token.q, i);
      const auto k = own_pack(token.k, i);
      qq = dot(q, q, qq);
      kk = dot(k, k, kk);
      qk = dot(q, k, qk);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        sq[r] = dot(held_[r][i].values(), q, sq[r]);
        sk[r] = dot(held_[r][i].values(), k, sk[r]);
      }
    }
    const float q_scale = p_.scale * rsqrtf(lane_sum(qq, Lanes) + kL2NormEps);
    const float k_scale = rsqrtf(lane_sum(kk, Lanes) + kL2NormEps);
    qk = lane_sum(qk, Lanes);

    float decay[Rows], delta[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int row = exists(row_of(first, r)) ? row_of(first, r) : 0;
      const int head = grid_.value_size.split(row).quotient;
      decay[r] = token.decay[head];
      const float recalled = decay[r] * k_scale * lane_sum(sk[r], Lanes);
      delta[r] = token.beta[head] * (token.v[row] - recalled) * k_scale;
      const float o = q_scale * (decay[r] * lane_sum(sq[r], Lanes) + delta[r] * qk);
      if (first_column() == 0 && row == row_of(first, r)) token.o[row] = rounded<T>(o);
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto k = own_pack(token.k, i);
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        auto values = held_[r][i].values();
#pragma unroll
        for (int j = 0; j < P::kLength; ++j) values[j] = decay[r] * values[j] + delta[r] * k[j];
        held_[r][i] = P::round(values);
      }
    }
  }

 private:
  static constexpr int kPacks = 16 / P::kLength;
  static constexpr int kStep = Lanes * P::kLength;

  HOTOPS_DEVICE static int first_column() { return thread_index() % Lanes * P::kLength; }
  HOTOPS_DEVICE static int row_of(int first, int r) {
    return first + thread_index() / Lanes * Rows + r;
  }
  HOTOPS_DEVICE static auto own_pack(const float* row, int i) {
    return P::load(row + first_column() + i * kStep).values();
  }
  HOTOPS_DEVICE bool exists(int row) const { return row < grid_.heads * grid_.value_size.value(); }
  HOTOPS_DEVICE float* address(int64_t slot, int row) const {
    const Divisor::Parts place = grid_.value_size.split(row);
    return p_.state.at<float>(slot, first_head_ + place.quotient, place.remainder);
  }

  template <class Body>
  HOTOPS_DEVICE void for_each_pack(int64_t slot, int first, Body body) {
    const int64_t column_stride = P::kLength > 1 ? 1 : p_.state.stride[3];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int width = exists(row_of(first, r)) ? p_.key_size - first_column() : 0;
      float* own = address(slot, row_of(first, r)) + first_column() * column_stride;
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        body(held_[r][i], own + i * kStep * column_stride, i * kStep < width);
    }
  }

  const DeltaStepProblem& p_;
  const StepGrid& grid_;
  int first_head_;
  P held_[Rows][kPacks];
};

}  // namespace hotops::gpu
