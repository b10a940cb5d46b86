// The policy of kernels that give each thread one pack of one row.
#pragma once

#include "core/policy.h"

namespace hotops {

struct RowShape {
  DType dtype = DType::float32;
  int64_t rows = 0;
  int64_t width = 0;
  bool aligned = false;

  std::string describe() const {
    return fields("dtype", name_of(dtype), "rows", bucket(rows), "width", width, "aligned",
                  aligned);
  }
};

struct RowPolicy : Policy {
  static constexpr int kMaxThreads = 512;

  int pack = 1;
  int lanes = 1;  // threads of a block that share a row

  std::string describe() const { return fields("pack", pack, "lanes", lanes); }
};

inline std::vector<RowPolicy> candidates(const Hardware& hardware, const RowShape& shape) {
  const int pack = pack_length(hardware, shape.dtype, shape.aligned);
  std::vector<RowPolicy> policies;
  for (const int threads : {256, 128, RowPolicy::kMaxThreads}) {
    RowPolicy policy;
    policy.threads = threads;
    policy.registers = 128;
    policy.why = "one pack per thread";
    policy.invariant = true;
    policy.pack = pack;
    policy.lanes = lesser(next_power_of_two(shape.width / pack), threads);
    policies.push_back(policy);
  }
  return policies;
}

}  // namespace hotops
