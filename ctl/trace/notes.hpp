// What was skipped or assumed, counted by reason.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace agentgpu::ctl::trace {

enum class Note : uint8_t {
  kOtherSpan,
  kOtherLog,
  kOtherRequest,
  kOtherValue,
  kHealthCheck,
  kSimulatedUser,
  kScripted,
  kUnfinished,
  kDuplicate,
  kWrapped,
  kLoop,
  kStrayLog,
  kEmptySession,
  kNoOutput,
  kUnnamedTool,
  kCount,
};

class Notes {
 public:
  void count(Note note, uint64_t times = 1) { counts_[static_cast<size_t>(note)] += times; }
  // `cause` starts with the file's name.
  void skip_file(const std::string& cause);

  [[nodiscard]] std::vector<std::string> lines() const;

 private:
  std::array<uint64_t, static_cast<size_t>(Note::kCount)> counts_{};
  std::vector<std::string> files_;
  uint64_t more_files_ = 0;
};

}  // namespace agentgpu::ctl::trace
