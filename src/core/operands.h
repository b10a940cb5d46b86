// The tensors of one call. None that is written may overlap another.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <vector>

#include "core/overlap.h"

namespace hotops {

// Both methods throw as soon as they know of an overlap, so no op can forget to ask.
class Operands {
 public:
  explicit Operands(const char* op);

  const char* op() const { return op_; }

  // Returns the operand's number, which is the same when an argument is checked again.
  // The tensor must outlive the call's checks.
  size_t add(const char* name, const Tensor& tensor);

  // The op's kernels can write it in place of the inputs that are named.
  void mark_written(size_t operand, std::initializer_list<const char*> in_place_of);

  std::vector<ByteRange> written_ranges() const;

 private:
  struct Operand {
    const char* name;
    const Tensor* tensor;
    ByteRange range;
    bool written = false;
    std::array<const char*, 2> in_place_of{"", ""};
  };

  void require_apart(const Operand& written, const Operand& other) const;

  const char* op_;
  std::vector<Operand> operands_;
};

}  // namespace hotops
