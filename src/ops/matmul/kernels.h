// The kernels that read packed weights.
#pragma once

#include "core/row_policy.h"
#include "ops/linear/kernels.h"
#include "ops/matmul/policy.h"

namespace hotops {

// As LinearProblem or, with experts, as GroupGemmProblem.
struct PackedProblem : PackedShape {
  View<1> out, x, residual;  // [rows], then dense
  int64_t x_rows = 0;
  StackedWeights weights;
  WeightView views[StackedWeights::kMaxParts];  // on a GPU, some may be plain
  bool has_one_layout = true;                   // and none is plain
  bool aligned_x = false;
  bool biased = false;
  Activation activation = Activation::none;
  View<1> expert_sizes;
  const int32_t* gather = nullptr;
  int topk = 1;
  NormFactor norm;   // if `normed`
  View<1> norm_out;  // optional, and only if `normed`

  HOTOPS_INLINE int part_of(int64_t row) const {
    int part = 0;
    for (int i = 1; i < StackedWeights::kMaxParts; ++i) part += row >= weights.parts[i].first_row;
    return part;
  }
};

// The shape's width counts segments. An id outside the weight gives NaN. Without ids, the rows
// are taken in order.
struct EmbeddingProblem : RowShape {
  View<1> out, ids;
  const void* weight = nullptr;
  SlabLayout layout;
  int64_t weight_rows = 0;
  int64_t depth = 0;

  HOTOPS_INLINE void read_segment(int64_t token, int segment,
                                  float (&values)[kSegmentColumns]) const {
    const int64_t id = ids ? ids.integer(token) : token;
    if (id >= 0 && id < weight_rows)
      return PackedRow(weight, layout, id).dequantise(segment, values);
    for (float& value : values) value = __builtin_nanf("");
  }
};

extern Kernel<PackedProblem, PackedPolicy> packed_product_kernel;
extern Kernel<EmbeddingProblem, RowPolicy> embedding_kernel;

namespace gpu {
void run_lone_row(Call& call, const PackedProblem& p, const SlabPolicy& policy);
void run_split(Call& call, const PackedProblem& p, const ProductPolicy& policy);
}  // namespace gpu

// For arguments that are checked already.
PackedProblem packed_problem(const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                             const std::vector<Tensor>& biases, Activation activation,
                             const Tensor& residual = {});

// Fills `out` with as many rows of a packed matrix, from the slab at `first_row` on.
void expand_rows(Call& call, const Tensor& out, const Tensor& weight, int64_t first_row);

// The same for the rows that `ids` name. They count on through the experts, in whole slabs.
void expand_experts(Call& call, const Tensor& out, const Tensor& ids, WeightView weights,
                    int experts);

}  // namespace hotops
