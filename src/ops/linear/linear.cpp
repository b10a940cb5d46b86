#include "core/lookahead.h"
#include "ops/activation/kernels.h"
#include "ops/linear/kernels.h"
#include "ops/linear/method.h"
#include "ops/linear/ring_policy.h"
#include "ops/linear/sm90_policy.h"
#include "ops/matmul/kernels.h"

namespace hotops {

Kernel<LinearProblem, ProductPolicy> linear_kernel("linear");

namespace {

// Its leading axes must merge into one.
Tensor as_matrix(const Tensor& tensor) {
  if (!tensor) return {};
  Tensor matrix =
      Tensor::dense(tensor.data, tensor.dtype, tensor.device, {row_count(tensor), tensor.size(-1)});
  if (matrix.size(0) > 1) matrix.strides[0] = Rows(tensor).stride[0];
  return matrix;
}

LinearMethod method_of(const Call& call, const LinearShape& product, bool normed, bool widens) {
  LinearMethodShape shape{product};
  shape.normed = normed;
  shape.has_blas = call.has_blas() && !widens;
  auto methods =
      call.on_gpu() ? candidates(call.hardware(), shape) : candidates(call.cpu_isa(), shape);
  // A table from before Hopper's kernels took the norm shows its choice of a separate one by the
  // product that it tuned.
  if (call.on_gpu() && !call.winners().empty() && normed && shape.rows > 1 &&
      (ring_policy(call.hardware(), shape) || turned_tile_takes_norm(call.hardware(), shape)) &&
      call.winners().count("linear " + product.describe()) > 0) {
    std::stable_partition(methods.begin(), methods.end(),
                          [](const auto& x) { return x.kind == LinearMethod::kernel; });
  }
  return select_among(call, "linear_method", shape, methods).kind;
}

// Hopper's copy engine takes matrices whose rows lie apart, and counts them in 32 bits. A tile of
// gates must not reach from one tensor into the next.
bool is_mappable(const Tensor& x, const std::vector<Tensor>& weights, bool gated) {
  const auto has_map = [](const Tensor& matrix) {
    return matrix.elements() > 0 && matrix.size(0) <= INT32_MAX / (2 * StackedWeights::kMaxParts) &&
           (matrix.size(0) == 1 || matrix.stride(0) >= matrix.size(1));
  };
  const bool has_whole_halves = weights.size() <= 2 && weights[0].size(0) == weights.back().size(0);
  return has_map(x) && std::all_of(weights.begin(), weights.end(), has_map) &&
         (!gated || has_whole_halves);
}

// A packed weight is expanded for the BLAS, this many elements at a time.
constexpr int64_t kMostExpanded = 1 << 25;

void run_on_blas(Call& call, const LinearShape& shape, const Tensor& out, const Tensor& x,
                 const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                 Activation activation, const Tensor& residual) {
  if (call.inspected()) {
    LaunchRecord record{"", "linear", "blas", shape.describe()};
    record.launch.why = "bound by arithmetic";
    call.report(std::move(record));
  }
  const bool gated = activation != Activation::none;
  const Tensor product = gated ? call.scratch(x.dtype, {shape.rows, shape.weight_rows}) : out;
  const int64_t most_rows = round_up(ceil_div(kMostExpanded, greater(shape.depth, 1)), 256);
  Tensor expanded;
  int64_t column = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& weight = weights[i];
    for (int64_t row = 0, count = 0; row < weight.size(0); row += count, column += count) {
      count = is_packed(weight) ? lesser(weight.size(0) - row, most_rows) : weight.size(0);
      Tensor plain = weight;
      if (is_packed(weight)) {
        if (!expanded)
          expanded = call.scratch(x.dtype, {lesser(shape.weight_rows, most_rows), shape.depth});
        plain = expanded.slice(0, 0, count);
        expand_rows(call, plain, weight, row);
      }
      if (call.plans_only()) continue;
      call.context().blas_linear(product.slice(1, column, count), x, plain,
                                 biases.empty() ? Tensor{} : biases[i].slice(0, row, count),
                                 residual ? residual.slice(1, column, count) : residual);
    }
  }
  if (gated) activation_kernel.run(call, activation_problem(out, product, activation));
}

Tensor run_norm(Call& call, const Tensor& x, const LinearFusions& fusions, const Tensor& probe = {},
                const Tensor& probed = {}) {
  const Tensor normed =
      fusions.norm_out ? fusions.norm_out : call.scratch(x.dtype, {x.size(0), x.size(1)});
  NormProblem problem = norm_problem(normed, x, fusions.norm);
  problem.aligned &= in_whole_packs(probe);
  problem.probe = probe;
  problem.probed = probed;
  norm_kernel.run(call, problem);
  return normed;
}

// A last weight of one row, such as a shared expert's gate, would cost a prompt one more pass over
// x. So the norm's kernel multiplies it.
bool suits_a_probe(const Call& call, const Tensor& out, const Tensor& x,
                   const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                   const LinearFusions& fusions) {
  return call.on_gpu() && !call.hardware().batch_invariant && x.size(0) > 512 &&
         weights.size() > 1 && weights.back().size(0) == 1 && biases.empty() && !fusions.residual &&
         fusions.activation == Activation::none && out.dtype == x.dtype;
}

void run_with_probe(Call& call, const Tensor& out, const Tensor& x,
                    const std::vector<Tensor>& weights, const LinearFusions& fusions) {
  const int64_t columns = out.size(1) - 1;
  const Tensor normed = run_norm(call, x, fusions, weights.back(), out.select(1, columns));
  run_linear(call, out.slice(1, 0, columns), normed, {weights.begin(), weights.end() - 1});
}

// For weights that share a kernel.
void run_packed(Call& call, const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                const std::vector<Tensor>& biases, const LinearFusions& fusions) {
  const auto problem_of = [&](const Tensor& input) {
    return packed_problem(out, input, weights, biases, fusions.activation, fusions.residual);
  };
  PackedProblem problem = problem_of(x);
  LinearMethod method = LinearMethod::kernel;
  if (call.on_gpu()) {
    PackedMethodShape shape{problem, call.has_blas()};
    shape.normed = fusions.norm.weight && in_whole_packs(fusions.norm.weight, fusions.norm_out);
    method = select_method(call, "packed_method", shape);
  }
  Tensor input = x;
  if (method == LinearMethod::fused_norm) {
    problem.normed = true;
    problem.norm = fusions.norm;
    problem.norm_out = fusions.norm_out;
    problem.needs.suits_lone_rows &= fusions.norm.weight.dtype == x.dtype;
  } else if (fusions.norm.weight) {
    input = run_norm(call, x, fusions);
    problem = problem_of(input);
  }
  if (method != LinearMethod::blas) return packed_product_kernel.run(call, problem);
  run_on_blas(call, {x.dtype, problem.rows, problem.weight_rows, problem.depth}, out, input,
              weights, biases, fusions.activation, fusions.residual);
}

// Neighbours must be alike in how they take x. A GPU's tiles begin at whole slabs, and for one
// row its tensor cores take plain weights along, which saves the norm's launch too.
bool share_a_kernel(const Call& call, int64_t rows, const Tensor& first, const Tensor& second) {
  if (first.format.int8_activations != second.format.int8_activations) return false;
  if (!call.on_gpu() || (!is_packed(first) && !is_packed(second)))
    return first.dtype == second.dtype;
  const bool may_mix =
      call.hardware().tier > GpuTier::portable && rows == 1 && !call.hardware().batch_invariant;
  return first.size(0) % kSlabRows == 0 && (first.dtype == second.dtype || may_mix);
}

// The columns of `out` that belong to the weights from `first` up to `last`.
void run_columns(Call& call, const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                 const std::vector<Tensor>& biases, int first, int last, LinearFusions fusions) {
  const auto own = [&](const std::vector<Tensor>& all) {
    return all.empty() ? all : std::vector(all.begin() + first, all.begin() + last);
  };
  int64_t column = 0, count = 0;
  for (int i = 0; i < last; ++i) (i < first ? column : count) += weights[i].size(0);
  if (fusions.residual) fusions.residual = fusions.residual.slice(1, column, count);
  run_linear(call, out.slice(1, column, count), x, own(weights), own(biases), fusions);
}

// Each run of weights that share a kernel fills its own columns.
void run_with_packed(Call& call, const Tensor& out, const Tensor& raw,
                     const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                     const LinearFusions& whole) {
  const auto parts = static_cast<int>(weights.size());
  const auto end_of_run = [&](int first) {
    int last = first + 1;
    while (last < parts && share_a_kernel(call, raw.size(0), weights[last - 1], weights[last]))
      ++last;
    return last;
  };
  if (end_of_run(0) == parts) return run_packed(call, out, raw, weights, biases, whole);

  const Activation activation = whole.activation;
  const bool gated = activation != Activation::none;
  const Tensor product = gated ? call.scratch(raw.dtype, {out.size(0), 2 * out.size(1)}) : out;
  Tensor x = raw;
  LinearFusions fusions = whole;
  fusions.activation = Activation::none;
  if (whole.norm.weight && !whole.norm_out)
    fusions.norm_out = call.scratch(raw.dtype, {raw.size(0), raw.size(1)});
  // Packed weights come second, since they are on their way while the plain ones are multiplied.
  for (const bool packed : {false, true}) {
    for (int first = 0; first < parts; first = end_of_run(first)) {
      if (is_packed(weights[first]) != packed) continue;
      run_columns(call, product, x, weights, biases, first, end_of_run(first), fusions);
      // The first product has applied the norm for the others too.
      if (fusions.norm.weight) x = fusions.norm_out;
      fusions.norm = {};
      fusions.norm_out = {};
    }
  }
  if (gated) activation_kernel.run(call, activation_problem(out, product, activation));
}

// Kernels take matrices. Where leading axes do not merge, the shortest of them is walked here.
void run_on_matrices(Call& call, const Tensor& out, const Tensor& x,
                     const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                     LinearFusions fusions) {
  const Tensor residual = fusions.residual;
  const Tensor norm_out = fusions.norm_out;
  if (Rows(out).axes * Rows(x).axes * Rows(residual).axes * Rows(norm_out).axes == 1) {
    fusions.residual = as_matrix(residual);
    fusions.norm_out = as_matrix(norm_out);
    return run_linear(call, as_matrix(out), as_matrix(x), weights, biases, fusions,
                      {/*unsplit=*/false, /*ends_op=*/true});
  }
  const int axis = static_cast<int>(
      std::min_element(x.sizes.begin(), x.sizes.begin() + x.rank - 1) - x.sizes.begin());
  for (int64_t i = 0; i < x.size(axis); ++i) {
    if (residual) fusions.residual = residual.select(axis, i);
    if (norm_out) fusions.norm_out = norm_out.select(axis, i);
    run_on_matrices(call, out.select(axis, i), x.select(axis, i), weights, biases, fusions);
  }
}

void check_and_run(Call call, const Tensor& out, const Tensor& x,
                   const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                   const LinearFusions& fusions, bool may_widen) {
  const Argument input = call.argument("x", x).floating().rows();
  if (x.size(-1) > kMaxDepth) input.refuse(text("width ", x.size(-1)), "at most 2^30");
  call.require(!weights.empty() && weights.size() <= StackedWeights::kMaxParts, "weights has ",
               weights.size(), " tensors, needs 1 to ", StackedWeights::kMaxParts);
  call.require(biases.empty() || biases.size() == weights.size(), "biases has ", biases.size(),
               " tensors, needs none or ", weights.size());
  int64_t weight_rows = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    call.argument("weight", weights[i])
        .dtype_or_packed(x.dtype)
        .shape({kAnySize, x.size(-1)})
        .dense();
    if (!biases.empty())
      call.argument("bias", biases[i]).dtype(x.dtype).shape({weights[i].size(0)}).dense();
    weight_rows += weights[i].size(0);
  }
  const bool gated = fusions.activation != Activation::none;
  call.require(!gated || weight_rows % 2 == 0, "weights has ", weight_rows,
               " rows, needs an even number for an activation");
  call.require(!gated || !fusions.residual, "takes an activation or a residual, not both");
  call.require(!fusions.norm_out || fusions.norm.weight, "norm_out needs a norm_weight");
  Tensor result = x.slice(-1, 0, gated ? weight_rows / 2 : weight_rows);
  if (may_widen && out.dtype == DType::float32 && !gated && !fusions.residual &&
      std::none_of(weights.begin(), weights.end(), is_packed)) {
    result.dtype = DType::float32;
  }
  call.argument("out", out).like(result).rows().writable({"residual"});
  call.optional("residual", fusions.residual).like(result).rows();
  call.optional("norm_weight", fusions.norm.weight)
      .dtype_or_float32(x.dtype)
      .shape({x.size(-1)})
      .dense();
  call.optional("norm_out", fusions.norm_out).like(x).rows().writable();
  claim_lookahead(call, weights);
  run_on_matrices(call, out, x, weights, biases, fusions);
}

}  // namespace

