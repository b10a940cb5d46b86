// The shared memory of Hopper's scan, whose rings are indexed by a sequence's chunks.
#pragma once

#include "ops/delta_net/chunk_stage.h"

namespace hotops::gpu {

constexpr int kWarpgroupWarps = kWarpgroupThreads / kGroupLanes;
constexpr int kProbeStages = 8;

// One barrier for each chunk, as long as no more than the ring's length are under way.
class ChunkBarriers {
 public:
  HOTOPS_DEVICE Barrier& of(unsigned chunk) { return ring_[chunk % kProbeStages]; }
  HOTOPS_DEVICE void await(unsigned chunk) { of(chunk).wait(chunk / kProbeStages % 2); }
  // For the chunk that had a stage before this one, if any did.
  HOTOPS_DEVICE void await_before(int chunk, int stages) {
    if (chunk >= stages) await(chunk - stages);
  }

 private:
  Barrier ring_[kProbeStages];
};

// With two consumers, the block finds its own terms, and a warp has each of their stages.
template <class T, int Consumers>
struct ScanStorage {
  static constexpr bool kFindsTerms = Consumers > 1;
  static constexpr int kStages = kFindsTerms ? kWarpgroupWarps : 6;

  Probes probes[kProbeStages];
  Tile values[kStages][Consumers];  // The results take their place.
  Terms<T> terms[kStages];
  ChunkGates gates[kProbeStages];
  TermsFinder finders[kFindsTerms ? kStages : 1];

  ChunkBarriers probes_full;  // for the finders
  ChunkBarriers full, scanned;

  // For the norm: each token's sum of squares, from the block with the head's other rows.
  ChunkBarriers results_taken, squares_full;
  float squares[kProbeStages][kTokens];
};

// A slab's tokens, by chunks.
struct SlabChunks {
  int begin, tokens, count;

  HOTOPS_DEVICE explicit SlabChunks(const Slab& slab)
      : begin(static_cast<int>(slab.begin)),
        tokens(static_cast<int>(slab.end - slab.begin)),
        count(ceil_div(tokens, kTokens)) {}

  HOTOPS_DEVICE int first(int chunk) const { return begin + chunk * kTokens; }
  HOTOPS_DEVICE int length(int chunk) const { return lesser(tokens - chunk * kTokens, kTokens); }
};

}  // namespace hotops::gpu
