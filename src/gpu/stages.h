#pragma once

#include "gpu/mma.h"

namespace hotops::gpu {

// Where pack `pack` of a row lies in a tile of 16-bit elements, `Columns` wide and aligned to 128
// bytes. Permuting each 128 bytes spreads eight rows over the banks. Padding would too, but a copy
// whose target straddles two such lines reads from L2 twice.
template <int Columns>
HOTOPS_DEVICE int tile_offset(int row, int pack) {
  return row * Columns + (pack ^ (row & 7)) * 8;
}

// Runs use(step, stage) for each step in turn, while fetch(step, stage) copies later steps into the
// other stages of a ring of 2 to 6. The whole block calls it; the ring is free again on return.
template <class Fetch, class Use>
HOTOPS_DEVICE void run_staged(int steps, int stages, Fetch fetch, Use use) {
  int filling = 0;
  int full = 0;
#pragma unroll 1
  for (int step = 1 - stages; step < steps; ++step) {
    if (step >= 0) {
      if (stages == 3) await_copies<1>();
      if (stages == 4) await_copies<2>();
      if (stages == 5) await_copies<3>();
      await_copies<4>();
      block_barrier();
    }
    if (step + stages - 1 < steps) fetch(step + stages - 1, filling);
    commit_copies();
    filling = filling + 1 == stages ? 0 : filling + 1;
    if (step >= 0) {
      // With two stages, waiting before the fetch would leave no copy in flight.
      if (stages == 2) {
        await_copies<1>();
        block_barrier();
      }
      use(step, full);
      full = full + 1 == stages ? 0 : full + 1;
    }
  }
  block_barrier();
}

}  // namespace hotops::gpu
