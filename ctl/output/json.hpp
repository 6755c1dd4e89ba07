// Writes JSON on one line, with the keys in the order given.
#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace agentgpu::ctl {

class Json {
 public:
  static Json object() { return {'{', '}'}; }
  static Json array() { return {'[', ']'}; }

  // NOLINTBEGIN(google-explicit-constructor): so that `set` and `push` take plain values.
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(std::integral auto value) : text_(std::to_string(value)) {}
  Json(double value);
  Json(std::nullptr_t) : text_("null") {}
  template <typename Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json(nullptr)) {}
  // NOLINTEND(google-explicit-constructor)

  Json& set(std::string_view key, const Json& value) { return append(Json(key).text_ + ": " + value.text_); }
  Json& push(const Json& value) { return append(value.text_); }

  [[nodiscard]] const std::string& text() const { return text_; }
  // As a line of standard output.
  void print() const;

 private:
  Json(char open, char close) : text_{open, close} {}

  Json& append(const std::string& item);

  std::string text_;
};

}  // namespace agentgpu::ctl
