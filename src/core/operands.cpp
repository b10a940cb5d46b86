#include "core/operands.h"

#include <algorithm>
#include <string_view>

#include "core/text.h"
#include "hotops/error.h"

namespace hotops {

Operands::Operands(const char* op) : op_(op) {
  constexpr int kEnoughForEveryOp = 16;
  operands_.reserve(kEnoughForEveryOp);
}

size_t Operands::add(const char* name, const Tensor& tensor) {
  const Operand added{name, &tensor, ByteRange(tensor)};
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Operand& known = operands_[i];
    if (!known.range.meets(added.range)) continue;
    const bool same_range =
        known.range.begin == added.range.begin && known.range.end == added.range.end;
    if (same_range && std::string_view(name) == known.name) return i;
    if (known.written) require_apart(known, added);
  }
  operands_.push_back(added);
  return operands_.size() - 1;
}

void Operands::mark_written(size_t operand, std::initializer_list<const char*> in_place_of) {
  Operand& written = operands_[operand];
  written.written = true;
  size_t count = 0;
  for (const char* name : in_place_of) written.in_place_of.at(count++) = name;
  for (const Operand& other : operands_) {
    if (&other != &written && other.range.meets(written.range)) require_apart(written, other);
  }
}

std::vector<ByteRange> Operands::written_ranges() const {
  std::vector<ByteRange> ranges;
  for (const Operand& operand : operands_) {
    if (operand.written) ranges.push_back(operand.range);
  }
  return ranges;
}

void Operands::require_apart(const Operand& written, const Operand& other) const {
  const auto& allowed = written.in_place_of;
  const bool may_replace =
      std::count(allowed.begin(), allowed.end(), std::string_view(other.name)) > 0;
  if (may_replace && is_in_place(*written.tensor, *other.tensor)) return;
  if (!overlap(*written.tensor, *other.tensor)) return;
  throw ArgumentError(text(op_, ": ", written.name, " overlaps ", other.name,
                           ", needs memory of its own",
                           may_replace ? " or to be exactly in place" : ""));
}

}  // namespace hotops
