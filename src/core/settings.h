// The HOTOPS_* environment variables.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/tuned_table.h"

namespace hotops {

class Settings {
 public:
  // The environment as it was at first use, or at the last reload(). Throws if a value is wrong.
  static std::shared_ptr<const Settings> current();
  static void reload();

  Settings();

  CpuIsa cpu_isa() const { return cpu_isa_; }
  bool debug() const { return debug_; }
  bool batch_invariant() const { return batch_invariant_; }
  const Card& card(Device device) const;
  TunedTable tuned_table(Device device) const;

 private:
  Hardware capped(Hardware card) const;

  CpuIsa cpu_isa_;
  GpuTier tier_cap_;
  std::optional<Hardware> profile_;
  bool debug_;
  bool batch_invariant_;
  std::string tuning_folder_;

  mutable std::mutex mutex_;
  mutable std::map<int, Card> cards_;
};

}  // namespace hotops
