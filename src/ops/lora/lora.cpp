#include "ops/lora/kernels.h"

namespace hotops {

Kernel<LoraProblem, LoraPolicy> lora_kernel("lora");

namespace {

void check_slices(const Call& call, const std::vector<LoraSlice>& slices, const Tensor& x,
                  const Tensor& y) {
  call.require(!slices.empty() && slices.size() <= LoraProblem::kMaxSlices, "lora_a has ",
               slices.size(), " tensors, needs 1 to ", LoraProblem::kMaxSlices);
  const Tensor& first = slices[0].a;
  call.argument("lora_a", first).dtype_or_float32(x.dtype).shape({kAnySize, kAnySize, kAnySize});
  int64_t end = 0;
  for (const LoraSlice& slice : slices) {
    const Argument a = call.argument("lora_a", slice.a);
    a.shape({first.size(0), kAnySize, x.size(1)}).dense();
    const int64_t rank = slice.a.size(1);
    if (rank < 1 || rank > LoraProblem::kMaxRank)
      a.refuse(text("rank ", rank), text("1 to ", LoraProblem::kMaxRank));
    a.dtype(first.dtype);
    call.argument("lora_b", slice.b)
        .dtype(first.dtype)
        .shape({first.size(0), kAnySize, rank})
        .dense();
    call.require(slice.start >= end, "starts has ", slice.start, ", needs at least ", end,
                 ", since slices are in order and do not overlap");
    call.require(slice.start <= y.size(1) - slice.b.size(1), "lora_b has ", slice.b.size(1),
                 " columns from ", slice.start, " on, but y has ", y.size(1));
    end = slice.start + slice.b.size(1);
  }
}

}  // namespace

void lora(Context& context, const Tensor& out, const Tensor& x, const Tensor& y,
          const std::vector<LoraSlice>& slices, const Tensor& indices, Activation activation) {
  Call call("lora", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize}).dense();
  const int64_t tokens = x.size(0);
  const Argument base = call.argument("y", y).dtype(x.dtype).shape({tokens, kAnySize}).dense();
  const bool is_gated = activation != Activation::none;
  if (is_gated && y.size(1) % 2 != 0)
    base.refuse(text("width ", y.size(1)), "an even one for an activation");
  check_slices(call, slices, x, y);
  call.optional("indices", indices).integer().shape({tokens});
  const int64_t width = is_gated ? y.size(1) / 2 : y.size(1);
  call.argument("out", out).dtype(x.dtype).shape({tokens, width}).dense().writable({"y"});
  const int64_t adapters = slices[0].a.size(0);
  call.require(indices || adapters > 0, "lora_a has no adapters, needs one without indices");
  if (out.elements() == 0) return;
  if (indices) call.require_indices("indices", indices, INT64_MIN, adapters);

  LoraProblem p;
  p.dtype = x.dtype;
  p.weight_dtype = slices[0].a.dtype;
  p.tokens = tokens;
  p.depth = x.size(1);
  p.width = width;
  p.is_mixed = static_cast<bool>(indices);
  p.aligned_a = in_whole_packs(x);
  p.aligned_b = true;
  p.out = out;
  p.x = x;
  p.y = y;
  p.indices = indices;
  p.adapters = adapters;
  p.activation = activation;
  for (const LoraSlice& slice : slices) {
    const int rank = static_cast<int>(slice.a.size(1));
    p.parts[p.slices++] = {slice.a, slice.b, slice.start, slice.b.size(1),
                           rank,    p.ranks, slice.scale};
    p.ranks += static_cast<int>(round_up(rank, LoraShape::kRankStep));
    p.aligned_a = p.aligned_a && in_whole_packs(slice.a);
    p.aligned_b = p.aligned_b && in_whole_packs(slice.b);
  }
  lora_kernel.run(call, p);
}

}  // namespace hotops
