// What the commands of this folder share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "client/query.hpp"
#include "ctl/output/json.hpp"
#include "ctl/sessions/commands.hpp"

namespace agentgpu::ctl {

// These two throw for a name that no program of the namespace has used. A query takes one program, so that is
// left to the caller. The programs are in rising order, and 0 stands for any.
std::vector<Name> programs_for(const Filter& filter, client::QueryResults& results);
client::Query query_for(const Filter& filter, client::QueryResults& results);

// Quoted, as it may hold spaces and line feeds; or the hash, if the open gave no text.
std::string key_phrase(std::string_view key, Session session);

// For root, who may have meant another user's sessions. Otherwise empty.
std::string namespace_hint(const Options& options);

// "2026-01-31T09:30:00.123456Z".
std::string timestamp(int64_t wall_ns);

// An input, in the terms of JSON Lines.
struct InputFacts {
  shm::Cause cause;
  std::string_view name;
  uint32_t answered_call;
  uint32_t index;

  [[nodiscard]] Json json() const;
  // `fields` goes after the event's name.
  [[nodiscard]] std::string phrase(std::string_view fields = {}) const;
};

// "unknown event 'faliure'".
std::string reason_phrase(shm::Reason reason, std::string_view subject);

}  // namespace agentgpu::ctl
