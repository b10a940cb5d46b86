#pragma once

#include "core/kernel.h"
#include "hotops/attention.h"
#include "ops/attention/blas_policy.h"
#include "ops/attention/policy.h"

namespace hotops {

// On the CPU, only a prefill has cu_seqlens, and it always does.
// Lengths and positions fit in an int. The last axis of query, out, gate and the caches is dense.
struct AttentionArguments {
  View<2> out, query, gate;        // [T, q_heads]; gate is optional
  View<2> lse;                     // float32 [q_heads, T]; optional
  View<3> key_cache, value_cache;  // [blocks, block_size, kv_heads]
  int64_t blocks = 0;
  View<2> block_tables;
  int table_keys = 0;  // what a row of the table has room for
  View<1> seq_lens;
  View<1> cu_seqlens;  // if absent, token s is sequence s's only query
  int max_keys = 0;    // of any sequence, if the caller says
  float scale = 1;     // an FP8 cache's key scale included
  float value_scale = 1;
  float softcap = 0;
  int window_left = -1;         // negative: unlimited
  int window_right = -1;        // the same; 0 if causal
  View<1> alibi_slopes, sinks;  // optional; any floating dtype
  bool settled = false;         // the lengths and block_tables may be read before the wait
};

template <class Shape>
struct AttentionProblem : Shape, AttentionArguments {};

using DecodeProblem = AttentionProblem<DecodeShape>;
using PrefillProblem = AttentionProblem<PrefillShape>;
using BlasAttentionProblem = AttentionProblem<BlasAttentionShape>;

extern Kernel<DecodeProblem, AttentionPolicy> decode_attention_kernel;
extern Kernel<PrefillProblem, AttentionPolicy> prefill_attention_kernel;
extern Kernel<BlasAttentionProblem, BlasAttentionPolicy> blas_attention_kernel;

}  // namespace hotops
