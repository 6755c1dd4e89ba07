#include "daemon/settings/config.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>

#include "program/program.hpp"
#include "program/suggest.hpp"
#include "program/toml_limits.hpp"

namespace agentgpu::daemon {
namespace {

std::string with(char to, char from, std::string text) {
  std::ranges::replace(text, from, to);
  return text;
}

// Given the stream itself, toml++ would seek in it, and so take a pipe for an empty file.
std::string text_of(std::istream& file, const std::string& path) {
  constexpr std::streamsize kBytesMax = 1 << 20;
  std::string text(kBytesMax + 1, '\0');
  file.read(text.data(), kBytesMax + 1);
  if (file.gcount() > kBytesMax) throw ConfigError(path + ": a config file may have 1 MiB at most");
  text.resize(static_cast<size_t>(file.gcount()));
  return text;
}

// As it would be written after its flag.
std::string word_of(const toml::node& value, const std::string& place) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* flag = value.as_boolean()) return flag->get() ? "true" : "false";
  // 0o660 would reach `socket_mode` as 432.
  const auto* number = value.as_integer();
  if (number != nullptr && number->flags() == toml::value_flags::none) return std::to_string(number->get());
  throw ConfigError(place + ": a value is a string, a decimal integer, true, false, or a list of those");
}

}  // namespace

std::vector<ConfigEntry> read_config(std::istream& file, const std::string& path,
                                     const std::vector<std::string>& flags) try {
  std::vector<std::string> keys;
  keys.reserve(flags.size());
  for (const std::string& flag : flags) keys.push_back(with('_', '-', flag));

  std::vector<ConfigEntry> entries;
  const std::string text = text_of(file, path);
  program::screen(text);
  const toml::table table = toml::parse(text);
  for (const auto& [key, value] : table) {
    const std::string place = fmt::format("{}:{}", path, key.source().begin.line);
    if (value.is_table()) throw ConfigError(place + ": the file has no sections; keys stand at the top");
    if (std::ranges::count(keys, key.str()) == 0) {
      throw ConfigError(fmt::format("{}: unknown key {}{}", place, program::quote(key.str()),
                                    program::suggest(key.str(), keys)));
    }
    ConfigEntry entry{with('-', '_', std::string(key.str())), {}, place};
    if (const toml::array* list = value.as_array()) {
      for (const toml::node& item : *list) entry.values.push_back(word_of(item, place));
    } else {
      entry.values.push_back(word_of(value, place));
    }
    if (!entry.values.empty()) entries.push_back(std::move(entry));
  }
  return entries;
} catch (const program::Error& error) {
  throw ConfigError(fmt::format("{}:{}: {}", path, error.line(), error.cause()));
} catch (const toml::parse_error& error) {
  throw ConfigError(fmt::format("{}:{}: {}", path, error.source().begin.line, error.description()));
}

}  // namespace agentgpu::daemon
