#pragma once

#include "hotops/linear.h"
#include "ops/linear/policy.h"
#include "ops/norm/kernels.h"

namespace hotops {

// Several matrices seen as one, each where it lies.
struct StackedWeights {
  static constexpr int kMaxParts = 4;

  struct Part {
    const void* weight = nullptr;
    const void* bias = nullptr;  // dense; optional
    int64_t stride = 0;
    int64_t first_row = INT64_MAX;
  };
  Part parts[kMaxParts];

  HOTOPS_INLINE Part part_of(int64_t row) const {
    Part found = parts[0];
    for (int i = 1; i < kMaxParts; ++i) {
      if (row >= parts[i].first_row) found = parts[i];
    }
    return found;
  }

  template <class T>
  HOTOPS_INLINE const T* row(int64_t index) const {
    const Part part = part_of(index);
    return static_cast<const T*>(part.weight) + (index - part.first_row) * part.stride;
  }

  template <class T>
  HOTOPS_INLINE float bias(int64_t index) const {
    const Part part = part_of(index);
    if (part.bias == nullptr) return 0;
    return to_float(static_cast<const T*>(part.bias)[index - part.first_row]);
  }
};

struct LinearProblem : LinearShape {
  View<1> out, x;  // [rows], then dense, as residual and norm_out are; out may be float32
  StackedWeights weights;
  bool biased = false;
  Activation activation = Activation::none;  // column n is f(row n) * (row n + weight_rows / 2)
  View<1> residual;                          // optional; may be out
  NormFactor norm;                           // if `normed`; the normalised x is rounded
  View<1> norm_out;                          // optional, and only if `normed`
  bool settled = false;                      // all weights may be read before the wait
  bool ends_op = false;                      // as in LinearUse

  int64_t rows_of_part(int i) const {
    return (i + 1 < parts ? weights.parts[i + 1].first_row : weight_rows) -
           weights.parts[i].first_row;
  }
};

// On the CPU it takes any number of rows, and is never `normed`.
extern Kernel<LinearProblem, ProductPolicy> linear_kernel;

namespace gpu {
void run_by_columns(Call& call, const LinearProblem& problem, const ProductPolicy& policy);
void run_ring(Call& call, const LinearProblem& problem, const ProductPolicy& policy);
void run_turned(Call& call, const LinearProblem& problem, const ProductPolicy& policy);
}  // namespace gpu

// For plain matrices that are checked already. It leaves the norm to the caller.
LinearProblem linear_problem(const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                             const std::vector<Tensor>& biases, const LinearFusions& fusions);

// What a product is to the op that runs it.
struct LinearUse {
  bool unsplit = false;  // as in LinearShape
  bool ends_op = false;  // so no kernel counts on this one's wait, and the next may start early
};

// fused_linear for matrices that are checked already.
void run_linear(Call& call, const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                const std::vector<Tensor>& biases = {}, const LinearFusions& fusions = {},
                LinearUse use = {});

}  // namespace hotops
