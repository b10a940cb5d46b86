#include "core/kernel.h"

namespace hotops {
namespace {

std::vector<const KernelSlots*>& registry() {
  static std::vector<const KernelSlots*> kernels;
  return kernels;
}

bool enlist(const KernelSlots& kernel) {
  if (std::count(registry().begin(), registry().end(), &kernel) == 0) registry().push_back(&kernel);
  return true;
}

}  // namespace

const std::vector<const KernelSlots*>& registered_kernels() { return registry(); }

bool fill_slot(KernelSlots& kernel, CpuIsa isa, KernelSlots::Function function) {
  kernel.cpu[static_cast<int>(isa)] = function;
  return enlist(kernel);
}

bool fill_slot(KernelSlots& kernel, GpuTier tier, KernelSlots::Function function) {
  kernel.gpu[static_cast<int>(tier)] = function;
  return enlist(kernel);
}

}  // namespace hotops
