#include "core/control.h"

#include <utility>

#include "core/backend.h"
#include "core/cub_tiles.h"
#include "core/kernel.h"
#include "core/profiles.h"
#include "core/settings.h"

namespace hotops {
namespace {

template <class Target, class Slots>
Json filled(const Slots& slots) {
  std::vector<const char*> targets;
  for (size_t level = 0; level < slots.size(); ++level) {
    if (slots[level] != nullptr) targets.push_back(name_of(static_cast<Target>(level)));
  }
  return Json::array(targets);
}

Json to_json(const LaunchRecord& record) {
  return Json::object({{"op", record.op},
                       {"kernel", record.kernel},
                       {"target", record.target},
                       {"shape", record.shape},
                       {"policy", record.policy},
                       {"why", record.launch.why},
                       {"threads", record.launch.threads},
                       {"registers", record.launch.registers},
                       {"shared_bytes", record.launch.shared_bytes},
                       {"candidates", Json::array(record.candidates)}});
}

Json to_json(const CubTile& tile) {
  const cub_rule::Row& row = cub_rule::row_of(tile.kernel);
  return Json::object({{"selector", row.algorithm},
                       {"kernel", row.part},
                       {"value_bytes", tile.value_bytes},
                       {"cub_threads", tile.cubs.threads},
                       {"cub_items", tile.cubs.items},
                       {"threads", tile.fitted.threads},
                       {"items", tile.fitted.items},
                       {"shared_bytes", tile.shared_bytes}});
}

// A profile, or "cuda:N" for that card with its tuned table.
Card card_to_plan_for(const std::string& name) {
  const std::string device = "cuda:";
  if (name.rfind(device, 0) == 0)
    return Settings::current()->card(Device::cuda(std::stoi(name.substr(device.size()))));
  Card card{find_profile(name)};
  card.hardware.batch_invariant = Settings::current()->batch_invariant();
  return card;
}

}  // namespace

const char* answer(const std::function<Json()>& body) {
  thread_local std::string reply;
  try {
    reply = Json::object({{"value", body()}}).str();
  } catch (const std::exception& error) {
    const bool bad_input = dynamic_cast<const ArgumentError*>(&error) != nullptr;
    reply = Json::object({{"error", error.what()}, {"bad_input", bad_input}}).str();
  }
  return reply.c_str();
}

Json to_json(const Hardware& hardware) {
  return Json::object({{"name", hardware.name},
                       {"tier", name_of(hardware.tier)},
                       {"sms", hardware.sms},
                       {"lanes", hardware.lanes},
                       {"threads_per_block", hardware.threads_per_block},
                       {"threads_per_sm", hardware.threads_per_sm},
                       {"registers_per_sm", hardware.registers_per_sm},
                       {"shared_bytes_per_block", hardware.shared_bytes_per_block},
                       {"shared_bytes_per_sm", hardware.shared_bytes_per_sm},
                       {"load_bytes", hardware.load_bytes},
                       {"l2_bytes", hardware.l2_bytes},
                       {"memory_bytes", hardware.memory_bytes},
                       {"bandwidth_gbps", hardware.bandwidth_gbps},
                       {"dependent_launch", hardware.dependent_launch}});
}

extern "C" {

const char* hotops_hardware(int gpu) {
  return answer([&] {
    if (gpu >= 0) return to_json(gpu_hardware(Device::cuda(gpu)));
    return Json::object({{"isa", name_of(cpu_isa())}});
  });
}

const char* hotops_gpu_code(int source, int machine) {
  return answer([&] {
    const GpuCode code{source, machine};
    return Json::object(
        {{"tier", name_of(code.tier())}, {"dependent_launch", code.has_dependent_launch()}});
  });
}

const char* hotops_kernels() {
  return answer([] {
    std::vector<std::pair<std::string, Json>> kernels;
    for (const KernelSlots* kernel : registered_kernels()) {
      kernels.emplace_back(kernel->name, Json::object({{"cpu", filled<CpuIsa>(kernel->cpu)},
                                                       {"gpu", filled<GpuTier>(kernel->gpu)}}));
    }
    return Json::object(kernels);
  });
}

// A compute capability of 0 stands for the profile's.
const char* hotops_cub_tiles(const char* card, int capability) {
  return answer([&] {
    const Hardware hardware = card_to_plan_for(card).hardware;
    if (capability == 0) capability = compute_capability_of(hardware);
    std::vector<Json> tiles;
    for (const CubTile& tile : cub_tiles(hardware, capability)) tiles.push_back(to_json(tile));
    return Json::object({{"compute_capability", text(capability / 10, ".", capability % 10)},
                         {"tiles", Json::array(tiles)}});
  });
}

const char* hotops_reload_settings() {
  return answer([] {
    Settings::reload();
    return true;
  });
}

const char* hotops_begin_trace(const char* plan_for) {
  return answer([&] {
    Inspection& inspection = Inspection::of_this_thread();
    if (inspection.trace) throw ArgumentError("this thread is being traced already");
    if (plan_for != nullptr) inspection.plan_for = card_to_plan_for(plan_for);
    inspection.trace.emplace();
    return true;
  });
}

const char* hotops_end_trace() {
  return answer([] {
    Inspection& inspection = Inspection::of_this_thread();
    std::vector<Json> records;
    for (const LaunchRecord& record : inspection.trace.value()) records.push_back(to_json(record));
    inspection.trace.reset();
    inspection.plan_for.reset();
    return Json::array(records);
  });
}

// Returns the policy that was forced before. An empty one leaves the choice to the selector.
const char* hotops_force(const char* kernel, const char* policy) {
  return answer([&] {
    auto& forced = Inspection::of_this_thread().forced;
    std::string previous = std::exchange(forced[kernel], policy);
    if (forced[kernel].empty()) forced.erase(kernel);
    return previous;
  });
}

}  // extern "C"

}  // namespace hotops
