// The sm80 tier's instructions. With g = lane / 4 and t = lane % 4, a lane holds two neighbours at
// each of:
//   A (16 x 16): a[0] (g, 2t), a[1] (g + 8, 2t), a[2] (g, 2t + 8), a[3] (g + 8, 2t + 8)
//   B (16 x 8):  b0 (2t, g), b1 (2t + 8, g), the two running down a column
//   C (16 x 8):  c[0], c[1] (g, 2t), c[2], c[3] (g + 8, 2t)
#pragma once

#include <type_traits>

#include "gpu/intrinsics.h"

namespace hotops::gpu {

// C += A B
template <class T>
HOTOPS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define HOTOPS_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    HOTOPS_MMA("bf16");
  } else {
    HOTOPS_MMA("f16");
  }
#undef HOTOPS_MMA
}

HOTOPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A lane's place in shared memory, in a register. The compiler would derive it anew in every loop.
template <class T>
HOTOPS_DEVICE T* held_in_register(T* shared, int from_lane) {
  return static_cast<T*>(__cvta_shared_to_generic(shuffle(shared_address(shared), from_lane)));
}

// Four 8 x 8 matrices from shared memory. Lane l names row l % 8 of matrix l / 8, and gets the word
// (g, 2t) of each matrix, or of its transpose.
HOTOPS_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}
HOTOPS_DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Starts a copy of 16 bytes into shared memory. If not `live`, it reads nothing and writes zeros.
HOTOPS_DEVICE void copy_async(void* to, const void* from, bool live) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(live ? 16 : 0)
               : "memory");
}
// Whether L2 gives up the lines that a copy brings before all others.
struct Retention {
  uint64_t policy;

  HOTOPS_DEVICE explicit Retention(bool is_brief) {
    uint64_t brief, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(brief));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    policy = is_brief ? brief : usual;
  }
};
HOTOPS_DEVICE void copy_async(void* to, const void* from, bool live, Retention retention) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
      "l"(from), "r"(live ? 16 : 0), "l"(retention.policy)
      : "memory");
}
// Likewise 8 bytes, into the first half of a pack.
HOTOPS_DEVICE void copy_half_async(void* to, const void* from, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(live ? 8 : 0)
               : "memory");
}
HOTOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed batches are still in flight.
template <int Pending>
HOTOPS_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Orders shared memory among a warp's lanes.
HOTOPS_DEVICE void warp_barrier() { __syncwarp(); }

// Four e4m3 codes as two words of Float16, NaN included: bytes 0 and 1 and then 2 and 3, or
// else the even bytes and then the odd ones.
template <bool EvenThenOdd = false>
HOTOPS_DEVICE void halves_of_codes(uint32_t& first, uint32_t& second, uint32_t codes) {
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && CUDART_VERSION >= 12010)
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(first), "=r"(second)
      : "r"(EvenThenOdd ? __byte_perm(codes, 0, 0x3120) : codes));
#else
  const auto widen = [codes](uint32_t bytes_and_signs) {
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(bytes_and_signs));
    const auto moved = bit_cast<__half2>(extended << 7 & 0xbf80bf80U);  // 1/256 of the values
    // Only the code for NaN, which reads as 480, overflows here, and infinity times 0 is NaN.
    const __half2 probe = __hmul2(moved, __float2half2_rn(144 * 256));
    const __half2 zero_or_nan = __hmul2(probe, __float2half2_rn(0));
    return bit_cast<uint32_t>(__hfma2(moved, __float2half2_rn(256), zero_or_nan));
  };
  first = widen(EvenThenOdd ? 0xa280 : 0x9180);
  second = widen(EvenThenOdd ? 0xb391 : 0xb3a2);
#endif
}

HOTOPS_DEVICE bool warp_any(bool holds) { return __any_sync(~0U, holds) != 0; }

// One instruction, where exp2f also guards results too small to matter in a softmax.
HOTOPS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HOTOPS_DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace hotops::gpu
