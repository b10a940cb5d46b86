#include "tensor_core.h"

#include "machine.h"

namespace hotops::emulator {

template <class T>
void multiply(void* const* fragments) {
  using Row = float __attribute__((vector_size(32)));
  const auto element = [](uint32_t pair, int half) {
    return to_float(T{static_cast<uint16_t>(pair >> 16 * half)});
  };
  float a[16][16];
  Row b[16];
  for (int lane = 0; lane < kGroupLanes; ++lane) {
    const auto& mine = *static_cast<const Fragments*>(fragments[lane]);
    const int g = lane / 4;
    for (int half = 0; half < 2; ++half) {
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) a[g + i % 2 * 8][k + i / 2 * 8] = element(mine.a[i], half);
      for (int i = 0; i < 2; ++i) b[k + i * 8][g] = element(mine.b[i], half);
    }
  }
  Row product[16] = {};
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) product[row] += a[row][k] * b[k];
  }
  for (int lane = 0; lane < kGroupLanes; ++lane) {
    float* c = static_cast<const Fragments*>(fragments[lane])->c;
    for (int i = 0; i < 4; ++i) c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}
template void multiply<BFloat16>(void* const*);
template void multiply<Float16>(void* const*);

template <bool Transposed>
void load_matrices(void* const* rows) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < kGroupLanes; ++lane) {
    const void* row = static_cast<const MatrixRow*>(rows[lane])->row;
    check_shared_pack(row);
    memcpy(matrices[lane / 8][lane % 8], row, kPackBytes);
  }
  for (int lane = 0; lane < kGroupLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto element = [&](int half) -> uint32_t {
        const int column = lane % 4 * 2 + half;
        return Transposed ? matrices[i][column][lane / 4] : matrices[i][lane / 4][column];
      };
      static_cast<const MatrixRow*>(rows[lane])->pairs[i] = element(0) | element(1) << 16;
    }
  }
}
template void load_matrices<false>(void* const*);
template void load_matrices<true>(void* const*);

}  // namespace hotops::emulator
