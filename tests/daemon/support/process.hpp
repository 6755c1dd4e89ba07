// Child processes, waiting for conditions, and scaling a test's size.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "shm/descriptor.hpp"

namespace agentgpu::test {

// For what should happen at once. No test measures speed by it.
inline constexpr std::chrono::seconds kPatience{60};

#ifdef AGENTGPU_SANITIZED
inline constexpr bool kIsSanitized = true;
#else
inline constexpr bool kIsSanitized = false;
#endif

// `usual`, or `sanitized` in such a build, times $AGENTGPU_SCALE.
int scaled(int usual, int sanitized);

// Ends the whole program, so a test that may call it has a ctest entry to itself.
[[noreturn]] void skip(std::string_view reason);

bool eventually(const std::function<bool()>& condition);

std::string contents_of(const std::string& path);
inline bool mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Runs `body` in a forked child, which exits with what it returns, or with 125 at its first failed check.
pid_t spawn(const std::function<int()>& body);
// Returns the exit code, or 128 plus the fatal signal. A child that outlasts `kPatience` is killed.
int wait_for(pid_t child);
bool has_ended(pid_t child);

// A forked child that takes turns with the test. It is killed if it is still there at the end.
class Child {
 public:
  // Hands the turn to the test, and returns with the next.
  using Pause = std::function<void()>;

  // Returns at the body's first pause.
  explicit Child(const std::function<void(const Pause&)>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // Lets it run: beside the test; to its next pause; to its end, which must be a good one.
  void release();
  void take_turn();
  void finish();

  void kill();
  [[nodiscard]] bool has_ended() const { return test::has_ended(pid_); }

 private:
  void await_pause();

  shm::Descriptor line_;
  pid_t pid_ = 0;
};

}  // namespace agentgpu::test
