#include "program/suggest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "shm/limits.hpp"

namespace agentgpu::program {
namespace {

constexpr size_t kShownBytes = size_t{2} * limits::kNameBytes;

bool same_letter(char a, char b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; };
  return lower(a) == lower(b);
}

// Counts insertions, deletions, replacements and swaps of neighbours. Letter case is free.
size_t distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1);
  std::vector<size_t> old(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (same_letter(a[i - 1], b[j - 1]) ? 0 : 1)});
      if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

// As with "timeout_ms" for "timeout": too many edits for a slip of the finger, yet plainly meant.
bool extends(std::string_view longer, std::string_view shorter) {
  return shorter.size() >= 4 && longer.starts_with(shorter);
}

}  // namespace

std::string escape(std::string_view text) {
  // fmt also adds quotes and protects them and backslashes. Without that, escaping twice is harmless.
  const std::string literal = fmt::format("{:?}", text);
  std::string escaped;
  for (size_t i = 1; i + 1 < literal.size(); ++i) {
    if (literal[i] == '\\' && (literal[i + 1] == '\\' || literal[i + 1] == '"')) ++i;
    escaped += literal[i];
  }
  return escaped;
}

std::string quote(std::string_view text) {
  return fmt::format("'{}{}'", escape(text.substr(0, kShownBytes)), text.size() > kShownBytes ? "..." : "");
}

std::optional<std::string_view> nearest(std::string_view typed, std::span<const std::string_view> names) {
  if (typed.size() > kShownBytes) return std::nullopt;
  std::optional<std::string_view> best;
  size_t fewest_edits = SIZE_MAX;
  for (const std::string_view name : names) {
    const size_t edits = distance(typed, name);
    const bool is_close = edits <= (std::max(typed.size(), name.size()) + 1) / 3 || extends(typed, name) ||
                          extends(name, typed);
    if (is_close && edits < fewest_edits) {
      best = name;
      fewest_edits = edits;
    }
  }
  return best;
}

}  // namespace agentgpu::program
