#include <tuple>

#include "hotops/weight.h"
#include "ops/cache/kernels.h"
#include "ops/matmul/kernels.h"

namespace hotops {

Kernel<PackedProblem, PackedPolicy> packed_product_kernel("packed_product");
Kernel<EmbeddingProblem, RowPolicy> embedding_kernel("embedding");

namespace {

bool are_alike(const WeightView& a, const WeightView& b) {
  return !a.is_plain() && !b.is_plain() && a.layout.encoding == b.layout.encoding &&
         a.layout.group_size == b.layout.group_size;
}

bool have_one_layout(const WeightFormat& a, const WeightFormat& b) {
  const auto key = [](const WeightFormat& format) {
    return std::tuple(format.encoding, format.group_size, format.scale_dtype, format.offsets,
                      format.super_group_size, format.super_dtype);
  };
  return key(a) == key(b);
}

// What both of Hopper's kernels need. A run of gates must not reach from one weight into the next.
bool suits_boxes(const PackedProblem& p) {
  const bool has_whole_halves = p.parts == 1 || (p.parts == 2 && p.views[0].rows == p.columns());
  return p.needs.streamable && size_of(p.dtype) == 2 && (!p.gated || has_whole_halves) &&
         p.depth > 0 && p.depth % Sm90PackedTile::kDepth == 0 && p.weight_rows <= 1 << 20 &&
         std::all_of(p.views, p.views + p.parts, [&](const WeightView& view) {
           return view.rows > 0 && are_alike(view, p.views[0]);
         });
}

void dequantise(Call& call, const Tensor& out, const Tensor& ids, const WeightView& weight,
                int64_t first_row) {
  const RowShape shape{out.dtype, out.size(0), weight.layout.segments, in_whole_packs(out)};
  embedding_kernel.run(call, {shape, out, ids, weight.slab(0, first_row), weight.layout,
                              weight.rows - first_row, out.size(1)});
}

}  // namespace

PackedProblem packed_problem(const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                             const std::vector<Tensor>& biases, Activation activation,
                             const Tensor& residual) {
  PackedProblem p{{x.dtype, out.size(0), 0, 0, x.size(1)}, out, x, residual, x.size(0)};
  p.activation = activation;
  p.gated = activation != Activation::none;
  p.biased = !biases.empty();
  p.int8_activations = weights[0].format.int8_activations;
  p.fp8_activations = true;
  p.needs.streamable = p.aligned_x = in_whole_packs(x);
  for (size_t i = 0; i < weights.size(); ++i) {
    p.views[i] = WeightView(weights[i]);
    p.weights.parts[i] = {weights[i].data, p.biased ? biases[i].data : nullptr,
                          weights[i].stride(-2), p.weight_rows};
    p.needs.include(weights[i], p.views[i]);
    p.has_one_layout &=
        is_packed(weights[i]) && have_one_layout(weights[i].format, weights[0].format);
    p.needs.align_to(p.weight_rows);
    p.weight_rows += p.views[i].rows;
    p.fp8_activations &=
        weights[i].format.fp8_activations &&
        p.views[i].layout.group_size >= lesser(2 * Sm90PackedTile::kDepth, p.depth);
  }
  p.needs.streamable &= p.weight_rows <= kMaxDepth;
  if (p.gated) p.needs.align_to(p.columns());
  const bool adds_in_place = !residual || residual.data == out.data;
  const bool suits_tiles = p.gated ? activation == Activation::silu
                                   : p.needs.row_alignment >= Sm90PackedTile::kWeightRows / 2;
  p.parts = static_cast<uint8_t>(weights.size());
  p.mappable = suits_boxes(p) && in_whole_packs(out) && adds_in_place && suits_tiles;
  p.suits_splits = suits_boxes(p) && x.stride(0) >= p.depth;
  return p;
}

void expand_rows(Call& call, const Tensor& out, const Tensor& weight, int64_t first_row) {
  dequantise(call, out, {}, WeightView(weight), first_row);
}

void expand_experts(Call& call, const Tensor& out, const Tensor& ids, WeightView weights,
                    int experts) {
  weights.rows = experts * round_up(weights.rows, kSlabRows);
  dequantise(call, out, ids, weights, 0);
}

void embedding(Context& context, const Tensor& out, const Tensor& ids, const Tensor& weight) {
  Call call("embedding", context, ids.device);
  call.argument("ids", ids).integer().shape({kAnySize});
  const Argument table = call.argument("weight", weight).shape({kAnySize, kAnySize}).dense();
  if (!is_packed(weight)) table.floating();
  const int64_t tokens = ids.size(0);
  const int64_t depth = weight.size(1);
  const Argument result = call.argument("out", out).floating().shape({tokens, depth}).dense();
  if (!is_packed(weight)) result.dtype(weight.dtype);
  result.writable();
  call.require_indices("ids", ids, 0, weight.size(0));
  if (out.elements() == 0) return;

  if (!is_packed(weight)) return gather_rows(call, out, weight, ids);
  dequantise(call, out, ids, WeightView(weight), 0);
}

}  // namespace hotops
