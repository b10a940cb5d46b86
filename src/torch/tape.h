// The CPU's counterpart of a CUDA graph: op calls, kept with their arguments to be run again
// without Python or torch's dispatcher. Whoever records a tape keeps its tensors' memory alive.
#pragma once

#include <functional>
#include <vector>

#include "hotops/context.h"

namespace hotops::torch_host {

using Tape = std::vector<std::function<void(Context&)>>;

// The tape that this thread's calls are added to, or null.
Tape* recording_tape();

}  // namespace hotops::torch_host
