// The policies that `hotops tune` found to beat the selectors' choices on one card.
#pragma once

#include <map>
#include <string>

#include "hotops/hardware.h"

namespace hotops {

// From a kernel's name and shape, with a space between them, to a policy's label.
using Winners = std::map<std::string, std::string>;

class TunedTable {
 public:
  // `card` is the device's own name, and `hardware` what policies are chosen for.
  TunedTable(const std::string& folder, std::string card, Hardware hardware);

  const std::string& path() const { return path_; }

  // Empty if there is no file. Throws if it is damaged, newer or for another card.
  Winners read() const;
  // The same, but such a file is named on stderr, once, and counts as empty.
  Winners read_or_warn() const;

  // Changes one entry of the file, atomically. An empty policy removes it.
  void store(const std::string& launch, const std::string& policy) const;

 private:
  std::string folder_;
  std::string card_;
  Hardware hardware_;
  std::string path_;
};

// A card as launches are chosen for it.
struct Card {
  Hardware hardware;
  Winners winners;
};

}  // namespace hotops
