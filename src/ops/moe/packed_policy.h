// The experts' kernels for packed weights and few tokens, on tensor cores.
#pragma once

#include "ops/matmul/slab_policies.h"
#include "ops/moe/few_tokens_policy.h"

namespace hotops {

// The sizes of fp8_experts_sm90.cu.
struct Fp8ExpertsTile {
  static constexpr int kMostGroups = 8;    // twelve were 2% slower in Qwen3.6 on an H200
  static constexpr int kTokens = 8;        // of a job
  static constexpr int kLeastGroup = 128;  // columns that share a scale
  static constexpr int kColumns = 256;     // of a piece, which has them of two slabs
  static constexpr int kPieces = 2;        // of a pair of slabs, that one lane group takes
  static constexpr int kScaleBytes = kColumns / kLeastGroup * kSlabRows * 4;
  // A slot for each piece, the group's sums, and a line for the rest.
  static constexpr int kGroupBytes =
      kPieces * 2 * (kSlabRows * kColumns + kScaleBytes) + 2 * kSlabRows * kTokens * 4 + kLineBytes;
};

struct PackedExpertsShape : ExpertsShape {
  bool is_up = false;
  bool by_token = false;  // each choice has blocks of its own, which repeat its routing
  SlabNeeds needs;

  bool suits_lone_rows() const { return needs.suits_lone_rows && !needs.has_plain; }
  int most_jobs() const {
    const int64_t choices = tokens * slots();
    return static_cast<int>(lesser(choices, experts + 1) + choices / Fp8ExpertsTile::kTokens);
  }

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
