#pragma once

#include <optional>

#include "hotops/cache.h"

namespace hotops {

struct PagedSequences {
  Tensor block_tables;  // [S, most blocks]
  Tensor seq_lens;      // [S], new tokens included
};

struct AttentionOptions {
  std::optional<float> scale;  // D^-0.5 by default
  int64_t window_left = -1;    // negative: unlimited
  float softcap = 0;
  Tensor alibi_slopes;  // [q_heads]
  Tensor sinks;         // [q_heads]
  Tensor gate;          // shaped like the query; its sigmoid multiplies the result
  Tensor lse;           // float32 [q_heads, T]; receives each row's log-sum-exp
  // If not 0, only so many leading columns of the value cache count, and out and gate are as wide.
  // Latent attention passes one tensor as both caches.
  int64_t value_size = 0;
};

struct PackedQueries {
  Tensor cu_seqlens;       // [S + 1]
  int64_t max_seqlen = 0;  // at least the most new tokens of any sequence
  bool causal = true;
  int64_t window_right = -1;
  int64_t max_seqlen_k = 0;  // at least the longest of seq_lens, or 0 if that is not known
};

// One new token per sequence: query and out are [S, q_heads, D].
void paged_attention(Context& context, const Tensor& out, const Tensor& query, const KvCache& cache,
                     const PagedSequences& sequences, const AttentionOptions& options = {});

// Any number of new tokens per sequence: query and out are [T, q_heads, D].
void flash_attn_with_block_tables(Context& context, const Tensor& out, const Tensor& query,
                                  const KvCache& cache, const PagedSequences& sequences,
                                  const PackedQueries& queries,
                                  const AttentionOptions& options = {});

}  // namespace hotops
