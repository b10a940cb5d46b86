#include "core/profiles.h"

#include "core/text.h"
#include "hotops/error.h"

namespace hotops {

Hardware find_profile(const std::string& name) {
  constexpr int kKiB = 1024;
  constexpr int64_t kMiB = 1 << 20;
  constexpr int64_t kGiB = 1 << 30;
  const auto bi_v100 = [](const char* variant, int shared_bytes) {
    return Hardware{variant,      GpuTier::portable, 16, 64,       1024,      2048, 65536,
                    shared_bytes, 128 * kKiB,        16, 6 * kMiB, 32 * kGiB, 600};
  };
  std::string known;
  for (const Hardware& profile : {Hardware{"h200", GpuTier::sm90, 132, 32, 1024, 2048, 65536,
                                           227 * kKiB, 228 * kKiB, 16, 60 * kMiB, 139 * kGiB, 4800},
                                  bi_v100("bi-v100", 128 * kKiB), bi_v100("bi-v100-48k", 48 * kKiB),
                                  bi_v100("bi-v100-32k", 32 * kKiB)}) {
    if (profile.name == name) return profile;
    known += (known.empty() ? "" : ", ") + profile.name;
  }
  throw ArgumentError(text("no hardware profile is named '", name, "'; there are ", known));
}

}  // namespace hotops
