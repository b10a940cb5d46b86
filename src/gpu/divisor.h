#pragma once

#include "gpu/intrinsics.h"

namespace hotops::gpu {

// Divides numbers from 0 to 2^31 - 1 with one multiplication. A GPU has no instruction to divide,
// and the routine that stands in for one shows in a kernel of a few microseconds.
class Divisor {
 public:
  struct Parts {
    int quotient;
    int remainder;
  };

  explicit Divisor(int64_t value = 1) : value_(static_cast<int>(value)) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    factor_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, static_cast<uint64_t>(value)));
  }

  HOTOPS_INLINE int value() const { return value_; }

  HOTOPS_DEVICE Parts split(uint32_t n) const {
    const int quotient = static_cast<int>(uint64_t{n} * factor_ >> shift_);
    return {quotient, static_cast<int>(n) - quotient * value_};
  }

 private:
  int value_;
  uint32_t factor_;
  int shift_ = 31;
};

}  // namespace hotops::gpu
