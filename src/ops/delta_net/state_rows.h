// How the step kernel takes a block's rows of the recurrent state through one token.
//
// A row is one column of v of one of the block's heads.
#pragma once

#include "gpu/divisor.h"
#include "ops/delta_net/recurrence.h"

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

// A round of rows in registers: each lane has its columns of `Rows`.
template <class Columns, int Rows>
class StateRows {
  using P = typename Columns::Packed;
  using Values = typename P::Values;

 public:
  static constexpr int kLanes = Columns::kLanes;
  static constexpr int kRows = Rows;

  HOTOPS_DEVICE StateRows(const DeltaStepProblem& p, const StepGrid& grid, int first_head)
      : p_(p), grid_(grid), first_head_(first_head) {}

  // Whether this lane's group has any row in the round.
  HOTOPS_DEVICE bool is_busy(int first) const {
    return exists(first + group_index() * (kGroupLanes / kLanes * Rows));
  }

  HOTOPS_DEVICE static int round_rows() { return Rows * (thread_count() / kLanes); }

  HOTOPS_DEVICE void prefetch_row(int64_t slot, int row) const {
    if (P::kLength > 1) prefetch(address(slot, row), p_.key_size * 4);
  }

  HOTOPS_DEVICE void prefetch_round(int64_t slot, int first) const {
    const int column = thread_index() % kLanes * grid_.hint_floats;
    const bool hints = P::kLength > 1 && grid_.hint_floats > 0 && column < p_.key_size;
#pragma unroll 1
    for (int r = 0; hints && r < Rows && exists(row_of(first, r)); ++r) {
      const float* row = address(slot, row_of(first, r));
      grid_.hint_floats < p_.key_size ? prefetch_line(row + column)
                                      : prefetch(row, p_.key_size * 4);
    }
  }

  HOTOPS_DEVICE void load(int64_t slot, int first, bool resumes) {
    for_each_pack(slot, first, [&](Values& held, const float* at, bool is_inside) {
      held = (resumes && is_inside ? P::load(at) : P{}).values();
    });
  }

  HOTOPS_DEVICE void store(int64_t slot, int first) {
    for_each_pack(slot, first, [](const Values& held, float* at, bool is_inside) {
      if (is_inside) P::round(held).store(at);
    });
  }

  HOTOPS_DEVICE KeyScalars scalars_of(const StagedToken& token) const {
    return key_scalars<Columns>([&](int i) { return Columns::pack_of(token.q, i); },
                                [&](int i) { return Columns::pack_of(token.k, i); }, p_.scale);
  }

  // Also stages the rows' outputs.
  template <class T>
  HOTOPS_DEVICE void update(int first, const StagedToken& token, const KeyScalars& scalars) {
    RowInput inputs[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int row = exists(row_of(first, r)) ? row_of(first, r) : 0;
      const int head = grid_.value_size.split(row).quotient;
      inputs[r] = {token.decay[head], token.beta[head], token.v[row]};
    }
    const RowSteps<Rows> steps(held_, token.q, token.k, scalars, inputs);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (first_column() == 0 && exists(row_of(first, r)))
        token.o[row_of(first, r)] = rounded<T>(steps.outputs[r]);
    }
    steps.apply_to(held_, token.k);
  }

 private:
  static constexpr int kStep = kLanes * P::kLength;

  HOTOPS_DEVICE static int first_column() { return Columns::column(0); }
  HOTOPS_DEVICE static int row_of(int first, int r) {
    return first + thread_index() / kLanes * Rows + r;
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
      for (int i = 0; i < Columns::kPacks; ++i)
        body(held_[r].packs[i], own + i * kStep * column_stride, i * kStep < width);
    }
  }

  const DeltaStepProblem& p_;
  const StepGrid& grid_;
  int first_head_;
  Columns held_[Rows];
};

}  // namespace hotops::gpu
