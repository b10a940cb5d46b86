#pragma once

#include "core/policy.h"

namespace hotops {

constexpr int kMaxHeadSize = 512;
constexpr int kMaxKeySize = 576;  // where the values are narrower

struct AttentionShape {
  DType dtype = DType::float32;
  int64_t sequences = 0;
  int64_t tokens = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int block_size = 0;
  int most_keys = 0;    // that a query can see, going by the table's width and the window
  int max_queries = 1;  // of any sequence
  bool aligned = false;
  bool fp8_cache = false;
  bool values_are_keys = false;  // both caches are one tensor
  int value_size = 0;            // at most the head size

  HOTOPS_INLINE int group() const { return query_heads / kv_heads; }
  bool has_narrow_values() const { return value_size < head_size; }

  std::string describe() const {
    return fields("dtype", name_of(dtype), "sequences", bucket(sequences), "tokens", bucket(tokens),
                  "query_heads", query_heads, "kv_heads", kv_heads, "head_size", head_size,
                  "aligned", aligned) +
           (fp8_cache ? " cache=fp8" : "") +
           (has_narrow_values() ? " " + fields("value_size", value_size) : "");
  }
};

struct DecodeShape : AttentionShape {};
struct PrefillShape : AttentionShape {};

}  // namespace hotops
