// A flow's steps, from its log of calls and results. See python/agentgpu/_storage/flow_log.py.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "ctl/runs/stored_run.hpp"
#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

// Each call becomes a step of the transcript, which its result fills in.
class FlowLog {
 public:
  using ReadNested = std::function<std::optional<Transcript>(const std::string& key, bool may_be_under_way)>;

  FlowLog(DaemonLink& link, StoredRun& stored, Transcript& run, ReadNested read_nested)
      : link_(link), stored_(stored), run_(run), read_nested_(std::move(read_nested)) {}

  // Up to the record with that number.
  void read_ended_turn(int64_t turn, int64_t last);
  void read_turn_under_way(int64_t turn);
  // Those that no `receive` has taken. They go before the last end.
  void add_signals(int64_t turn);
  // Moves each step that another has made behind that one, and drops the internal ones that went well.
  // Nothing can be read afterwards.
  void arrange();

 private:
  struct Entry {
    size_t place;  // Among the transcript's steps.
    int64_t at_ms;
    std::string id;
    bool is_run;
  };

  void add_record(const Record& record, int64_t turn);
  void add_call(const Record& call, int64_t turn);
  void add_result(const Record& result);
  void add_late_results();
  void show_under_way(int64_t number, const Entry& entry, const std::optional<SessionView>& session);
  void add_nested(const Entry& entry, bool may_be_under_way);

  DaemonLink& link_;
  StoredRun& stored_;
  Transcript& run_;
  ReadNested read_nested_;

  int64_t length_ = 0;
  std::map<int64_t, Entry> open_;     // The calls that have no result, by number.
  std::map<int64_t, size_t> places_;  // Of all calls.
};

}  // namespace agentgpu::ctl::runs
