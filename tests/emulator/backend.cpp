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

struct Slot {
  KernelSlots* kernel;
  GpuTier tier;
  KernelSlots::Function function;
};

// By the name of a mutant, or by "" for the kernels as they are.
std::map<std::string, std::vector<Slot>>& offered() {
  static std::map<std::string, std::vector<Slot>> slots;
  return slots;
}

void fill(const std::vector<Slot>& slots) {
  for (const Slot& slot : slots) fill_slot(*slot.kernel, slot.tier, slot.function);
}

// Returns what they held.
std::vector<Slot> empty_all_slots() {
  std::vector<Slot> held;
  for (const KernelSlots* registered : registered_kernels()) {
    auto* kernel = const_cast<KernelSlots*>(registered);
    for (size_t tier = 0; tier < kernel->gpu.size(); ++tier) {
      held.push_back(
          {kernel, static_cast<GpuTier>(tier), std::exchange(kernel->gpu[tier], nullptr)});
    }
  }
  return held;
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

  // Kernels run one after the other here, so any launch may as well begin a graph.
  void set_last_parameter(const void* /*node*/, int /*count*/, void* /*value*/) override {}

  std::optional<GraphEnd> graph_end(void* /*stream*/) override {
    return questions_++ % 7 < 2 ? std::optional<GraphEnd>{} : GraphEnd{};
  }

  Hardware card;

 private:
  unsigned questions_ = 0;
};

EmulatedBackend backend;
GpuBackend* real_backend;
std::vector<Slot> real_slots;

// Loaded later, the real library would overwrite the emulated kernels.
GpuBackend* load_real_backend() {
  try {
    return &gpu_backend();
  } catch (const DeviceError&) {
    return nullptr;
  }
}

}  // namespace

bool offer_slot(const char* mutant, KernelSlots& kernel, GpuTier tier,
                KernelSlots::Function function) {
  offered()[mutant].push_back({&kernel, tier, function});
  return true;
}

extern "C" {

const char* hotops_start_emulator(const char* profile, unsigned seed, const char* mutant) {
  return answer([&] {
    if (installed_gpu_backend() == &backend) throw ArgumentError("the emulator is on already");
    const std::vector<Slot>& mutated = offered().at(mutant);
    backend.card = find_profile(profile);
    seed_order(seed);
    real_backend = load_real_backend();
    real_slots = empty_all_slots();
    fill(offered().at(""));
    fill(mutated);
    install_gpu_backend(&backend);
    Settings::reload();
    return true;
  });
}

const char* hotops_stop_emulator() {
  return answer([] {
    empty_all_slots();
    fill(real_slots);
    install_gpu_backend(real_backend);
    Settings::reload();
    return true;
  });
}

}  // extern "C"

}  // namespace hotops::emulator
