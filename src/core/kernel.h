// A kernel is a named slot that holds one function for each instruction set and GPU tier.
// Source files fill their slots as their library loads; run() picks among them.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/call.h"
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
    call.on_gpu() ? run_on_gpu(call, problem) : run_on_cpu(call, problem);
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

  void run_on_gpu(Call& call, const Problem& problem) const {
    const std::vector<LaunchPolicy> policies = fitting(call, problem);
    if (policies.empty()) {
      throw DeviceError(text(call.op(), ": no launch of ", name, " (", problem.describe(),
                             ") fits ", call.hardware().name));
    }
    const size_t best = call.winners().empty() ? 0 : tuned(call.winners(), problem, policies);
    const LaunchPolicy& policy =
        policies[call.inspected() ? inspect(call, problem, policies, best) : best];
    if (call.plans_only()) return;
    reinterpret_cast<GpuFunction>(gpu[static_cast<int>(policy.tier)])(call, problem, policy);
  }

  static std::string label(const LaunchPolicy& policy) {
    return name_of(policy.tier) + (" " + fields("threads", policy.threads)) + " " +
           policy.describe();
  }

  // The index of the stored winner, or 0 if there is none or it is no longer a candidate.
  size_t tuned(const Winners& winners, const Problem& problem,
               const std::vector<LaunchPolicy>& policies) const {
    const auto winner = winners.find(name + (" " + problem.describe()));
    for (size_t i = 1; winner != winners.end() && i < policies.size(); ++i) {
      if (label(policies[i]) == winner->second) return i;
    }
    return 0;
  }

  // Reports the launch, and returns the index of the policy to run.
  size_t inspect(Call& call, const Problem& problem, const std::vector<LaunchPolicy>& policies,
                 size_t best) const {
    LaunchRecord record{"", name, "", problem.describe(), "", policies.front()};
    for (const LaunchPolicy& policy : policies) record.candidates.push_back(label(policy));
    if (best > 0) record.launch.why = "tuned";
    const size_t chosen = call.steer(record).value_or(best);
    const char* why = record.launch.why;
    record.launch = policies[chosen];
    record.launch.why = why;
    record.target = name_of(record.launch.tier);
    record.policy = record.candidates[chosen];
    call.report(std::move(record));
    return chosen;
  }
};

}  // namespace hotops

// At namespace scope: makes `function` what `kernel` runs on a CpuIsa or a GpuTier.
#define HOTOPS_PROVIDE(kernel, target, function) \
  [[maybe_unused]] static const bool provides_##kernel = (kernel).provide(target, function)
