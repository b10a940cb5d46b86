// The private C functions behind hotops._control. Each returns JSON that lasts until the thread's
// next such call: {"value": ...}, or {"error": message, "bad_input": bool}.
#pragma once

#include <functional>

#include "core/json.h"
#include "hotops/hardware.h"

namespace hotops {

const char* answer(const std::function<Json()>& body);

Json to_json(const Hardware& hardware);

}  // namespace hotops
