// Sums and maxima across threads, always in the same order. Every thread gets the result.
#pragma once

#include "gpu/intrinsics.h"

namespace hotops::gpu {

HOTOPS_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HOTOPS_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
HOTOPS_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kGroupLanes); }
HOTOPS_DEVICE int group_index() { return static_cast<int>(threadIdx.x / kGroupLanes); }
HOTOPS_DEVICE int group_count() { return static_cast<int>(blockDim.x / kGroupLanes); }

template <class T>
HOTOPS_DEVICE const T* shuffle_address(const T* address, int lane) {
  const auto bits = reinterpret_cast<uint64_t>(address);
  const uint64_t high = shuffle(static_cast<uint32_t>(bits >> 32), lane);
  return reinterpret_cast<const T*>(high << 32 | shuffle(static_cast<uint32_t>(bits), lane));
}

// Over each run of `lanes` lanes, a power of two. The whole group must call it.
template <class T>
HOTOPS_DEVICE T lane_sum(T value, int lanes = kGroupLanes) {
#pragma unroll
  for (int mask = kGroupLanes / 2; mask > 0; mask /= 2) {
    if (mask < lanes) value += shuffle_xor(value, mask);
  }
  return value;
}

// The same for each of several values, in step, or the compiler may wait for every shuffle in turn.
template <int N>
HOTOPS_DEVICE void lane_sum_each(float (&values)[N], int lanes) {
#pragma unroll
  for (int mask = kGroupLanes / 2; mask > 0; mask /= 2) {
    if (mask >= lanes) continue;
    float others[N];
#pragma unroll
    for (int i = 0; i < N; ++i) others[i] = shuffle_xor(values[i], mask);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += others[i];
  }
}

HOTOPS_DEVICE float lane_max(float value, int lanes = kGroupLanes) {
#pragma unroll
  for (int mask = kGroupLanes / 2; mask > 0; mask /= 2) {
    if (mask < lanes) value = fmaxf(value, shuffle_xor(value, mask));
  }
  return value;
}

HOTOPS_DEVICE uint64_t group_max(uint64_t value) {
  const uint32_t high = group_max(static_cast<uint32_t>(value >> 32));
  const uint32_t low = group_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0U);
  return uint64_t{high} << 32 | low;
}

// The sum over this lane and all lower ones of the group.
template <class T>
HOTOPS_DEVICE T running_sum(T value) {
#pragma unroll
  for (int step = 1; step < kGroupLanes; step *= 2) {
    const T below = shuffle(value, greater(lane_index() - step, 0));
    if (lane_index() >= step) value += below;
  }
  return value;
}

// Over each run of `lanes` threads, a power of two. The whole block must call it. `exchange` has a
// float for each group, and is not free for another use until after the next barrier.
HOTOPS_DEVICE float thread_sum(float value, int lanes, float* exchange) {
  if (lanes <= kGroupLanes) return lane_sum(value, lanes);
  value = lane_sum(value);
  if (lane_index() == 0) exchange[group_index()] = value;
  block_barrier();
  const int groups = lanes / kGroupLanes;
  const float* own = exchange + (group_index() & -groups);
  float total = 0;
#pragma unroll 4
  for (int group = 0; group < groups; group += 2) total += own[group] + own[group + 1];
  return total;
}

}  // namespace hotops::gpu
