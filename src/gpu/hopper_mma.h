// A warpgroup's asynchronous products (wgmma), on CuTe's atoms: D (64 x N) += A (64 x 16) B (16 x
// N).
//
// Warp w holds rows 16w to 16w + 15. d[4j] to d[4j + 3] are mma.h's C for columns 8j to 8j + 7, and
// an A in registers is mma.h's A. A T of one byte is e4m3: the depth is then 32, and each word of A
// holds four neighbours.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "gpu/hopper.h"

namespace hotops::gpu {

// What runs along a tile's 128-byte rows: the depth (K), or the operand's other axis (MN).
using Major = cute::SM90::GMMA::Major;

// An operand in shared memory, in swizzled tiles (see swizzled_offset).
struct Operand {
  uint64_t descriptor;

  // An MN-major operand that is wider than 64 goes on in tiles that lie `tile_bytes` apart.
  // Each eight of a tile's rows begin `eight_rows_bytes` after the last.
  HOTOPS_DEVICE static Operand at(const void* tile, int tile_bytes = 16,
                                  int eight_rows_bytes = 8 * kTileRowBytes) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return {kSwizzle128 | static_cast<uint64_t>(eight_rows_bytes / 16) << 32 |
            static_cast<uint32_t>(tile_bytes / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16)};
  }

  // Without a swizzle, a K-major operand is made of dense 8 x 8 matrices, which lie `depth_bytes`
  // apart along the depth and `row_bytes` apart along the other axis.
  HOTOPS_DEVICE static Operand unswizzled(const void* first, int depth_bytes, int row_bytes) {
    return {static_cast<uint64_t>(row_bytes / 16) << 32 |
            static_cast<uint32_t>(depth_bytes / 16 << 16 | (shared_address(first) & 0x3ffff) / 16)};
  }

  // The next 16 of depth are 32 bytes on if K-major, and 16 rows on if MN-major.
  HOTOPS_DEVICE Operand operator+(int bytes) const {
    return {(descriptor & ~uint64_t{UINT32_MAX}) |
            (static_cast<uint32_t>(descriptor) + bytes / 16)};
  }
};

namespace wgmma_detail {

template <class T>
using Element = std::conditional_t<
    sizeof(T) == 1, cutlass::float_e4m3_t,
    std::conditional_t<std::is_same_v<T, BFloat16>, cutlass::bfloat16_t, cutlass::half_t>>;

template <class T, int N>
using Shape = cute::tuple<cute::Int<64>, cute::Int<N>, cute::Int<32 / sizeof(T)>>;

template <class Atom, size_t... I, class... Operands>
HOTOPS_DEVICE void issue(float* d, std::index_sequence<I...>, bool add, Operands... operands) {
  static_assert(std::extent_v<typename Atom::CRegisters> == sizeof...(I), "no atom has this N");
  using cute::SM90::GMMA::ScaleOut;
  Atom::fma(operands..., d[I]..., add ? ScaleOut::One : ScaleOut::Zero);
}

}  // namespace wgmma_detail

// N is 8, 16, 32, 64, 96, 128, 192 or 256. Without `add`, D's old values are ignored.
template <class T, Major MajorA = Major::K, Major MajorB = Major::K, int Count>
HOTOPS_DEVICE void wgmma(float (&d)[Count], Operand a, Operand b, bool add = true) {
  using namespace wgmma_detail;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Element<T>, Element<T>, float,
                                                         Shape<T, 2 * Count>, MajorA, MajorB>());
  issue<Atom>(d, std::make_index_sequence<Count>{}, add, a.descriptor, b.descriptor);
}

template <class T, Major MajorB = Major::K, int Count>
HOTOPS_DEVICE void wgmma(float (&d)[Count], const uint32_t (&a)[4], Operand b, bool add = true) {
  using namespace wgmma_detail;
  using Atom = decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float,
                                                         Shape<T, 2 * Count>, Major::K, MajorB>());
  issue<Atom>(d, std::make_index_sequence<Count>{}, add, a[0], a[1], a[2], a[3], b.descriptor);
}

// A run of mma.h's C fragments as one D.
template <int Blocks>
HOTOPS_DEVICE auto& flat(float (&fragments)[Blocks][4]) {
  return reinterpret_cast<float(&)[4 * Blocks]>(fragments);
}

// Goes between ordinary uses of registers and the products that use them next.
HOTOPS_DEVICE void begin_products() { cute::warpgroup_arrive(); }
HOTOPS_DEVICE void commit_products() { cute::warpgroup_commit_batch(); }

// Until at most `Pending` of the warpgroup's committed batches still run.
template <int Pending>
HOTOPS_DEVICE void await_products() {
  cute::warpgroup_wait<Pending>();
}

// Keeps the compiler from moving uses of these registers past a begin or an await.
template <class Register, int Count>
HOTOPS_DEVICE void pin(Register (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (std::is_array_v<Register>)
      pin(registers[i]);
    else
      cute::warpgroup_fence_operand(registers[i]);
  }
}

}  // namespace hotops::gpu