LinearProblem linear_problem(const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                             const std::vector<Tensor>& biases, const LinearFusions& fusions) {
  LinearProblem problem;
  problem.dtype = x.dtype;
  problem.rows = x.size(0);
  problem.depth = x.size(-1);
  problem.biased = !biases.empty();
  problem.gated = fusions.activation != Activation::none;
  // Hopper's kernel writes no float32 from 16 bits.
  problem.mappable = out.dtype == x.dtype && is_mappable(x, weights, problem.gated);
  problem.parts = static_cast<uint8_t>(weights.size());
  problem.wide_norm = fusions.norm.weight && fusions.norm.weight.dtype != x.dtype;
  const float offset = fusions.norm.weight_offset;
  problem.needs_whole_norm = fusions.norm_out || (offset != 0 && offset != 1);
  problem.aligned = in_whole_packs(x, fusions.norm.weight, fusions.norm_out);
  for (size_t i = 0; i < weights.size(); ++i) {
    problem.weights.parts[i] = {weights[i].data, biases.empty() ? nullptr : biases[i].data,
                                weights[i].stride(0), problem.weight_rows};
    problem.weight_rows += weights[i].size(0);
    problem.aligned &= in_whole_packs(weights[i]);
  }
  problem.out = out;
  problem.x = x;
  problem.activation = fusions.activation;
  problem.residual = fusions.residual;
  return problem;
}

