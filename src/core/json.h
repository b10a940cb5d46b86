// Writes the JSON that the control functions answer with.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/text.h"

namespace hotops {

class Json {
 public:
  Json(const char* string) : Json(std::string(string)) {}  // NOLINT: implicit
  Json(const std::string& string) : text_("\"") {          // NOLINT: implicit
    constexpr std::string_view kDigits = "0123456789abcdef";
    for (const unsigned char c : string) {
      const bool plain = c >= ' ' && c != '"' && c != '\\';
      text_ += plain ? text(c) : text("\\u00", kDigits[c / 16], kDigits[c % 16]);
    }
    text_ += '"';
  }
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Json(Number number) : text_(text(std::boolalpha, number)) {}  // NOLINT: implicit

  template <class Item>
  static Json array(const std::vector<Item>& items) {
    std::string list;
    for (const Item& item : items) list += (list.empty() ? "" : ",") + Json(item).text_;
    return raw("[" + list + "]");
  }

  static Json object(const std::vector<std::pair<std::string, Json>>& members) {
    std::string list;
    for (const auto& [key, value] : members) {
      list += (list.empty() ? "" : ",") + Json(key).text_ + ":" + value.text_;
    }
    return raw("{" + list + "}");
  }

  const std::string& str() const { return text_; }

 private:
  static Json raw(std::string json) {
    Json value(0);
    value.text_ = std::move(json);
    return value;
  }

  std::string text_;
};

}  // namespace hotops
