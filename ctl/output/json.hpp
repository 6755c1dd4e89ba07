// A JSON value that keeps its keys in the order given, and prints as one line that is safe on a terminal.
#pragma once

#include <concepts>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace agentgpu::ctl {

class Json {
 public:
  static Json object() { return Json(nlohmann::json::value_t::object); }
  static Json array() { return Json(nlohmann::json::value_t::array); }
  static Json of(const nlohmann::json& value) {
    Json copy(nullptr);
    copy.value_ = value;
    return copy;
  }

  // NOLINTBEGIN(google-explicit-constructor): so that `set` and `push` take plain values.
  Json(std::string_view text) : value_(text) {}
  Json(const std::string& text) : value_(text) {}
  Json(const char* text) : value_(text) {}
  Json(std::integral auto value) : value_(value) {}
  Json(double value) : value_(value) {}
  Json(std::nullptr_t) {}
  template <typename Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json(nullptr)) {}
  // NOLINTEND(google-explicit-constructor)

  Json& set(std::string_view key, Json value);
  Json& push(Json value);

  // Bytes that aren't UTF-8 become U+FFFD.
  [[nodiscard]] std::string text() const;
  // As a line of standard output.
  void print() const;

 private:
  explicit Json(nlohmann::json::value_t type) : value_(type) {}

  nlohmann::ordered_json value_;
};

}  // namespace agentgpu::ctl
