#pragma once

namespace hotops {

// HOTOPS_BATCH_INVARIANT=1: the order of a token's sums must not depend on the other tokens.
bool is_batch_invariant();

}  // namespace hotops
