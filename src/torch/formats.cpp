#include "torch/formats.h"

#include <cstring>

#include "hotops/error.h"
#include "hotops/weight.h"
#include "torch/refusal.h"

namespace hotops::torch_host {
namespace {

template <class Enum>
Enum enumerator(int64_t number, Enum last) {
  if (number < 0 || number > static_cast<int64_t>(last)) throw ArgumentError("no such format");
  return static_cast<Enum>(number);
}

struct Numbers {
  int64_t rows, depth, encoding, offsets, scale_dtype, super_dtype, int8_activations, group_size,
      super_group_size, fp8_activations;

  explicit Numbers(const int64_t* list) { memcpy(static_cast<void*>(this), list, sizeof(*this)); }

  WeightFormat format() const {
    return {enumerator(encoding, Encoding::e2m1),
            enumerator(offsets, Offsets::mins),
            enumerator(scale_dtype, DType::float8_e4m3),
            enumerator(super_dtype, DType::float8_e4m3),
            int8_activations != 0,
            group_size,
            super_group_size,
            fp8_activations != 0};
  }
};

constexpr size_t kNumberCount = sizeof(Numbers) / sizeof(int64_t);

}  // namespace

// The bytes are [a matrix's] or [experts, a matrix's].
void Formats::describe(Tensor& tensor) {
  if (used_ + kNumberCount > numbers_.size() || !tensor || tensor.dtype != DType::uint8) return;
  const Numbers numbers(&numbers_[used_]);
  used_ += kNumberCount;
  const WeightFormat format = numbers.format();
  const int64_t bytes = packed_bytes(format, numbers.rows, numbers.depth);
  const bool is_whole = (tensor.rank == 1 || tensor.rank == 2) && tensor.size(-1) == bytes &&
                        numbers.rows >= 0 && (bytes == 0 || tensor.stride(-1) == 1);
  const bool has_gaps = tensor.rank == 2 && tensor.elements() > bytes && tensor.stride(0) != bytes;
  if (!is_whole || has_gaps) throw ArgumentError("a packed weight's bytes do not fit its format");
  tensor = tensor.rank == 1
               ? packed_weight(tensor.data, format, tensor.device, {numbers.rows, numbers.depth})
               : packed_weight(tensor.data, format, tensor.device,
                               {tensor.size(0), numbers.rows, numbers.depth});
}

// For hotops._packed, through ctypes. Returns -1 after a refusal.
extern "C" __attribute__((visibility("default"))) int64_t hotops_packed_bytes(const int64_t* list) {
  const Numbers numbers(list);
  try {
    return packed_bytes(numbers.format(), numbers.rows, numbers.depth);
  } catch (const ArgumentError& error) {
    remember_refusal(error);
    return -1;
  }
}

}  // namespace hotops::torch_host
