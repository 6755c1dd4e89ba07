#include "ctl/runs/records.hpp"

#include <fmt/format.h>

#include <charconv>
#include <stdexcept>

#include "ctl/output/json.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr size_t kEscapeBytes = 6;

// The upper six bits of the "\uXXXX" that `text` starts with, or 0.
unsigned escape_class(std::string_view text) {
  unsigned code = 0;
  if (text.size() >= kEscapeBytes && text.starts_with("\\u"))
    std::from_chars(text.data() + 2, text.data() + kEscapeBytes, code, 16);
  return code & 0xFC00;
}

// Moves a string, with its quotes, from the start of `rest` to `out`.
void move_string(std::string_view& rest, std::string& out) {
  constexpr unsigned kHigh = 0xD800;
  constexpr unsigned kLow = 0xDC00;
  size_t at = 1;
  while (at < rest.size() && rest[at] != '"') {
    if (rest[at] != '\\') {
      ++at;
    } else if (const unsigned half = escape_class(rest.substr(at)); half != kHigh && half != kLow) {
      at += 2;
    } else if (half == kHigh && escape_class(rest.substr(at + kEscapeBytes)) == kLow) {
      at += 2 * kEscapeBytes;
    } else {
      out.append(rest.substr(0, at)) += '\\';
      rest.remove_prefix(at);
      at = kEscapeBytes;
    }
  }
  const std::string_view last = rest.substr(0, at + 1);
  out += last;
  rest.remove_prefix(last.size());
}

bool is_beyond_json(std::string_view word) {
  if (word == "NaN" || word.ends_with("Infinity")) return true;
  if (word.find_first_not_of("-0123456789") != std::string_view::npos) return false;
  int64_t negative = 0;
  uint64_t positive = 0;
  const auto read = word.starts_with('-') ? std::from_chars(word.begin(), word.end(), negative)
                                          : std::from_chars(word.begin(), word.end(), positive);
  return read.ec == std::errc::result_out_of_range;
}

std::string as_plain_json(std::string_view rest, int nesting_max) {
  std::string out;
  out.reserve(rest.size());
  for (int depth = 0; !rest.empty();) {
    if (rest.front() == '"') {
      move_string(rest, out);
      continue;
    }
    const std::string_view word = rest.substr(0, std::max<size_t>(rest.find_first_of("\"{}[],: \t\r\n"), 1));
    depth += static_cast<int>(word == "{" || word == "[") - static_cast<int>(word == "}" || word == "]");
    if (depth > nesting_max)
      throw std::invalid_argument(fmt::format("it is nested more than {} deep", nesting_max));
    if (is_beyond_json(word)) {
      out += fmt::format("\"{}\"", word);
    } else {
      out += word;
    }
    rest.remove_prefix(word.size());
  }
  return out;
}

}  // namespace

std::string_view call_id_in(std::string_view key) {
  for (const std::string_view prefix : {kToolCallPrefix, kSubAgentPrefix}) {
    if (key.starts_with(prefix)) return key.substr(prefix.size());
  }
  return {};
}

std::string call_id_of(const Record& reply, uint64_t run, size_t index) {
  if (reply.contains("id")) return fmt::format("{}-{}", reply.value("id", ""), index);
  return fmt::format("{}-{}-{}", run, reply.value("call", uint64_t{0}) + 1, index);
}

Record parse_record(std::string_view data) { return Record::parse(as_plain_json(data, kNestingMax)); }

Record parse_exactly(std::string_view text, int nesting_max) {
  if (as_plain_json(text, nesting_max) != text)
    throw std::invalid_argument(
        "it has NaN, an infinity, half a surrogate pair or an integer beyond 64 bits");
  try {
    return Record::parse(text);
  } catch (const Record::exception& error) {
    const std::string_view cause = error.what();
    throw std::invalid_argument(std::string(cause.substr(cause.find("] ") + 2)));
  }
}

std::string text_of(const Record& value) { return Json::of(value).text(); }

}  // namespace agentgpu::ctl::runs
