#include "cpu/threads.h"
#include "ops/latent/kernels.h"
#include "ops/norm/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

// `to` may be `from`. `angles` is where the token's row of cos_sin starts.
template <class T>
void rotate(const LatentRopeProblem& p, T* to, const T* from, int64_t angles) {
  const int64_t half = p.width / 2;
  T halves[LatentRopePolicy::kMaxRotated];
  if (!p.is_neox) {
    for (int64_t i = 0; i < half; ++i) {
      halves[i] = from[2 * i];
      halves[half + i] = from[2 * i + 1];
    }
    from = halves;
  }
  for_each_vector(half, [&](int64_t i, auto count) {
    const Floats cos = load_side<T>(p.cos_sin.data, p.cos_sin.dtype, angles + i, count);
    const Floats sin = load_side<T>(p.cos_sin.data, p.cos_sin.dtype, angles + half + i, count);
    const Floats real = load(from + i, count);
    const Floats imaginary = load(from + half + i, count);
    store(to + i, real * cos - imaginary * sin, count);
    store(to + half + i, imaginary * cos + real * sin, count);
  });
}

template <class T>
void rope_token(const LatentRopeProblem& p, int64_t token) {
  const int64_t angles = p.positions.integer(token) * p.cos_sin.stride[0];
  for (int head = 0; head < p.heads; ++head)
    rotate(p, p.out.at<T>(token, head), p.query.at<T>(token, head), angles);
  if (T* cached = p.cached_row<T>(token)) {
    const T* latent = p.latents.at<T>(token);
    normalize_row(cached, latent, p.rank, p.norm);
    rotate(p, cached + p.rank, latent + p.rank, angles);
  }
}

void run(Call& call, const LatentRopeProblem& p) {
  const int64_t work = 2 * (p.rows * p.width + p.tokens * p.rank);
  share_evenly(call, p.tokens, work, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t token = begin; token < end; ++token) rope_token<decltype(type)>(p, token);
    });
  });
}

HOTOPS_PROVIDE(latent_rope_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
