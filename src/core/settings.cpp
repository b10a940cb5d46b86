#include "core/settings.h"

#include <algorithm>
#include <cstdlib>

#include "core/backend.h"
#include "core/invariance.h"
#include "core/profiles.h"
#include "core/text.h"
#include "hotops/error.h"

#ifndef HOTOPS_GPU_BUILD
#define HOTOPS_GPU_BUILD "the CPU"
#endif

namespace hotops {
namespace {

std::shared_ptr<const Settings> snapshot;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// The level that a variable names, or the highest if it is not set.
template <class Level>
Level cap(const char* name, Level highest) {
  const std::string value = variable(name);
  if (value.empty()) return highest;
  std::string known;
  for (int level = static_cast<int>(highest); level >= 0; --level) {
    if (value == name_of(static_cast<Level>(level))) return static_cast<Level>(level);
    known += text(known.empty() ? "" : ", ", name_of(static_cast<Level>(level)));
  }
  throw ArgumentError(text(name, " is '", value, "', needs one of ", known));
}

// A misspelt promise must not pass for none.
bool is_on(const char* name) {
  const std::string value = variable(name);
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw ArgumentError(text(name, " is '", value, "', needs 0 or 1"));
}

std::string tuning_folder() {
  if (!variable("HOTOPS_TUNING").empty()) return variable("HOTOPS_TUNING");
  const std::string cache = variable("XDG_CACHE_HOME");
  return (cache.empty() ? variable("HOME") + "/.cache" : cache) + "/hotops";
}

CpuIsa best_cpu_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef HOTOPS_WITHOUT_AVX512
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      const bool has_dot_products =
          __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
      return has_dot_products ? CpuIsa::avx512_bf16 : CpuIsa::avx512;
    }
#endif
    return CpuIsa::avx2;
  }
#endif
  return CpuIsa::baseline;
}

// The profile, wherever the card can honour it.
Hardware within(Hardware profile, const Hardware& card) {
  profile.tier = std::min(profile.tier, card.tier);
  profile.lanes = card.lanes;
  profile.dependent_launch &= card.dependent_launch;
  profile.memory_bytes = std::min(profile.memory_bytes, card.memory_bytes);
  profile.l2_bytes = std::min(profile.l2_bytes, card.l2_bytes);
  for (const auto limit : {&Hardware::sms, &Hardware::threads_per_block, &Hardware::threads_per_sm,
                           &Hardware::registers_per_sm, &Hardware::shared_bytes_per_block,
                           &Hardware::shared_bytes_per_sm}) {
    profile.*limit = std::min(profile.*limit, card.*limit);
  }
  return profile;
}

// A driver that is too old and a card without code both show here, at the card's first use.
Hardware describe_card(Device device) {
  GpuBackend& backend = gpu_backend();
  try {
    return backend.describe(device);
  } catch (const DeviceError& error) {
    throw DeviceError(text(error.what(), " (this build is for " HOTOPS_GPU_BUILD ")"));
  }
}

}  // namespace

Settings::Settings()
    : cpu_isa_(std::min(best_cpu_isa(), cap("HOTOPS_CPU_ISA", CpuIsa::avx512_bf16))),
      tier_cap_(cap("HOTOPS_GPU_TIER", GpuTier::sm90)),
      debug_(variable("HOTOPS_DEBUG") == "1"),
      batch_invariant_(is_on("HOTOPS_BATCH_INVARIANT")),
      tuning_folder_(tuning_folder()) {
  const std::string profile = variable("HOTOPS_HARDWARE");
  if (!profile.empty()) profile_ = find_profile(profile);
}

std::shared_ptr<const Settings> Settings::current() {
  if (auto settings = std::atomic_load(&snapshot)) return settings;
  reload();
  return std::atomic_load(&snapshot);
}

void Settings::reload() { std::atomic_store(&snapshot, std::make_shared<const Settings>()); }

Hardware Settings::capped(Hardware card) const {
  if (profile_) card = within(*profile_, card);
  card.tier = std::min(card.tier, tier_cap_);
  card.dependent_launch &= card.tier > GpuTier::portable;
  card.batch_invariant = batch_invariant_;
  return card;
}

const Card& Settings::card(Device device) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = cards_.find(device.gpu); known != cards_.end()) return known->second;
  const Hardware real = describe_card(device);
  Card card{capped(real)};
  card.winners = TunedTable(tuning_folder_, real.name, card.hardware).read_or_warn();
  return cards_[device.gpu] = std::move(card);
}

TunedTable Settings::tuned_table(Device device) const {
  const Hardware real = describe_card(device);
  return {tuning_folder_, real.name, capped(real)};
}

const char* name_of(CpuIsa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
  return kNames[static_cast<int>(isa)];
}

const char* name_of(GpuTier tier) {
  constexpr const char* kNames[] = {"portable", "sm80", "sm90"};
  return kNames[static_cast<int>(tier)];
}

Hardware gpu_hardware(Device device) { return Settings::current()->card(device).hardware; }

bool is_batch_invariant() { return Settings::current()->batch_invariant(); }

CpuIsa cpu_isa() { return Settings::current()->cpu_isa(); }

}  // namespace hotops
