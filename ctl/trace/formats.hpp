// The readers of each format. A JSON one returns false for a record that is not its own.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "ctl/trace/collection.hpp"
#include "ctl/trace/input.hpp"
#include "ctl/trace/parser.hpp"

namespace agentgpu::ctl::trace {

// `file` is its number, from 1. Throws `NotATrace` if no line comes close to the header.
void read_csv(Input& input, uint32_t file, Collection& collection);

// OTLP, Tempo, Jaeger and flat lists.
bool read_span(const Record& record, Collection& collection);
bool read_log_record(Value record, Collection& collection);

bool read_langfuse(const Record& record, Collection& collection);
bool read_tau2_simulation(Value record, Collection& collection);

// The entries of a LiteLLM log that name no session are one, which is named after the file.
class LiteLlmLogs {
 public:
  void start_file(const std::string& path);
  bool read(Value entry, Collection& collection);

 private:
  uint32_t session_of(uint64_t first_entry, Sessions& sessions);

  std::string path_;
  std::optional<uint32_t> session_;
  std::map<uint64_t, uint32_t> sessions_by_first_entry_;
  std::map<std::string, std::string> folders_by_name_;
};

}  // namespace agentgpu::ctl::trace
