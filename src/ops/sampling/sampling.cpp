#include "ops/sampling/kernels.h"

namespace hotops {

Kernel<SampleProblem, SamplePolicy> sample_kernel("sample");

void sample(Context& context, const Tensor& ids, const Tensor& logits, const Tensor& seeds,
            const Tensor& offsets, const SamplingOptions& options) {
  constexpr int64_t kMaxVocabulary = 1 << 24;
  Call call("sample", context, logits.device);
  const Argument scores =
      call.argument("logits", logits).floating().shape({kAnySize, kAnySize}).dense();
  const int64_t rows = logits.size(0);
  const int64_t vocabulary = logits.size(1);
  if (vocabulary < 1 || vocabulary > kMaxVocabulary) {
    scores.refuse(text("width ", vocabulary), text("1 to ", kMaxVocabulary));
  }
  call.argument("seeds", seeds).integer().shape({rows});
  call.argument("offsets", offsets).integer().shape({rows});
  call.argument("ids", ids).dtype(DType::int64).shape({rows}).writable();
  const auto checked = [&](const char* name, const PerRow& option, bool is_share) -> RowOption {
    call.optional(name, option.rows).floating().shape({rows});
    call.require(option.rows || (option.number >= 0 && (!is_share || option.number <= 1)), name,
                 " is ", option.number, is_share ? ", needs 0 to 1" : ", needs at least 0");
    return {static_cast<float>(option.number), option.rows};
  };
  const PerRow& top_k = options.top_k;
  call.optional("top_k", top_k.rows).integer().shape({rows});
  call.require(top_k.rows || top_k.number >= 0, "top_k is ", top_k.number, ", needs at least 0");

  const SampleProblem problem{
      {logits.dtype, rows, static_cast<int>(vocabulary), in_whole_packs(logits)},
      ids,
      logits,
      seeds,
      offsets,
      checked("temperature", options.temperature, false),
      checked("top_p", options.top_p, true),
      checked("min_p", options.min_p, true),
      static_cast<int64_t>(lesser(top_k.number, vocabulary)),
      top_k.rows};
  if (rows > 0) sample_kernel.run(call, problem);
}

}  // namespace hotops
