// The limits under which vLLM can serve a model on a card.
#pragma once

#include <cstdint>

#include "hotops/hardware.h"

namespace hotops::vllm_tree {

// One card's share of a model. hotops._vllm_patch.model mirrors this layout.
struct Footprint {
  int64_t weight_bytes;
  int64_t full_bytes_per_token;    // the KV cache of layers that see the whole context
  int64_t window_bytes_per_token;  // and of those that see a window
  int64_t window;
  int64_t state_bytes;  // of a sequence, in recurrent layers
  int64_t activation_bytes_per_token;
  int64_t vocabulary;
  int64_t positions;
};

struct ServingLimits {
  int length = 0;
  int sequences = 0;
  int batched_tokens = 0;
  int memory_percent = 0;
  int64_t working_bytes = 0;  // activations, logits and the runtime's own
  int64_t cache_bytes = 0;    // what is left for the KV cache and the states
};

// Takes the longest context that fits, if `length` is 0. Unless prompts are `chunked`, a batch must
// hold a whole one. Throws, saying how much is missing, if the model does not fit.
ServingLimits serving_limits(const Hardware& hardware, const Footprint& model, int length,
                             bool chunked);

}  // namespace hotops::vllm_tree
