// A kernel is a named slot that holds one function for each instruction set and GPU tier.
// Source files fill their slots as their library loads; run() picks among them.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/selection.h"
#include "hotops/error.h"

namespace hotops {

struct KernelSlots {
  using Function = void (*)();

  const char* name;
  std::array<Function, 4> cpu{};  // by CpuIsa
  std::array<Function, 3> gpu{};  // by GpuTier
};

// Every kernel that has a function so far.
const std::vector<const KernelSlots*>& registered_kernels();

// Out of line, so that a file built for a newer CPU runs none of its own code when it is loaded.
bool fill_slot(KernelSlots& kernel, CpuIsa isa, KernelSlots::Function function);
bool fill_slot(KernelSlots& kernel, GpuTier tier, KernelSlots::Function function);

template <class Problem, class LaunchPolicy>
class Kernel : public KernelSlots {
 public:
  using CpuFunction = void (*)(Call&, const Problem&);
  using GpuFunction = void (*)(Call&, const Problem&, const LaunchPolicy&);

  constexpr explicit Kernel(const char* name) : KernelSlots{name} {}

  bool provide(CpuIsa isa, CpuFunction function) {
    return fill_slot(*this, isa, reinterpret_cast<Function>(function));
  }
  bool provide(GpuTier tier, GpuFunction function) {
    return fill_slot(*this, tier, reinterpret_cast<Function>(function));
  }

  void run(Call& call, const Problem& problem) const {
    if (!call.on_gpu()) return run_on_cpu(call, problem);
    run_on_gpu(call, problem);
  }

  // Returns the policy that it chose.
  LaunchPolicy run_on_gpu(Call& call, const Problem& problem) const {
    const LaunchPolicy policy = select(call, problem);
    run_with(call, problem, policy);
    return policy;
  }

  // The same in two steps, for an op whose other kernels depend on this one's policy.
  LaunchPolicy select(const Call& call, const Problem& problem) const {
    const std::vector<LaunchPolicy> policies = fitting(call, problem);
    if (policies.empty()) {
      throw DeviceError(text(call.op(), ": no launch of ", name, " (", problem.describe(),
                             ") fits ", call.hardware().name));
    }
    return select_among(call, name, problem, policies);
  }
  void run_with(Call& call, const Problem& problem, const LaunchPolicy& policy) const {
    if (!call.plans_only())
      reinterpret_cast<GpuFunction>(gpu[static_cast<int>(policy.tier)])(call, problem, policy);
  }

  // The policies that the card can launch, best first.
  std::vector<LaunchPolicy> fitting(const Call& call, const Problem& problem) const {
    std::vector<LaunchPolicy> policies = candidates(call.hardware(), problem);
    const auto unfit = [&](const Policy& policy) {
      const bool built = call.plans_only() || gpu[static_cast<int>(policy.tier)] != nullptr;
      return !built || !fits(policy, call.hardware());
    };
    policies.erase(std::remove_if(policies.begin(), policies.end(), unfit), policies.end());
    return policies;
  }

 private:
  void run_on_cpu(Call& call, const Problem& problem) const {
    const char* target = name_of(call.cpu_isa());
    const auto function = reinterpret_cast<CpuFunction>(cpu[static_cast<int>(call.cpu_isa())]);
    if (function == nullptr) throw DeviceError(text(call.op(), ": no ", name, " for ", target));
    if (call.inspected()) call.report({"", name, target, problem.describe()});
    function(call, problem);
  }
};

}  // namespace hotops

// At namespace scope: makes `function` what `kernel` runs on a CpuIsa or a GpuTier.
#define HOTOPS_PROVIDE(kernel, target, function) \
  [[maybe_unused]] static const bool provides_##kernel = (kernel).provide(target, function)
