#pragma once

#include "core/policy.h"

namespace hotops {

struct SampleShape {
  DType dtype = DType::float32;
  int64_t rows = 0;
  int vocabulary = 0;
  bool aligned = false;

  std::string describe() const {
    return fields("dtype", name_of(dtype), "rows", bucket(rows), "vocabulary", vocabulary,
                  "aligned", aligned);
  }
};

// The whole card summarises each row in chunks; then one block a row reads the chunks that matter.
struct SamplePolicy : Policy {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kMaxChunks = 1024;
  static constexpr int kShortlist = 1024;  // tokens that fit in shared memory
  static constexpr int kSharedBytes = (kMaxChunks + kShortlist) * 8 + kMaxChunks * 2 + 2048;

  int pack = 1;
  int chunk = 0;  // logits

  std::string describe() const { return fields("pack", pack, "chunk", chunk); }
};

inline std::vector<SamplePolicy> candidates(const Hardware& hardware, const SampleShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  const int chunk = round_up(ceil_div(shape.vocabulary, SamplePolicy::kMaxChunks), 512);
  const char* why = "top-k lies within the k chunks of the largest maxima";
  std::vector<SamplePolicy> policies;
  for (const int threads : {512, 1024, 256}) {
    SamplePolicy policy;
    policy.threads = threads;
    policy.registers = 64;
    policy.shared_bytes = SamplePolicy::kSharedBytes;
    policy.why = why;
    policy.invariant = threads == 512;
    policy.pack = pack;
    policy.chunk = chunk;
    policies.push_back(policy);
  }
  return policies;
}

// rescore_logits finds the best token of each remainder of the ids by this.
constexpr int kRescoredClasses = 128;

struct RescoreShape : SampleShape {  // `aligned` is of x and the weight
  int64_t depth = 0;

  std::string describe() const { return SampleShape::describe() + " " + fields("depth", depth); }
};

struct RescorePolicy : Policy {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kBlockClasses = 4;

  int pack = 1;

  std::string describe() const { return fields("pack", pack); }
};

inline std::vector<RescorePolicy> candidates(const Hardware& hardware, const RescoreShape& shape) {
  std::vector<RescorePolicy> policies;
  for (const int threads : {512, 1024, 256}) {
    RescorePolicy policy;
    policy.threads = threads;
    policy.registers = 64;
    policy.shared_bytes = threads / kGroupLanes * (RescorePolicy::kBlockClasses * 8 + 4);
    policy.why = "a block searches a few classes of tokens, and multiplies their winners";
    policy.invariant = threads == 512;
    policy.pack = pack_length(hardware, shape.dtype, shape.aligned);
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
