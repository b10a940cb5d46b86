#pragma once

#include "core/kernel.h"
#include "ops/screen/policy.h"

namespace hotops {

struct FillProblem : FillShape {
  View<1> codes, spans, weight;  // each then dense
};

struct ScreenProblem : ScreenShape {
  View<1> out, bounds;              // may be one tensor
  View<1> x, weight, codes, spans;  // each then dense
};

// Neither runs on the CPU.
extern Kernel<FillProblem, FillPolicy> fill_screen_kernel;
extern Kernel<ScreenProblem, ScreenPolicy> screen_kernel;

}  // namespace hotops
