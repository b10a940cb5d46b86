// Picks one of a shape's candidates: the first, unless a tuned table or a tool names another.
#pragma once

#include <string>
#include <vector>

#include "core/call.h"

namespace hotops {

// One way to build an op from kernels. As with a launch policy, `candidates(hardware, shape)` lists
// the ways, best first.
template <class Kind>
struct Method {
  Kind kind;
  const char* name;
  const char* why;
};

// For work that the portable tier may hand to the caller's batched BLAS.
enum class BlasMethod : uint8_t { kernel, blas };

// The rival is listed only within a factor of two of the threshold, where it may win.
inline std::vector<Method<BlasMethod>> blas_methods(int64_t size, int64_t least_for_blas) {
  constexpr Method<BlasMethod> kKernel{BlasMethod::kernel, "kernel", "too few rows for the BLAS"};
  constexpr Method<BlasMethod> kBlas{BlasMethod::blas, "blas",
                                     "only the BLAS reaches the card's matrix unit"};
  if (size >= 2 * least_for_blas) return {kBlas};
  if (size >= least_for_blas) return {kBlas, kKernel};
  if (2 * size >= least_for_blas) return {kKernel, kBlas};
  return {kKernel};
}

// The other tiers reach the matrix unit themselves, which takes only 16-bit values.
inline bool may_use_batched_blas(const Call& call, DType dtype, bool on_any_tier = false) {
  return call.on_gpu() && (on_any_tier || call.hardware().tier == GpuTier::portable) &&
         size_of(dtype) == 2 && call.has_batched_blas() && !call.hardware().batch_invariant;
}

// What tuned tables and tools know a candidate by.
template <class LaunchPolicy>
std::string label_of(const LaunchPolicy& policy) {
  return name_of(policy.tier) + (" " + fields("threads", policy.threads)) + " " + policy.describe();
}
template <class Kind>
std::string label_of(const Method<Kind>& method) {
  return fields("method", method.name);
}

// A candidate's name in the tables of an earlier release, if that was another.
template <class Candidate>
std::string former_label_of(const Candidate& /*candidate*/) {
  return {};
}

inline void describe_launch(LaunchRecord& record, const Policy& policy) {
  record.launch = policy;
  record.target = name_of(policy.tier);
}
template <class Kind>
void describe_launch(LaunchRecord& record, const Method<Kind>& method) {
  record.launch.why = method.why;
  record.target = "method";
}

// The index of the stored winner, or 0 if there is none or it is no longer a candidate.
template <class Shape, class Candidate>
size_t tuned_index(const Winners& winners, const char* name, const Shape& shape,
                   const std::vector<Candidate>& candidates) {
  if (winners.empty() || candidates.size() == 1) return 0;
  const auto winner = winners.find(name + (" " + shape.describe()));
  for (size_t i = 1; winner != winners.end() && i < candidates.size(); ++i) {
    const std::string& label = winner->second;
    if (label_of(candidates[i]) == label || former_label_of(candidates[i]) == label) return i;
  }
  return 0;
}

template <class Shape, class Candidate>
const Candidate& select_among(const Call& call, const char* name, const Shape& shape,
                              const std::vector<Candidate>& candidates) {
  const size_t tuned = call.on_gpu() ? tuned_index(call.winners(), name, shape, candidates) : 0;
  if (!call.inspected()) return candidates[tuned];

  LaunchRecord record;
  record.kernel = name;
  record.shape = shape.describe();
  for (const Candidate& candidate : candidates) record.candidates.push_back(label_of(candidate));
  const std::optional<size_t> forced = call.steer(record);
  const size_t chosen = forced.value_or(tuned);
  record.policy = record.candidates[chosen];
  describe_launch(record, candidates[chosen]);
  if (forced || tuned > 0) record.launch.why = forced ? "forced" : "tuned";
  call.report(std::move(record));
  return candidates[chosen];
}

// On the GPU only.
template <class Shape>
auto select_method(const Call& call, const char* name, const Shape& shape) {
  return select_among(call, name, shape, candidates(call.hardware(), shape)).kind;
}

}  // namespace hotops
