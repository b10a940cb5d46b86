#include "ops/linear/cpu.h"

#include "core/invariance.h"

namespace hotops::HOTOPS_ISA {
namespace {

void run(Call& call, const LinearProblem& p) {
  const int64_t columns = p.activation == Activation::none ? p.weight_rows : p.weight_rows / 2;
  const Product product{p.dtype, columns, p.depth, p.activation, p.out, p.x, p.residual};
  multiply_rows(call, product, {{0, p.rows, p.weights}});
}

HOTOPS_PROVIDE(linear_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace

void multiply_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups) {
  const bool invariant = is_batch_invariant();
  std::vector<RowGroup> few;
  std::vector<RowGroup> many;
  for (const auto& [first, rows, weights] : groups) {
    if (!invariant) (are_few(rows) ? few : many).push_back({first, rows, weights});
    for (int64_t done = 0; invariant && done < rows; done += kFewRows)
      few.push_back({first + done, lesser(rows - done, kFewRows), weights});
  }
  if (!few.empty()) multiply_few_rows(call, product, few);
  if (!many.empty()) multiply_many_rows(call, product, many);
}

}  // namespace hotops::HOTOPS_ISA
