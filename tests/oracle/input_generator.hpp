// Inputs that mostly make sense for the state that a session is in.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/oracle/messages.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/oracle/world.hpp"

namespace oracle {

class InputGenerator {
 public:
  // `is_gentle` makes most values small. Others would soon take a preset past its limits.
  InputGenerator(Rng& rng, const World& world, bool is_gentle)
      : rng_(rng), world_(world), is_gentle_(is_gentle) {}

  // Makes the program's names available, also for use where they are unknown.
  void learn(const Program& program);

  // About `noise_percent` of the batch's inputs will be out of place or spoiled.
  void begin_batch(int noise_percent);

  Input next(const std::string& key);

  // For a caller that knows what it wants. It sets the key.
  Input open(const std::string& program);
  Input resume_or_close(Kind kind, const Session& session);
  Input event(const Session& session);
  bool noise() { return rng_.percent(noise_percent_); }
  [[nodiscard]] uint64_t last_known_run() const { return last_known_run_; }

 private:
  Input open() { return open(rng_.pick(programs_)); }
  Input for_no_session();
  Input for_session(const Session& session);
  const Event& choose_event(const Session& session);
  void spoil(Input& input, const Session& session);
  void add_stray_value(Input& input);
  int64_t any_value();
  int64_t next_seq(const Session& session);
  uint64_t own_run(const Session& session);
  uint64_t any_run();

  Rng& rng_;
  const World& world_;
  bool is_gentle_;
  std::vector<std::string> programs_;
  std::vector<std::string> events_;
  std::vector<std::string> value_names_;  // Of vars and fields.
  uint64_t last_known_run_ = 0;           // The sender has not yet heard of later ones.
  int noise_percent_ = 0;
};

}  // namespace oracle
