#include "ops/attention/policy.h"

namespace hotops {

std::vector<AttentionPolicy> candidates(const Hardware& hardware, const PrefillShape& shape) {
  return {portable_attention(hardware, shape)};
}

}  // namespace hotops
