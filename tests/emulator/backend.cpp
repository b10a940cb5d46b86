// Puts the emulator in the place of the GPU library, and takes it out again.
#include "core/backend.h"

#include <map>
#include <utility>

#include "core/control.h"
#include "core/profiles.h"
#include "core/settings.h"
#include "machine.h"

namespace hotops::emulator {
namespace {

using Functions = decltype(KernelSlots::gpu);

// Whichever of the real and the emulated kernels are not in their slots.
std::map<KernelSlots*, Functions>& benched() {
  static std::map<KernelSlots*, Functions> kernels;
  return kernels;
}

class EmulatedBackend final : public GpuBackend {
 public:
  Hardware describe(Device /*device*/) override { return card; }
  Device make_current(Device device) override { return device; }
  bool takes_cpu_tensors() override { return true; }

  bool copy_to_host(void* host, const void* device, size_t bytes, void* /*stream*/) override {
    memcpy(host, device, bytes);
    return true;
  }

  Hardware card;
};

EmulatedBackend backend;
GpuBackend* benched_backend = &backend;

void swap_with_bench() {
  for (auto& [kernel, functions] : benched()) {
    const Functions incoming = std::exchange(functions, kernel->gpu);
    for (size_t tier = 0; tier < incoming.size(); ++tier) {
      fill_slot(*kernel, static_cast<GpuTier>(tier), incoming[tier]);
    }
  }
  GpuBackend* outgoing = installed_gpu_backend();
  install_gpu_backend(std::exchange(benched_backend, outgoing));
  Settings::reload();
}

// Loaded later, the real library would overwrite the emulated kernels.
void load_real_kernels() {
  try {
    gpu_backend();
  } catch (const DeviceError&) {  // NOLINT: there are none to make way for
  }
  for (const KernelSlots* kernel : registered_kernels()) {
    benched().try_emplace(const_cast<KernelSlots*>(kernel));
  }
}

}  // namespace

bool offer_slot(KernelSlots& kernel, GpuTier tier, KernelSlots::Function function) {
  benched()[&kernel][static_cast<int>(tier)] = function;
  return true;
}

extern "C" {

const char* hotops_start_emulator(const char* profile, unsigned seed) {
  return answer([&] {
    if (installed_gpu_backend() == &backend) throw ArgumentError("the emulator is on already");
    backend.card = find_profile(profile);
    seed_order(seed);
    load_real_kernels();
    swap_with_bench();
    return true;
  });
}

const char* hotops_stop_emulator() {
  return answer([] {
    swap_with_bench();
    return true;
  });
}

}  // extern "C"

}  // namespace hotops::emulator
