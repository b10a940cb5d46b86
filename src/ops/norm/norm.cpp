#include "ops/norm/kernels.h"

namespace hotops {

Kernel<NormProblem, NormPolicy> norm_kernel("norm");

NormProblem norm_problem(const Tensor& out, const Tensor& x, const Norm& norm, const Tensor& gate,
                         const Tensor& residual) {
  const bool aligned = in_whole_packs(out, x, norm.weight, gate, residual);
  const NormShape shape{{x.dtype, row_count(x), x.size(-1), aligned}, static_cast<bool>(residual)};
  return {shape, out, x, residual, gate, norm};
}

void rms_norm(Context& context, const Tensor& out, const Tensor& x, const Norm& norm,
              const Tensor& gate, const Tensor& residual, const Tensor& scale) {
  Call call("rms_norm", context, x.device);
  call.argument("x", x).floating().rows();
  call.argument("weight", norm.weight).dtype_or_float32(x.dtype).shape({x.size(-1)}).dense();
  call.optional("gate", gate).like(x).rows();
  call.optional("residual", residual).like(x).rows();
  call.optional("scale", scale).floating().shape({1});
  call.require(!gate || !residual, "takes a gate or a residual, not both");
  call.require(!scale || residual, "scale needs a residual");
  call.argument("out", out).like(x).rows().writable({"x", gate ? "gate" : "residual"});
  if (x.elements() == 0) return;
  NormProblem problem = norm_problem(out, x, norm, gate);
  problem.aligned &= in_whole_packs(residual);
  problem.addend = residual;
  problem.sum_scale = scale;
  norm_kernel.run(call, problem);
}

void fused_add_rms_norm(Context& context, const Tensor& x, const Tensor& residual,
                        const Norm& norm) {
  Call call("fused_add_rms_norm", context, x.device);
  call.argument("x", x).floating().rows().writable();
  call.argument("residual", residual).like(x).rows().writable();
  call.argument("weight", norm.weight).dtype_or_float32(x.dtype).shape({x.size(-1)}).dense();
  if (x.elements() > 0) norm_kernel.run(call, norm_problem(x, x, norm, {}, residual));
}

}  // namespace hotops
