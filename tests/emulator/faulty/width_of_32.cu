// The real norm, with reductions that take a warp for a group of 32.
#define MUTANT "width of 32"
#include "gpu/intrinsics.h"

#define kGroupLanes warpSize
#include "gpu/reduce.h"
#undef kGroupLanes

#include "ops/norm/norm.cu"
