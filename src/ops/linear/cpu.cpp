#include "ops/linear/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

void run(Call& call, const LinearProblem& p) {
  const int64_t columns = p.activation == Activation::none ? p.weight_rows : p.weight_rows / 2;
  const Product product{p.dtype, columns, p.depth, p.activation, p.out, p.x, p.residual};
  const auto multiply = are_few(p.rows) ? multiply_few_rows : multiply_many_rows;
  multiply(call, product, {{0, p.rows, p.weights}});
}

HOTOPS_PROVIDE(linear_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
