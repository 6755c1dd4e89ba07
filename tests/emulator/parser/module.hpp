// A PTX module as it is written. The parser knows the grammar and the scopes, but no instruction.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::emulator {

struct Term {
  enum class Kind : uint8_t {
    kNumber,
    kRegister,
    kCallParameter,  // Numbered among the registers.
    kSymbol          // A variable, a label, a function or a special register.
  };

  Kind kind = Kind::kNumber;
  int64_t number = 0;
  std::string_view symbol = {};
};

struct Operand {
  std::vector<Term> terms;  // Several in `{a, b}`, `(a, b)` and `a|b`.
  bool is_address = false;
  int64_t offset = 0;
};

inline constexpr uint32_t kNoFrame = UINT32_MAX;

// A line of the source, as `nvcc -lineinfo` tells it.
struct Frame {
  uint32_t file = 0;
  uint32_t line = 0;               // 0 for code that belongs to no one line.
  std::string_view function = {};  // A key of `Module::strings`, or empty in the kernel's own body.
  uint32_t caller = kNoFrame;      // Where it was inlined.
};

struct Statement {
  std::string_view text;
  std::string_view opcode;  // With its qualifiers.
  std::optional<Term> guard;
  bool is_guard_negated = false;
  std::vector<Operand> operands;
  uint32_t ptx_line = 0;
  uint32_t frame = kNoFrame;
  uint16_t used_bytes = 0xFFFF;  // nvcc widens some loads, and then says which bytes it needs.
};

struct Variable {
  static constexpr uint32_t kDynamic = 0;  // The `bytes` of shared memory whose size each launch gives.

  std::string_view name;
  uint32_t bytes = 0;
  uint32_t alignment = 0;
};

struct Entry {
  std::string_view name;
  std::vector<Variable> parameters;
  std::vector<Variable> shared;
  uint32_t threads_max = 1024;
  uint32_t registers = 0;
  std::vector<Statement> statements;
  std::map<std::string_view, uint32_t> labels;  // Each is before this statement.
};

struct Module {
  // Null if there is none.
  [[nodiscard]] const Entry* find(std::string_view entry) const;

  // The statement's source line, and then those of its callers.
  [[nodiscard]] std::vector<Frame> frames_of(const Statement& statement) const;
  [[nodiscard]] std::string function_of(const Frame& frame) const;
  // Indented lines for a message: the statement, and each frame's file and line.
  [[nodiscard]] std::string describe(const Statement& statement) const;

  std::unique_ptr<const std::string> text;  // All the views point into it.
  std::string_view target;
  std::vector<Entry> entries;
  std::vector<Frame> frames;
  std::map<uint32_t, std::string_view> files;
  std::map<std::string_view, std::string> strings;
};

// Throws Fault, with the line.
Module parse(std::string text);

}  // namespace agentgpu::emulator
