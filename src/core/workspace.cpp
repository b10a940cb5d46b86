#include "core/numerics.h"
#include "core/text.h"
#include "hotops/context.h"
#include "hotops/error.h"

namespace hotops {

void* Workspace::scratch(Device /*device*/, size_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(buffer_);
  const size_t offset = round_up(start + used_, size_t{64}) - start;
  if (offset + bytes > bytes_) {
    throw ArgumentError(
        text("the workspace has ", bytes_, " bytes, needs at least ", offset + bytes));
  }
  used_ = offset + bytes;
  return static_cast<char*>(buffer_) + offset;
}

}  // namespace hotops
