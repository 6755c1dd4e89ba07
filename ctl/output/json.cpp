#include "ctl/output/json.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "ctl/output/printable.hpp"

namespace agentgpu::ctl {

Json::Json(std::string_view text)
    : text_(printable(nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace))) {}

Json::Json(double value) : text_(nlohmann::json(value).dump()) {}

void Json::print() const { fmt::print("{}\n", text_); }

Json& Json::append(const std::string& item) {
  const char close = text_.back();
  text_.pop_back();
  if (text_.size() > 1) text_ += ", ";
  text_ += item;
  text_ += close;
  return *this;
}

}  // namespace agentgpu::ctl
