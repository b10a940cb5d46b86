// Newer versions of torch turn every C++ exception into a RuntimeError. Remembering the last
// refusal lets Python raise ValueError and IndexError on all of them.
#pragma once

#include <stdexcept>

namespace hotops::torch_host {

void remember_refusal(const std::logic_error& error);

}  // namespace hotops::torch_host
