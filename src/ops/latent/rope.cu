// The first blocks normalise the latents, with a lane group for each. The others rotate: there
// policy.lanes threads take a query head or a key, and each thread a pack of its angles.
#include "gpu/divisor.h"
#include "gpu/reduce.h"
#include "ops/latent/kernels.h"
#include "ops/norm/normalise.h"

namespace hotops::gpu {
namespace {

template <class P>
HOTOPS_DEVICE void store_latent(const LatentRopeProblem& p, int64_t token) {
  using T = typename P::Element;
  constexpr int kStep = kGroupLanes * P::kLength;
  const int first = lane_index() * P::kLength;
  for (int64_t column = first; token == 0 && column < p.rank; column += kStep)
    prefetch_element<T>(p.norm.weight, column);
  await_previous_kernel();
  if (token >= p.tokens) return;

  const T* latent = p.latents.at<T>(token);
  T* cached = p.cached_row<T>(token);
  float squares = 0;
#pragma unroll 2
  for (int64_t column = first; column < p.rank; column += kStep) {
    const auto x = P::load(latent + column).values();
    squares = dot(x, x, squares);
  }
  const float scale = inverse_rms(lane_sum(squares), p.rank, p.norm.eps);
  if (cached == nullptr) return;
#pragma unroll 2
  for (int64_t column = first; column < p.rank; column += kStep) {
    const auto weight = P::load_either(p.norm.weight, column);
    P::round(normalised(P::load(latent + column).values(), scale, weight, p.norm.offset))
        .store(cached + column);
  }
}

// Of two packs that lie in a row, leaves the even elements in the first and the odd in the second.
template <int N>
HOTOPS_DEVICE void part_neighbours(Floats<N>& first, Floats<N>& second) {
  const Floats<N> both[] = {first, second};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    first[i] = both[2 * i / N][2 * i % N];
    second[i] = both[(2 * i + 1) / N][(2 * i + 1) % N];
  }
}

// The whole block calls this. A position outside the table leaves its rows unrotated.
template <class P>
HOTOPS_DEVICE void rotate_row(const LatentRopeProblem& p, int token, int head, int angle,
                              bool is_live) {
  using T = typename P::Element;
  const int half = static_cast<int>(p.width) / 2;
  const bool is_key = head == p.heads;
  const auto angles_of_token = [&]() -> int64_t {
    const int64_t position = p.positions.integer(token);
    if (!is_live || position < 0 || position >= p.position_count) return -1;
    return position * p.cos_sin.stride[0] + angle;
  };
  if (const int64_t hint = is_key ? angles_of_token() : -1; hint >= 0)
    prefetch_element<T>(p.cos_sin, hint + angle);
  await_previous_kernel();

  const int64_t angles = angles_of_token();
  const T* from = is_key ? p.latents.at<T>(token) + p.rank : p.query.at<T>(token, head);
  T* row = is_key ? p.cached_row<T>(token) : p.out.at<T>(token, head);
  typename P::Values real{}, imaginary{};
  if (is_live) {
    real = P::load(from + (p.is_neox ? angle : 2 * angle)).values();
    imaginary = P::load(from + (p.is_neox ? half + angle : 2 * angle + P::kLength)).values();
    if (!p.is_neox) part_neighbours(real, imaginary);
  }
  if (angles >= 0) {
    const auto cos = P::load_either(p.cos_sin, angles);
    const auto sin = P::load_either(p.cos_sin, angles + half);
#pragma unroll
    for (int i = 0; i < P::kLength; ++i) {
      const float turned = real[i] * cos[i] - imaginary[i] * sin[i];
      imaginary[i] = imaginary[i] * cos[i] + real[i] * sin[i];
      real[i] = turned;
    }
  }
  block_barrier();  // In place, parted neighbours overwrite what other threads have read.
  if (!is_live || row == nullptr) return;
  T* to = row + (is_key ? p.rank : 0) + angle;
  P::round(real).store(to);
  P::round(imaginary).store(to + half);
}

template <class P>
__global__ void __launch_bounds__(LatentRopePolicy::kMaxThreads, 2)
    rotate_and_store(LatentRopeProblem p, unsigned latent_blocks, int lane_bits, Divisor heads) {
  if (blockIdx.x < latent_blocks)
    return store_latent<P>(p, int64_t{blockIdx.x} * group_count() + group_index());
  const unsigned row =
      (blockIdx.x - latent_blocks) * (blockDim.x >> lane_bits) + (threadIdx.x >> lane_bits);
  const Divisor::Parts place = heads.split(lesser(row, static_cast<unsigned>(p.rows - 1)));
  const int angle = (thread_index() & ((1 << lane_bits) - 1)) * P::kLength;
  rotate_row<P>(p, place.quotient, place.remainder, angle, row < p.rows && 2 * angle < p.width);
}

void run(Call& call, const LatentRopeProblem& problem, const LatentRopePolicy& policy) {
  const int64_t latent_blocks = ceil_div(problem.tokens, policy.threads / kGroupLanes);
  const int64_t blocks = latent_blocks + ceil_div(problem.rows, policy.threads / policy.lanes);
  with_pack(problem.dtype, policy.pack, [&](auto pack) {
    launch(call, rotate_and_store<decltype(pack)>, blocks, policy, problem,
           static_cast<unsigned>(latent_blocks), __builtin_ctz(policy.lanes),
           Divisor(problem.heads + 1));
  });
}

HOTOPS_PROVIDE(latent_rope_kernel, GpuTier::portable, run);

}  // namespace
}  // namespace hotops::gpu
