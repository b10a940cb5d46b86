// Block-wide selection among 64-bit ranks. All of it is integer work, so no order of threads
// matters.
#pragma once

#include "gpu/reduce.h"

namespace hotops::gpu {

// Lives in shared memory. The whole block calls each function, and gets the same result.
class Selector {
 public:
  HOTOPS_DEVICE uint64_t max(uint64_t value) {
    return reduce(value, [](uint64_t x) { return group_max(x); });
  }

  HOTOPS_DEVICE uint64_t sum(uint64_t value) {
    return reduce(value, [](uint64_t x) {
      for (int mask = kGroupLanes / 2; mask > 0; mask /= 2) {
        x += uint64_t{shuffle_xor(static_cast<uint32_t>(x >> 32), mask)} << 32 |
             shuffle_xor(static_cast<uint32_t>(x), mask);
      }
      return x;
    });
  }

  // The k-th largest of a few distinct ranks. Each counts those above it.
  HOTOPS_DEVICE uint64_t kth_of(const uint64_t* ranks, int count, int k) {
    for (int i = thread_index(); i < count; i += thread_count()) {
      int above = 0;
#pragma unroll 8
      for (int j = 0; j < count; ++j) above += ranks[j] > ranks[i] ? 1 : 0;
      if (above == k - 1) kth_ = ranks[i];
    }
    block_barrier();
    return kth_;
  }

  // A floor that k of the ranks reach, and at most `spare` more, found a byte at a time.
  // for_each(body) must call body on this thread's share of them. They are distinct, and at least
  // k.
  template <class ForEach>
  HOTOPS_DEVICE uint64_t floor_of_top(int k, ForEach for_each, int spare = 0) {
    uint64_t floor = 0;
    for (int shift = 56; k > 0; shift -= 8) {
      for (int digit = thread_index(); digit < kDigits; digit += thread_count()) counts_[digit] = 0;
      block_barrier();
      for_each([&](uint64_t rank) {
        if ((rank ^ floor) >> shift < kDigits) atomic_add(counts_ + (rank >> shift) % kDigits, 1);
      });
      block_barrier();
      if (group_index() == 0) find_digit(k, spare);
      block_barrier();
      floor |= static_cast<uint64_t>(digit_) << shift;
      k = still_wanted_;
    }
    return floor;
  }

 private:
  static constexpr int kDigits = 256;

  template <class InGroup>
  HOTOPS_DEVICE uint64_t reduce(uint64_t value, InGroup in_group) {
    value = in_group(value);
    block_barrier();
    if (lane_index() == 0) exchange_[group_index()] = value;
    block_barrier();
    return in_group(lane_index() < group_count() ? exchange_[lane_index()] : 0);
  }

  // The digit of the k-th largest, and how many of that digit's ranks are wanted: 0 for all.
  HOTOPS_DEVICE void find_digit(int k, int spare) {
    constexpr int kLaneDigits = kDigits / kGroupLanes;
    const int highest = kDigits - 1 - lane_index() * kLaneDigits;
    int own = 0;
    for (int i = 0; i < kLaneDigits; ++i) own += counts_[highest - i];
    int above = running_sum(own) - own;
    for (int i = 0; i < kLaneDigits; ++i) {
      const int through = above + counts_[highest - i];
      if (above < k && k <= through) {
        digit_ = highest - i;
        still_wanted_ = through <= k + spare ? 0 : k - above;
      }
      above = through;
    }
  }

  uint64_t exchange_[kGroupLanes];
  uint64_t kth_;
  int counts_[kDigits];
  int digit_;
  int still_wanted_;
};

}  // namespace hotops::gpu
