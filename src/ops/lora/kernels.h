#pragma once

#include "core/kernel.h"
#include "hotops/lora.h"
#include "ops/lora/policy.h"

namespace hotops {

struct LoraProblem : LoraShape {
  static constexpr int kMaxSlices = 8;
  static constexpr int kMaxRank = 512;

  struct Part {
    View<2> a, b;  // their last axes are dense
    int64_t start = 0;
    int64_t columns = 0;
    int rank = 0;
    int first_rank = 0;  // where its products with A lie among a token's `ranks`
    float scale = 1;
  };

  View<1> out, x, y, indices;
  Part parts[kMaxSlices];
  int slices = 0;
  int64_t adapters = 0;
  Activation activation = Activation::none;

  // -1 for none, which an index past the end also gets where the host could not refuse it.
  HOTOPS_INLINE int64_t adapter_of(int64_t token) const {
    const int64_t index = indices ? indices.integer(token) : 0;
    return index >= 0 && index < adapters ? index : -1;
  }

  // The end of the run of tokens from `token` on that have its adapter.
  HOTOPS_INLINE int64_t end_of_run(int64_t token, int64_t end) const {
    const int64_t adapter = adapter_of(token);
    do ++token;
    while (token < end && adapter_of(token) == adapter);
    return token;
  }
};

extern Kernel<LoraProblem, LoraPolicy> lora_kernel;

// Calls body(T{}, W{}) for the dtypes of the activations and of the weights.
template <class Body>
void with_lora_types(const LoraShape& shape, Body&& body) {
  with_float_type(shape.dtype, [&](auto type) {
    shape.weight_dtype == shape.dtype ? body(type, type) : body(type, float{});
  });
}

}  // namespace hotops
