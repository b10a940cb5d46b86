// The experts' products, and the weighted sum of their results.
#include "cpu/threads.h"
#include "ops/linear/cpu.h"
#include "ops/moe/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

void multiply_groups(Call& call, const GroupGemmProblem& p) {
  std::vector<RowGroup> groups;
  const int64_t expert_bytes = p.weights.stride[0] * size_of(p.dtype);
  for (int64_t expert = 0, first_row = 0; expert < p.experts; ++expert) {
    const int64_t rows = p.expert_sizes.integer(expert);
    if (rows == 0) continue;
    RowGroup& group = groups.emplace_back(RowGroup{first_row, rows});
    const char* weights = static_cast<const char*>(p.weights.data) + expert * expert_bytes;
    group.weights.parts[0] = {weights, nullptr, p.weights.stride[1], 0};
    first_row += rows;
  }
  const Activation activation = p.gated ? Activation::silu : Activation::none;
  const Product product{p.dtype, p.columns, p.depth, activation, p.out, p.x, {}, p.gather, p.topk};
  multiply_rows(call, product, groups);
}

constexpr int kCombinedColumns = 1024;

template <class T>
void combine_columns(const CombineProblem& p, int64_t token, int64_t first) {
  const int64_t columns = lesser(p.width - first, kCombinedColumns);
  float sums[kCombinedColumns];
  std::fill_n(sums, round_up(columns, kLanes), 0.F);
  for (int k = 0; k < p.topk; ++k) {
    const int64_t row = p.src_dst.integer(token * p.topk + k);
    if (row < 0) continue;
    const T* y = p.y.at<T>(row) + first;
    const float weight = p.weights.load(token, k);
    for_each_vector(columns, [&](int64_t i, auto count) {
      store(sums + i, load(sums + i) + weight * load(y + i, count));
    });
  }
  const float gate = p.shared && p.shared_logits ? hotops::sigmoid(p.shared_logits.load(token)) : 1;
  for_each_vector(columns, [&](int64_t i, auto count) {
    Floats sum = p.scale * load(sums + i);
    if (p.shared) sum += gate * load(p.shared.at<T>(token) + first + i, count);
    if (p.residual) sum += load(p.residual.at<T>(token) + first + i, count);
    store(p.out.at<T>(token) + first + i, sum, count);
  });
}

void run_combine(Call& call, const CombineProblem& p) {
  share_evenly(call, p.rows, p.rows * p.width * (p.topk + 1), [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t first = 0; first < p.width; first += kCombinedColumns) {
          combine_columns<decltype(type)>(p, token, first);
        }
      }
    });
  });
}

HOTOPS_PROVIDE(group_gemm_kernel, CpuIsa::HOTOPS_ISA, multiply_groups);
HOTOPS_PROVIDE(combine_kernel, CpuIsa::HOTOPS_ISA, run_combine);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
