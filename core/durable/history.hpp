// Reads one key's steps, and the rules that they ran, from a journal. It changes no file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "journal/reader.hpp"
#include "shm/records.hpp"

namespace agentgpu::core {

using NamedValues = std::vector<std::pair<std::string, int64_t>>;

struct PastRule {
  uint32_t line = 0;  // In the text of that version.
  std::string state;  // Where it ran.
  std::string on;     // Empty for an automatic one.
  std::string when;
  std::string target;
  bool is_global = false;
};

struct PastStep {
  int64_t wall_ns = 0;
  std::string space = {};
  uint64_t run = 0;                      // 0 if the key had no session.
  shm::Cause cause = shm::Cause::kNone;  // None: the session was forgotten.
  std::string name = {};                 // Of the event, or of the program to open.
  NamedValues fields = {};
  uint32_t answered_call = 0;
  uint32_t index = 0;

  shm::Status status = shm::Status::kApplied;
  shm::Reason reason = shm::Reason::kNone;  // Of a refusal or a fault.
  std::string subject = {};

  std::string program = {};
  uint32_t version = 0;
  std::string from = {};
  std::string to = {};
  bool is_final = false;
  std::vector<PastRule> rules = {};
  uint32_t more_rules = 0;  // Automatic moves beyond those that a journal records.
  uint32_t issued_call = 0;
  std::string effect = {};
  // The vars that it changed. An open's are those that differ from the program's as its round ends, and that
  // no other step of the round changed. In formats 1 and 2, the last step of a round has all of its changes.
  NamedValues changes = {};
};

struct History {
  std::vector<PastStep> steps;       // The oldest first.
  uint64_t earlier_steps = 0;        // How many older ones were left out for `steps_max`.
  std::vector<std::string> live_in;  // The namespaces where the key has a session at the end.
  int64_t since_wall_ns = 0;         // Where the journal starts.
};

// Keeps the latest `steps_max`. Throws journal::Damage.
History read_history(journal::Reader& reader, shm::Key key, size_t steps_max);

}  // namespace agentgpu::core
