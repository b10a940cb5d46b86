// The real norm, with its barriers removed.
#define MUTANT "no barrier"
#include "gpu/intrinsics.h"

#define block_barrier() void()
#include "ops/norm/norm.cu"
