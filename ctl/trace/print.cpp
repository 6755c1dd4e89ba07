#include "ctl/trace/print.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <optional>

#include "ctl/output/json.hpp"
#include "ctl/output/text.hpp"
#include "ctl/trace/cell.hpp"
#include "ctl/trace/trace.hpp"

namespace agentgpu::ctl {
namespace {

std::string seconds_text(int64_t time_ns) {
  const int64_t us = (std::abs(time_ns) + 500) / 1000;
  return fmt::format("{}{}.{:06}", time_ns < 0 && us > 0 ? "-" : "", us / 1'000'000, us % 1'000'000);
}

std::string count_text(std::optional<uint32_t> count, const char* unknown) {
  return count ? std::to_string(*count) : unknown;
}

void print_csv_row(const std::string& session, const trace::Call& call, bool is_first) {
  if (is_first) fmt::print("session,time_s,route,input_tokens,output_tokens,tool_calls\n");
  fmt::print("{},{},{},{},{},{}\n", trace::to_cell(session), seconds_text(call.time_ns),
             trace::to_cell(call.route), count_text(call.input_tokens, ""),
             count_text(call.output_tokens, ""), count_text(call.tool_calls, ""));
}

// The rows may be too many to build the object first.
void print_json_row(const std::string& session, const trace::Call& call, bool is_first) {
  fmt::print(
      R"({}{{"session": {}, "time_s": {}, "route": {}, "input_tokens": {}, "output_tokens": {}, "tool_calls": {}}})",
      is_first ? R"({"rows": [)" : ", ", Json(session).text(), seconds_text(call.time_ns),
      Json(call.route).text(), count_text(call.input_tokens, "null"), count_text(call.output_tokens, "null"),
      count_text(call.tool_calls, "null"));
}

}  // namespace

int run_trace(const Options& options, const TraceOptions& trace) {
  uint64_t calls = 0;
  uint64_t sessions = 0;
  std::string last_session;
  const auto notes =
      trace::for_each_call(trace.files, [&](const std::string& session, const trace::Call& call) {
        (options.json ? print_json_row : print_csv_row)(session, call, calls++ == 0);
        if (session == last_session) return;
        last_session = session;
        ++sessions;
      });

  if (options.json) {
    Json lines = Json::array();
    for (const std::string& note : notes) lines.push(note);
    fmt::print("], \"sessions\": {}, \"calls\": {}, \"notes\": {}}}\n", sessions, calls, lines.text());
  }
  flush_output();
  for (const std::string& note : notes) fmt::print(stderr, "agentgpuctl: {}\n", note);
  return kDone;
}

}  // namespace agentgpu::ctl
