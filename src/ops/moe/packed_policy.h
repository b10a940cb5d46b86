// The experts' kernels for packed weights and few tokens, on tensor cores.
#pragma once

#include "ops/matmul/slab_policies.h"
#include "ops/moe/few_tokens_policy.h"

namespace hotops {

struct PackedExpertsShape : ExpertsShape {
  bool is_up = false;
  bool by_token = false;  // each choice has blocks of its own, which repeat its routing
  SlabNeeds needs;

  bool suits_lone_rows() const { return needs.suits_lone_rows && !needs.has_plain; }

  std::string describe() const {
    return ExpertsShape::describe() + " " +
           fields("by_token", by_token, "bits", needs.bits, "table_bytes", needs.table_bytes);
  }
};

// A block has a band of each of one token's experts.
struct PackedTokenDownShape : PackedExpertsShape {};

std::vector<SlabPolicy> candidates(const Hardware& hardware, const PackedExpertsShape& shape);
std::vector<SlabPolicy> candidates(const Hardware& hardware, const PackedTokenDownShape& shape);

// Whether all these kernels can take the weights.
bool can_skip_the_sort(const Hardware& hardware, const PackedExpertsShape& up,
                       const PackedExpertsShape& down);

}  // namespace hotops
