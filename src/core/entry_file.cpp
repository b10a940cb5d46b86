#include "core/entry_file.h"

#include <array>
#include <charconv>
#include <filesystem>
#include <fstream>

#include "hotops/error.h"

namespace hotops {
namespace {

constexpr uintmax_t kLargestFile = 4 << 20;
constexpr std::array<std::string_view, 4> kUnits = {"", "KiB", "MiB", "GiB"};

std::string trimmed(std::string_view string) {
  constexpr const char* kBlanks = " \t\r";
  string.remove_prefix(std::min(string.find_first_not_of(kBlanks), string.size()));
  return std::string(string.substr(0, string.find_last_not_of(kBlanks) + 1));
}

}  // namespace

EntryFile::EntryFile(std::string path, const std::string& kind, int newest)
    : path_(std::move(path)) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path_, error);
  if (error) refuse_line(0, text("is no file that can be read (", error.message(), ")"));
  if (size > kLargestFile) refuse_line(0, text("has over ", kLargestFile >> 20, " MiB"));
  std::ifstream stream(path_);
  if (!stream) refuse_line(0, "cannot be opened");

  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string line;
  for (int number = 1; std::getline(stream, line); ++number) {
    if (line.rfind(kByteOrderMark, 0) == 0) line.erase(0, kByteOrderMark.size());
    if (line.find('\0') != std::string::npos) refuse_line(number, "is not UTF-8 text");
    line = trimmed(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    const size_t colon = line.find(':');
    if (colon == std::string::npos) refuse_line(number, "is not of the form 'key: value'");
    const std::string key = trimmed(line.substr(0, colon));
    if (!lines_.emplace(key, number).second) refuse_line(number, text("repeats ", key));
    values_[key] = trimmed(line.substr(colon + 1));
    // A newer format may differ in every line after this one.
    if (key == kind) {
      const int64_t version = take_number(kind, 1, INT32_MAX);
      if (version > newest) refuse(kind, "format ", version, " needs a newer hotops");
    }
  }
  if (lines_.count(kind) == 0) refuse_line(0, text("has no line '", kind, ": ", newest, "'"));
}

std::string EntryFile::take(const std::string& key) {
  auto entry = values_.extract(key);
  if (entry.empty() || entry.mapped().empty()) refuse(key, "has no value for ", key);
  return entry.mapped();
}

int64_t EntryFile::take_number(const std::string& key, int64_t least, int64_t most) {
  const std::string value = take(key);
  int64_t number = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
  for (size_t unit = 0; unit < kUnits.size() && error == std::errc(); ++unit) {
    const int64_t scale = int64_t{1} << 10 * unit;
    const bool small = number >= 0 && number <= most / scale;
    if (trimmed(end) == kUnits[unit] && small && number * scale >= least) return number * scale;
  }
  const bool is_size = key.find("bytes") != std::string::npos;
  refuse(key, key, " is '", value, "', needs a whole number from ", least, " to ", most,
         is_size ? ", in bytes or followed by KiB, MiB or GiB" : "");
}

void EntryFile::refuse_line(int line, const std::string& problem) const {
  throw ArgumentError(text(path_, line > 0 ? text(", line ", line) : "", ": ", problem));
}

std::string size_entry(const char* key, int64_t bytes) {
  size_t unit = 0;
  for (; unit + 1 < kUnits.size() && bytes > 0 && bytes % 1024 == 0; ++unit) bytes /= 1024;
  return text(key, ": ", bytes, unit > 0 ? " " : "", kUnits[unit], "\n");
}

}  // namespace hotops
