#pragma once

#include "hotops/cache.h"

namespace hotops {

struct Rope {
  Tensor positions;      // [T]
  Tensor cos_sin_cache;  // a row per position: cosines, then sines; may be narrower than a head
  bool is_neox = true;   // rotate column i with i + half the row, not with its neighbour
};

// RMS norms of each head. Any weight may be left out.
struct HeadNorms {
  Tensor query_weight;
  Tensor key_weight;
  float eps = 1e-6F;
  float weight_offset = 0;
  Tensor value_weight;
};

// Rotates query and, if given, key in place. Each is [T, heads * D] or [T, heads, D].
void rotary_embedding(Context& context, const Tensor& query, const Tensor& key, int64_t head_size,
                      const Rope& rope);

// Normalises and rotates query in place and key into the cache, and stores value beside it.
void rope_and_cache(Context& context, const Tensor& query, const Tensor& key, const Tensor& value,
                    const Rope& rope, const KvCache& cache, const Tensor& slot_mapping,
                    const HeadNorms& norms = {});

}  // namespace hotops
