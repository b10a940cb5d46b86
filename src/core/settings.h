// The HOTOPS_* environment variables.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "hotops/hardware.h"

namespace hotops {

class Settings {
 public:
  // The environment as it was at first use, or at the last reload(). Throws if a value is wrong.
  static std::shared_ptr<const Settings> current();
  static void reload();

  Settings();

  CpuIsa cpu_isa() const { return cpu_isa_; }
  bool debug() const { return debug_; }
  const Hardware& hardware(Device device) const;

 private:
  CpuIsa cpu_isa_;
  GpuTier tier_cap_;
  std::optional<Hardware> profile_;
  bool debug_;

  mutable std::mutex mutex_;
  mutable std::map<int, Hardware> cards_;
};

}  // namespace hotops
