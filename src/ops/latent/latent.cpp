#include <limits>

#include "ops/latent/kernels.h"

namespace hotops {

Kernel<LatentRopeProblem, LatentRopePolicy> latent_rope_kernel("latent_rope");
Kernel<HeadLinearProblem, HeadLinearPolicy> head_linear_kernel("head_linear");

void latent_rope_and_cache(Context& context, const Tensor& out, const Tensor& query,
                           const Tensor& rows, const Norm& norm, const Rope& rope,
                           const Tensor& cache, const Tensor& slot_mapping) {
  Call call("latent_rope_and_cache", context, query.device);
  const Argument queries = call.argument("query", query);
  queries.floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  const DType dtype = query.dtype;
  const int64_t tokens = query.size(0);
  const int64_t rotated = query.size(2);
  if (rotated == 0 || rotated % 2 != 0 || rotated > LatentRopePolicy::kMaxRotated) {
    queries.refuse(text("width ", rotated),
                   text("an even one from 2 to ", LatentRopePolicy::kMaxRotated));
  }
  const Argument latents = call.argument("rows", rows).dtype(dtype).shape({tokens, kAnySize});
  const int64_t rank = rows.size(1) - rotated;
  if (rank < 1) latents.refuse(text("width ", rows.size(1)), text("more than query's ", rotated));
  latents.dense();
  call.argument("norm_weight", norm.weight).dtype_or_float32(dtype).shape({rank}).dense();
  call.argument("positions", rope.positions).integer().shape({tokens});
  const Tensor& table = rope.cos_sin_cache;
  call.argument("cos_sin_cache", table).dtype_or_float32(dtype).shape({kAnySize, rotated}).dense();
  call.argument("cache", cache)
      .dtype(dtype)
      .shape({kAnySize, kAnySize, 1, rows.size(1)})
      .dense()
      .writable();
  call.argument("slot_mapping", slot_mapping).integer().shape({tokens});
  call.argument("out", out).like(query).dense().writable({"query"});

  LatentRopeProblem problem;
  problem.dtype = dtype;
  problem.rows = tokens * (query.size(1) + 1);
  problem.width = rotated;
  problem.aligned = in_whole_packs(out, query, rows, norm.weight, table, cache) &&
                    rotated / 2 * size_of(dtype) % kPackBytes == 0;
  problem.tokens = tokens;
  problem.heads = static_cast<int>(query.size(1));
  problem.rank = rank;
  problem.is_neox = rope.is_neox;
  problem.out = out;
  problem.query = query;
  problem.latents = rows;
  problem.norm = norm;
  problem.positions = rope.positions;
  problem.cos_sin = table;
  problem.position_count = table.size(0);
  problem.cache = cache;
  problem.slots = slot_mapping;
  problem.block_size = cache.size(1);
  problem.slot_count = cache.size(0) * cache.size(1);
  call.require(problem.rows <= INT32_MAX, "query and rows have ", problem.rows,
               " heads in all, needs under 2^31");
  call.require_indices("positions", rope.positions, 0, problem.position_count);
  call.require_indices("slot_mapping", slot_mapping, std::numeric_limits<int64_t>::min(),
                       problem.slot_count);
  if (tokens > 0) latent_rope_kernel.run(call, problem);
}

void head_linear(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                 bool transposed) {
  Call call("head_linear", context, x.device);
  call.argument("x", x).floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  const int64_t heads = x.size(1);
  const int64_t depth = x.size(2);
  call.argument("weight", weight)
      .dtype(x.dtype)
      .shape({heads, transposed ? depth : kAnySize, transposed ? kAnySize : depth})
      .dense();
  const int64_t columns = weight.size(transposed ? 2 : 1);
  call.argument("out", out).dtype(x.dtype).shape({x.size(0), heads, columns}).dense().writable();
  if (out.elements() == 0) return;
  const HeadLinearShape shape{
      x.dtype, x.size(0), heads, columns, depth, transposed, in_whole_packs(x, weight)};
  head_linear_kernel.run(call, {shape, out, x, weight, call.is_settled({weight})});
}

}  // namespace hotops
