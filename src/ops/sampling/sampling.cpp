#include "ops/sampling/kernels.h"

namespace hotops {

Kernel<SampleProblem, SamplePolicy> sample_kernel("sample");
Kernel<RescoreProblem, RescorePolicy> rescore_kernel("rescore");

namespace {

int checked_vocabulary(const Argument& argument, const Tensor& logits) {
  constexpr int64_t kMaxVocabulary = 1 << 24;
  const int64_t vocabulary = logits.size(-1);
  if (vocabulary < 1 || vocabulary > kMaxVocabulary)
    argument.refuse(text("width ", vocabulary), text("1 to ", kMaxVocabulary));
  return static_cast<int>(vocabulary);
}

// The last axis of `logits` is the vocabulary, and its first the sequences.
SampleProblem checked(const Call& call, const Argument& argument, const Tensor& logits,
                      const Tensor& seeds, const Tensor& offsets, const SamplingOptions& options) {
  const int64_t sequences = logits.size(0);
  const int vocabulary = checked_vocabulary(argument, logits);
  call.argument("seeds", seeds).integer().shape({sequences});
  call.argument("offsets", offsets).integer().shape({sequences});
  const auto option_of = [&](const char* name, const PerRow& option, bool is_share) {
    call.optional(name, option.rows).floating().shape({sequences});
    call.require(option.rows || (option.number >= 0 && (!is_share || option.number <= 1)), name,
                 " is ", option.number, is_share ? ", needs 0 to 1" : ", needs at least 0");
    return SequenceOption{static_cast<float>(option.number), option.rows};
  };
  const PerRow& top_k = options.top_k;
  call.optional("top_k", top_k.rows).integer().shape({sequences});
  call.require(top_k.rows || top_k.number >= 0, "top_k is ", top_k.number, ", needs at least 0");

  SampleProblem problem{{logits.dtype, row_count(logits), vocabulary, in_whole_packs(logits)}};
  problem.logits = logits;
  problem.seeds = seeds;
  problem.offsets = offsets;
  problem.temperatures = option_of("temperature", options.temperature, false);
  problem.top_ps = option_of("top_p", options.top_p, true);
  problem.min_ps = option_of("min_p", options.min_p, true);
  problem.top_k_number = static_cast<int64_t>(lesser(top_k.number, vocabulary));
  problem.top_ks = top_k.rows;
  return problem;
}

}  // namespace

void sample(Context& context, const Tensor& ids, const Tensor& logits, const Tensor& seeds,
            const Tensor& offsets, const SamplingOptions& options) {
  sample(context, ids, logits, seeds, offsets, options, {});
}

void sample(Context& context, const Tensor& ids, const Tensor& logits, const Tensor& seeds,
            const Tensor& offsets, const SamplingOptions& options, const Tensor& peaks) {
  Call call("sample", context, logits.device);
  const Argument scores =
      call.argument("logits", logits).floating().shape({kAnySize, kAnySize}).dense();
  SampleProblem problem = checked(call, scores, logits, seeds, offsets, options);
  call.argument("out", ids).dtype(DType::int64).shape({problem.rows}).writable();
  call.optional("peaks", peaks).dtype(DType::float32).shape({problem.rows}).writable();
  problem.ids = ids;
  problem.peaks = peaks;
  if (problem.rows > 0) sample_kernel.run(call, problem);
}

void rejection_sample(Context& context, const Tensor& ids, const Tensor& counts,
                      const Tensor& logits, const Tensor& drafts, const Tensor& seeds,
                      const Tensor& offsets, const SamplingOptions& options, const Tensor& peaks) {
  Call call("rejection_sample", context, logits.device);
  const Argument scores =
      call.argument("logits", logits).floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  const int64_t sequences = logits.size(0);
  const int64_t width = logits.size(1);
  if (width < 1 || greater(sequences, 1) * width > INT32_MAX)
    scores.refuse(text(width, " rows for each sequence"), "at least 1, and under 2^31 in all");
  SampleProblem problem = checked(call, scores, logits, seeds, offsets, options);
  call.argument("drafts", drafts).integer().shape({sequences, width - 1});
  call.argument("ids", ids).dtype(DType::int64).shape({sequences, width}).writable();
  call.argument("counts", counts).dtype(DType::int64).shape({sequences}).writable();
  call.optional("peaks", peaks).dtype(DType::float32).shape({sequences, width}).writable();
  problem.ids = ids;
  problem.peaks = peaks;
  problem.width = static_cast<int>(width);
  problem.drafts = drafts;
  problem.counts = counts;
  if (sequences > 0) sample_kernel.run(call, problem);
}

void rescore_logits(Context& context, const Tensor& logits, const Tensor& x, const Tensor& weight,
                    const Tensor& bias) {
  Call call("rescore_logits", context, logits.device);
  const Argument scores =
      call.argument("logits", logits).floating().shape({kAnySize, kAnySize}).dense().writable();
  const int vocabulary = checked_vocabulary(scores, logits);
  call.argument("x", x).dtype(logits.dtype).shape({logits.size(0), kAnySize}).dense();
  call.argument("weight", weight).dtype(logits.dtype).shape({vocabulary, x.size(1)}).dense();
  call.optional("bias", bias).dtype(logits.dtype).shape({vocabulary}).dense();
  const SampleShape shape{logits.dtype, logits.size(0), vocabulary, in_whole_packs(x, weight)};
  if (shape.rows > 0) rescore_kernel.run(call, {{shape, x.size(1)}, logits, x, weight, bias});
}

}  // namespace hotops
