#include "ops/cache/kernels.h"
#include "ops/rope/kernels.h"

namespace hotops {

Kernel<RopeProblem, RopePolicy> rope_kernel("rope");

namespace {

// Checks [T, heads * D] or [T, heads, D], and returns the latter.
Tensor as_heads(const Call& call, const char* name, const Tensor& tensor, int64_t head_size) {
  const Argument argument = call.argument(name, tensor).floating().dense().writable();
  if (tensor.rank != 2) {
    argument.shape({kAnySize, kAnySize, head_size});
    return tensor;
  }
  if (tensor.size(1) % head_size != 0) {
    argument.refuse(text("width ", tensor.size(1)), text("a multiple of head_size, ", head_size));
  }
  return tensor.split(1, tensor.size(1) / head_size, head_size);
}

// Checks what both ops share, given a query and a key of three axes.
RopeProblem rotation(Call& call, const Tensor& query, const Tensor& key, const Rope& rope) {
  const int64_t tokens = query.size(0);
  const int64_t head_size = query.size(2);
  call.optional("key", key).dtype(query.dtype).shape({tokens, kAnySize, head_size});
  call.argument("positions", rope.positions).integer().shape({tokens});
  const Tensor& table = rope.cos_sin_cache;
  const Argument cos_sin = call.argument("cos_sin_cache", table);
  cos_sin.dtype_or_float32(query.dtype).shape({kAnySize, kAnySize}).dense();
  if (table.size(1) % 2 != 0 || table.size(1) > head_size) {
    cos_sin.refuse(text("width ", table.size(1)), text("an even one of at most ", head_size));
  }
  call.require_indices("positions", rope.positions, 0, table.size(0));

  RopeProblem problem;
  problem.dtype = query.dtype;
  problem.aligned = in_whole_packs(query, key, table) &&
                    table.size(1) / 2 * size_of(query.dtype) % kPackBytes == 0;
  problem.tokens = tokens;
  problem.query_heads = static_cast<int>(query.size(1));
  problem.key_heads = key ? static_cast<int>(key.size(1)) : 0;
  problem.head_size = static_cast<int>(head_size);
  problem.rotated = static_cast<int>(table.size(1));
  problem.is_neox = rope.is_neox;
  problem.query = query;
  problem.key = key;
  problem.positions = rope.positions;
  problem.cos_sin = table;
  problem.position_count = table.size(0);
  return problem;
}

void run(Call& call, RopeProblem& problem, int64_t width) {
  problem.rows = problem.tokens * problem.heads();
  problem.width = width;
  call.require(problem.rows <= INT32_MAX, "query and key have ", problem.rows,
               " heads in all, needs under 2^31");
  if (problem.rows * width > 0) rope_kernel.run(call, problem);
}

}  // namespace

void rotary_embedding(Context& context, const Tensor& query, const Tensor& key, int64_t head_size,
                      const Rope& rope) {
  Call call("rotary_embedding", context, query.device);
  call.require(head_size > 0, "head_size is ", head_size, ", needs at least 1");
  const Tensor query_heads = as_heads(call, "query", query, head_size);
  const Tensor key_heads = key ? as_heads(call, "key", key, head_size) : key;
  RopeProblem problem = rotation(call, query_heads, key_heads, rope);
  run(call, problem, problem.rotated);
}

void rope_and_cache(Context& context, const Tensor& query, const Tensor& key, const Tensor& value,
                    const Rope& rope, const KvCache& cache, const Tensor& slot_mapping,
                    const HeadNorms& norms) {
  Call call("rope_and_cache", context, query.device);
  call.argument("query", query).floating().shape({kAnySize, kAnySize, kAnySize}).dense().writable();
  call.argument("key", key);
  RopeProblem problem = rotation(call, query, key, rope);
  check_cache_write(call, key, value, cache, slot_mapping);
  const int64_t head_size = query.size(2);
  const auto head_norm = [&](const char* name, const Tensor& weight) {
    call.optional(name, weight).dtype_or_float32(query.dtype).shape({head_size}).dense();
    problem.aligned &= in_whole_packs(weight);
    return Norm{weight, norms.eps, norms.weight_offset};
  };
  problem.query_norm = head_norm("query_norm", norms.query_weight);
  problem.key_norm = head_norm("key_norm", norms.key_weight);
  problem.value_norm = head_norm("value_norm", norms.value_weight);
  problem.aligned &= in_whole_packs(value, cache.keys, cache.values);
  problem.value = value;
  problem.slots = slot_mapping;
  problem.key_cache = cache.keys;
  problem.value_cache = cache.values;
  problem.block_size = cache.keys.size(1);
  problem.slot_count = cache.keys.size(0) * cache.keys.size(1);
  problem.fp8_cache = is_fp8(cache.keys);
  problem.key_scale = cache.key_scale;
  problem.value_scale = cache.value_scale;
  problem.settled = call.is_settled({rope.positions, rope.cos_sin_cache, slot_mapping,
                                     norms.query_weight, norms.key_weight, norms.value_weight});
  run(call, problem, head_size);
}

}  // namespace hotops
