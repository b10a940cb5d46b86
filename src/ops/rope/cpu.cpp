#include "ops/norm/cpu.h"

#include <vector>

#include "cpu/threads.h"
#include "ops/rope/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int lower_half_twice(int lane) { return lane / 2; }

// In place. `angles` is where the token's row of cos_sin starts.
template <class T>
void rotate(const RopeProblem& p, T* head, int64_t angles) {
  const int half = p.rotated / 2;
  const auto table = [&](int64_t i, auto count) {
    return load_side<T>(p.cos_sin.data, p.cos_sin.dtype, angles + i, count);
  };
  if (p.is_neox) {
    for_each_vector(half, [&](int64_t i, auto count) {
      const Floats cos = table(i, count);
      const Floats sin = table(half + i, count);
      const Floats real = load(head + i, count);
      const Floats imaginary = load(head + half + i, count);
      store(head + i, real * cos - imaginary * sin, count);
      store(head + half + i, imaginary * cos + real * sin, count);
    });
    return;
  }
  for_each_vector(p.rotated, [&](int64_t i, auto count) {
    const auto for_pairs = [&](int64_t first) {
      const Floats values = table(first + i / 2, count / 2);
      return shuffle<lower_half_twice>(values, values);
    };
    const Floats sin = for_pairs(half);
    const Floats x = load(head + i, count);
    const Floats partner = shuffle<opposite<1>>(x, x);
    store(head + i, x * for_pairs(0) + partner * ((lane_numbers() & 1) == 0 ? -sin : sin), count);
  });
}

// A head on its way into an FP8 cache is prepared in `spare_head`.
template <class T>
void rope_token(const RopeProblem& p, int64_t token, T* spare_head) {
  const int64_t angles = p.positions.integer(token) * p.cos_sin.stride[0];
  const auto normalise = [&](T* to, const T* from, const NormFactor& norm) {
    if (norm.weight) {
      normalize_row(to, from, p.head_size, norm);
    } else if (to != from) {
      memmove(to, from, p.head_size * sizeof(T));
    }
  };
  const auto transform = [&](T* to, const T* from, const NormFactor& norm) {
    normalise(to, from, norm);
    rotate(p, to, angles);
  };
  for (int head = 0; head < p.query_heads; ++head) {
    transform(p.query.at<T>(token, head), p.query.at<T>(token, head), p.query_norm);
  }

  const int64_t slot = p.slots ? p.slots.integer(token) : 0;
  if (slot < 0) return;
  const int64_t block = slot / p.block_size;
  const int64_t offset = slot % p.block_size;
  for (int head = 0; head < p.key_heads; ++head) {
    T* key = p.key.at<T>(token, head);
    if (p.fp8_cache) {
      transform(spare_head, key, p.key_norm);
      quantise(p.key_cache.at<Float8>(block, offset, head), spare_head, p.head_size, p.key_scale);
      normalise(spare_head, p.value.at<T>(token, head), p.value_norm);
      quantise(p.value_cache.at<Float8>(block, offset, head), spare_head, p.head_size,
               p.value_scale);
      continue;
    }
    transform(p.slots ? p.key_cache.at<T>(block, offset, head) : key, key, p.key_norm);
    if (!p.slots) continue;
    normalise(p.value_cache.at<T>(block, offset, head), p.value.at<T>(token, head), p.value_norm);
  }
}

void run(Call& call, const RopeProblem& p) {
  share_evenly(call, p.tokens, 2 * p.rows * p.width, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      std::vector<decltype(type)> spare_head(p.fp8_cache ? p.head_size : 0);
      for (int64_t token = begin; token < end; ++token) rope_token(p, token, spare_head.data());
    });
  });
}

HOTOPS_PROVIDE(rope_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
