#pragma once

#include "ops/linear/policy.h"
#include "ops/matmul/slab_plan.h"

namespace hotops {

// What the blocks of one launch have to share among them.
struct SlabWork {
  SlabNeeds needs;
  int64_t matrices = 1;  // that are read
  int64_t weight_rows = 0;
  int64_t tokens = 0;   // that a matrix usually meets
  int most_tokens = 0;  // that it can meet, up to a tile's
  bool gated = false;
  bool normed = false;
  int other_bytes = 0;     // of shared memory
  bool lone_rows = false;  // each block has one row of x
};

bool can_stream(const Hardware& hardware, DType dtype, const SlabNeeds& needs);

// Best first, and only those that fit: for the dense or grouped kernel, and for the experts' own.
std::vector<SlabPolicy> policies_for_tiles(const Hardware& hardware, const SlabWork& work);
std::vector<SlabPolicy> policies_for_experts(const Hardware& hardware, const SlabWork& work);

}  // namespace hotops
