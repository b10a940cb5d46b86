#include "core/view.h"

namespace hotops {

Rows::Rows(const Tensor& tensor) : data(tensor.data) {
  for (int axis = tensor.rank - 2; axis >= 0 && tensor.elements() > 0; --axis) {
    if (tensor.size(axis) == 1) continue;
    const int last = axes - 1;
    if (size[last] > 1 && tensor.stride(axis) != size[last] * stride[last] && ++axes > kMaxAxes) {
      return;
    }
    if (size[axes - 1] == 1) stride[axes - 1] = tensor.stride(axis);
    size[axes - 1] *= tensor.size(axis);
  }
}

int64_t row_count(const Tensor& tensor) {
  int64_t rows = 1;
  for (int axis = 0; axis < tensor.rank - 1; ++axis) rows *= tensor.size(axis);
  return rows;
}

bool in_whole_packs(const Tensor& tensor) {
  if (!tensor) return true;
  int64_t steps = tensor.size(-1);
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    if (tensor.size(axis) > 1) steps |= tensor.stride(axis);
  }
  const bool dense = tensor.stride(-1) == 1;
  return dense && reinterpret_cast<uintptr_t>(tensor.data) % kPackBytes == 0 &&
         steps * size_of(tensor.dtype) % kPackBytes == 0;
}

}  // namespace hotops
