// The registers that are in sight within a kernel's nested braces.
#pragma once

#include <charconv>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "tests/emulator/parser/module.hpp"

namespace agentgpu::emulator {

class Scopes {
 public:
  void open() { scopes_.emplace_back(); }
  void close() { scopes_.pop_back(); }
  [[nodiscard]] bool is_open() const { return !scopes_.empty(); }
  [[nodiscard]] uint32_t registers() const { return registers_; }

  void declare(std::string_view name, Term::Kind kind) {
    scopes_.back().singles[name] = {kind, registers_++};
  }

  // `%r<3>` declares %r0, %r1 and %r2.
  void declare_range(std::string_view stem, uint32_t count) {
    scopes_.back().ranges[stem] = {registers_, count};
    registers_ += count;
  }

  [[nodiscard]] std::optional<Term> find(std::string_view name) const {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    uint32_t index = UINT32_MAX;
    std::from_chars(name.data() + stem.size(), name.data() + name.size(), index);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto single = scope->singles.find(name); single != scope->singles.end())
        return single->second;
      if (const auto range = scope->ranges.find(stem);
          range != scope->ranges.end() && index < range->second.count)
        return Term{Term::Kind::kRegister, range->second.first + index};
    }
    return std::nullopt;
  }

 private:
  struct Range {
    uint32_t first;
    uint32_t count;
  };
  struct Scope {
    std::map<std::string_view, Term> singles;
    std::map<std::string_view, Range> ranges;
  };

  std::vector<Scope> scopes_;
  uint32_t registers_ = 0;
};

}  // namespace agentgpu::emulator
