#include "ops/screen/screen.h"

#include "ops/linear/kernels.h"
#include "ops/screen/kernels.h"

namespace hotops {

Kernel<FillProblem, FillPolicy> fill_screen_kernel("fill_screen");
Kernel<ScreenProblem, ScreenPolicy> screen_kernel("screen");

namespace {

void check_screen(const Call& call, const Screen& screen, const Tensor& weight, bool is_written) {
  constexpr int64_t kMaxSize = 1 << 24;
  call.require(call.on_gpu(), "weight is on the CPU, needs a GPU");
  call.argument("weight", weight)
      .dtype_in({DType::bfloat16, DType::float16})
      .shape({kAnySize, kAnySize})
      .dense();
  const int64_t vocabulary = weight.size(0), depth = weight.size(1);
  const Argument codes =
      call.argument("codes", screen.codes).dtype(DType::int8).shape({vocabulary, depth}).dense();
  const Argument spans =
      call.argument("spans", screen.spans).dtype(DType::float32).shape({vocabulary, 2}).dense();
  call.require(weight.elements() > 0 && greater(vocabulary, depth) <= kMaxSize, "weight is ",
               vocabulary, " x ", depth, ", needs sizes of 1 to ", kMaxSize);
  call.require(depth % ScreenPolicy::kStepColumns == 0 && in_whole_packs(weight, screen.codes),
               "weight and codes need aligned rows of a multiple of ", ScreenPolicy::kStepColumns,
               " columns");
  if (is_written) {
    codes.writable();
    spans.writable();
  }
}

}  // namespace

void fill_screen(Context& context, const Screen& screen, const Tensor& weight) {
  Call call("fill_screen", context, weight.device);
  check_screen(call, screen, weight, /*is_written=*/true);
  const FillShape shape{weight.dtype, weight.size(0), static_cast<int>(weight.size(1))};
  fill_screen_kernel.run(call, {shape, screen.codes, screen.spans, weight});
}

void screened_linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                     const Screen& screen, int64_t top_k, bool whole) {
  Call call("screened_linear", context, x.device);
  check_screen(call, screen, weight, /*is_written=*/false);
  call.argument("x", x).dtype(weight.dtype).shape({kAnySize, weight.size(1)}).dense();
  call.argument("out", out).dtype(x.dtype).shape({x.size(0), weight.size(0)}).dense().writable();
  call.require(top_k >= 1, "top_k is ", top_k, ", needs at least 1");
  if (x.size(0) == 0) return;

  ScreenShape shape{{x.dtype, x.size(0), weight.size(0), weight.size(1)}};
  shape.aligned = shape.mappable = in_whole_packs(x);
  shape.top_k = static_cast<int>(lesser(top_k, weight.size(0)));
  ScreenProblem problem{shape, out, out, x, weight, screen.codes, screen.spans};
  const bool fits = !screen_kernel.fitting(call, problem).empty();
  if (whole || !fits) run_linear(call, out, x, {weight});
  if (!fits) return;
  if (whole) problem.bounds = call.scratch(x.dtype, {out.size(0), out.size(1)});
  screen_kernel.run(call, problem);
}

}  // namespace hotops
