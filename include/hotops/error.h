// Ops throw before they write anything. Each message names the op and the argument.
#pragma once

#include <stdexcept>

namespace hotops {

using ArgumentError = std::invalid_argument;  // a wrong shape, dtype, device, option or setting
using IndexError = std::out_of_range;         // a slot, page or position past the end
using DeviceError = std::runtime_error;       // no kernel fits, or the driver refused

}  // namespace hotops
