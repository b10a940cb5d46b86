#include <limits>

#include "ops/cache/kernels.h"

namespace hotops {

Kernel<CopyProblem, RowPolicy> copy_kernel("copy");

namespace {

SlotSide slots_of(const Tensor& cache, const Tensor& indices = {}) {
  return {cache, cache.size(1), cache.size(0) * cache.size(1), indices};
}

void store(Call& call, const Tensor& tokens, const Tensor& cache, float scale,
           const Tensor& slot_mapping) {
  const int64_t heads = tokens.size(1);
  const RowShape shape{tokens.dtype, tokens.size(0) * heads, tokens.size(2),
                       in_whole_packs(tokens, cache)};
  const SlotSide from = slots_of(tokens.split(0, tokens.size(0), 1));
  copy_kernel.run(
      call, {shape, heads, 1, from, slots_of(cache, slot_mapping), is_fp8(cache) ? scale : 0});
}

void check_scale(const Call& call, const char* name, float scale, const Tensor& cache) {
  call.require(scale > 0 && scale < kInfinity, name, " is ", scale,
               ", needs a positive finite number");
  call.require(scale == 1 || is_fp8(cache), name, " is ", scale, ", needs 1 with a cache of ",
               name_of(cache.dtype));
}

}  // namespace

void gather_rows(Call& call, const Tensor& out, const Tensor& x, const Tensor& indices,
                 int64_t repeats) {
  // A row of x is a block whose slots all lie in the same place.
  SlotSide from{{}, repeats, x.size(0) * repeats, indices};
  SlotSide to{{}, 1, out.size(0)};
  from.slots.data = x.data;
  from.slots.stride[0] = x.stride(0);
  to.slots.data = out.data;
  to.slots.stride[0] = out.stride(0);
  copy_kernel.run(call,
                  {{x.dtype, out.size(0), x.size(1), in_whole_packs(out, x)}, 1, 1, from, to});
}

void check_cache(const Call& call, const KvCache& cache, const Tensor& heads) {
  const Argument keys = call.argument("key_cache", cache.keys);
  keys.dtype_in({heads.dtype, DType::float8_e4m3});
  keys.shape({kAnySize, kAnySize, kAnySize, heads.size(2)}).dense();
  if (cache.keys.size(1) == 0) keys.refuse("blocks of 0 tokens", "at least 1");
  call.argument("value_cache", cache.values).like(cache.keys).dense();
  check_scale(call, "k_scale", cache.key_scale, cache.keys);
  check_scale(call, "v_scale", cache.value_scale, cache.values);
}

void check_cache_write(Call& call, const Tensor& key, const Tensor& value, const KvCache& cache,
                       const Tensor& slot_mapping) {
  call.argument("key", key).floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  call.argument("value", value).like(key).dense();
  check_cache(call, cache, key);
  call.argument("key_cache", cache.keys)
      .shape({kAnySize, kAnySize, key.size(1), key.size(2)})
      .writable();
  call.argument("value_cache", cache.values).writable();
  call.argument("slot_mapping", slot_mapping).integer().shape({key.size(0)});
  call.require_indices("slot_mapping", slot_mapping, std::numeric_limits<int64_t>::min(),
                       cache.keys.size(0) * cache.keys.size(1));
}

void reshape_and_cache(Context& context, const Tensor& key, const Tensor& value,
                       const KvCache& cache, const Tensor& slot_mapping) {
  Call call("reshape_and_cache", context, key.device);
  check_cache_write(call, key, value, cache, slot_mapping);
  if (key.elements() == 0) return;
  store(call, key, cache.keys, cache.key_scale, slot_mapping);
  store(call, value, cache.values, cache.value_scale, slot_mapping);
}

void copy_blocks(Context& context, const Tensor& cache, const Tensor& pairs) {
  Call call("copy_blocks", context, cache.device);
  call.argument("cache", cache)
      .dtype_in({DType::bfloat16, DType::float16, DType::float32, DType::float8_e4m3})
      .shape({kAnySize, kAnySize, kAnySize, kAnySize})
      .dense()
      .writable();
  call.argument("pairs", pairs).integer().shape({kAnySize, 2});
  const Tensor sources = pairs.select(1, 0);
  const Tensor targets = pairs.select(1, 1);
  call.require_indices("pairs", sources, 0, cache.size(0));
  call.require_indices("pairs", targets, 0, cache.size(0));

  // Blocks pass through scratch memory, so that one copy may read what another writes.
  const int64_t run = cache.size(1);
  const int64_t heads = cache.size(2);
  const Tensor staged = call.scratch(cache.dtype, {pairs.size(0), run, heads, cache.size(3)});
  if (staged.elements() == 0) return;
  const RowShape shape{cache.dtype, row_count(staged), cache.size(3), in_whole_packs(cache)};
  const SlotSide from = slots_of(cache, sources);
  const SlotSide between{staged, run, from.count, sources, true};
  copy_kernel.run(call, {shape, heads, run, from, between});
  copy_kernel.run(call, {shape, heads, run, between, slots_of(cache, targets)});
}

}  // namespace hotops