void run_linear(Call& call, const Tensor& out, const Tensor& x, const std::vector<Tensor>& weights,
                const std::vector<Tensor>& biases, const LinearFusions& fusions, LinearUse use) {
  const bool normed = fusions.norm.weight && x.elements() > 0;
  if (std::any_of(weights.begin(), weights.end(), is_packed)) {
    if (out.elements() > 0) return run_with_packed(call, out, x, weights, biases, fusions);
    if (normed) run_norm(call, x, fusions);
    return;
  }

  if (normed && suits_a_probe(call, out, x, weights, biases, fusions))
    return run_with_probe(call, out, x, weights, fusions);

  LinearProblem problem = linear_problem(out, x, weights, biases, fusions);
  problem.unsplit = use.unsplit;
  problem.ends_op = use.ends_op;
  const LinearMethod method = out.elements() > 0
                                  ? method_of(call, problem, normed, out.dtype != x.dtype)
                                  : LinearMethod::kernel;
  Tensor input = x;
  if (normed) {
    problem.normed = method == LinearMethod::fused_norm;
    if (problem.normed) {
      problem.norm = fusions.norm;
      problem.norm_out = fusions.norm_out;
    } else {
      input = run_norm(call, x, fusions);
    }
  }
  if (out.elements() == 0) return;

  if (method == LinearMethod::blas) {
    return run_on_blas(call, problem, out, input, weights, biases, fusions.activation,
                       fusions.residual);
  }
  problem.x = input;
  problem.settled =
      call.is_settled(weights) && (!problem.normed || call.is_settled({fusions.norm.weight}));
  linear_kernel.run(call, problem);
}

void linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
            const Tensor& bias) {
  check_and_run({"linear", context, x.device}, out, x, {weight},
                bias ? std::vector{bias} : std::vector<Tensor>{}, {}, /*may_widen=*/false);
}

void fused_linear(Context& context, const Tensor& out, const Tensor& x,
                  const std::vector<Tensor>& weights, const std::vector<Tensor>& biases,
                  const LinearFusions& fusions) {
  check_and_run({"fused_linear", context, x.device}, out, x, weights, biases, fusions,
                /*may_widen=*/true);
}

}  // namespace hotops
