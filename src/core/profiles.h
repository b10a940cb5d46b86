// Descriptions of cards that need not be present.
#pragma once

#include <string>

#include "hotops/hardware.h"

namespace hotops {

// Throws, listing the known names, if there is none.
Hardware find_profile(const std::string& name);

}  // namespace hotops
