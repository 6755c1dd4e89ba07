// One line, then its decision, so that the output is in the order of the input.
#include <fmt/format.h>

#include <map>
#include <utility>
#include <vector>

#include "ctl/commands.hpp"
#include "ctl/jsonl/link.hpp"
#include "ctl/jsonl/reader.hpp"
#include "ctl/jsonl/request.hpp"
#include "ctl/output/decision.hpp"
#include "ctl/output/identity.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/text.hpp"
#include "program/presets.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl {
namespace {

// What the engine's refusal means for the line that caused it.
std::string reason_for(const Decision& decision, const Request& request, std::string_view subject) {
  switch (decision.reason) {
    case AGENTGPU_REASON_UNKNOWN_PROGRAM: return fmt::format("unknown program '{}'", request.name);
    case AGENTGPU_REASON_UNKNOWN_EVENT:
      return fmt::format("unknown event '{}' for this session's program", request.name);
    case AGENTGPU_REASON_UNKNOWN_FIELD:
      return fmt::format("unknown field '{}' of event '{}'", subject, request.name);
    case AGENTGPU_REASON_UNKNOWN_VAR:
      return fmt::format("unknown var '{}' of program '{}'", subject, request.name);
    case AGENTGPU_REASON_UNKNOWN_QUEUE: return fmt::format("unknown queue '{}'", request.name);
    default: return agentgpu_reason_text(decision.reason);
  }
}

class Driver {
 public:
  explicit Driver(Transport& link) : link_(link) {}

  int run() {
    LineReader reader([this] {
      flush_output();
      link_.await_input(on_notice_);
    });
    for (size_t number = 1; const auto line = reader.next(); ++number) {
      const std::string_view text = without_bom(*line);
      const bool blank = text.find_first_not_of(" \t\r") == std::string_view::npos;
      if (!blank || line->size() > kLineBytesMax) answer(*line, number);
    }
    return any_refused_ ? kFailed : kDone;
  }

 private:
  using Hash = std::pair<uint64_t, uint64_t>;
  static Hash hash_of(const Decision& decision) { return {decision.session.low, decision.session.high}; }
  static bool is_work(const Decision& decision) { return (decision.flags & AGENTGPU_WORK) != 0; }

  void answer(std::string_view line, size_t number) {
    Request request;
    try {
      parse_request(line, request);
      if (request.wait_ms) {
        link_.pass_time(*request.wait_ms, on_notice_);
      } else if (request.input.kind == AGENTGPU_SERVE) {
        serve(request);
      } else {
        step(request);
      }
    } catch (const Refusal& refusal) {
      refuse(request, refusal.what(), number);
    } catch (const Error& error) {
      if (error.code() != AGENTGPU_ERROR_INVALID) throw;
      refuse(request, error.what(), number);
    }
    link_.finish_line(on_notice_);
  }

  void serve(const Request& request) {
    Input input = request.input;
    input.name = known("queue", request.name);
    if (!is_worker_) queue_ = request.name;  // Now, in case work comes before the decision.
    const Decision decision = link_.exchange(input, on_notice_);
    if (decision.status == AGENTGPU_REFUSED) throw Refusal(reason_for(decision, request, {}));
    is_worker_ = true;
    Json::object().set("serve", queue_).set("capacity", input.index).set("status", "applied").print();
  }

  void step(const Request& request) {
    const std::string key = request.key.value_or("");
    Input input = request.input;
    if (request.key) input.session = session_of(key);
    const bool opens = input.kind == AGENTGPU_OPEN;
    if (opens) {
      input.key = key.data();
      input.key_bytes = static_cast<uint32_t>(key.size());
    }
    if (opens || input.kind == AGENTGPU_EVENT) input.name = known(opens ? "program" : "event", request.name);

    std::vector<Value> values;
    values.reserve(request.values.size());
    for (const auto& [name, value] : request.values)
      values.push_back({known(opens ? "var" : "field", name), value});
    input.values = values.data();
    input.value_count = static_cast<uint32_t>(values.size());

    const Decision decision = link_.exchange(input, on_notice_);
    if (decision.reason == AGENTGPU_REASON_NO_SESSION) {
      return refuse(request, agentgpu_reason_text(decision.reason),
                    std::nullopt);  // The line itself is fine.
    }
    if (decision.status == AGENTGPU_REFUSED) {
      throw Refusal(reason_for(decision, request, link_.name_text(decision.subject)));
    }
    if (decision.status == AGENTGPU_APPLIED && (opens || input.kind == AGENTGPU_RESUME)) {
      owned_keys_[hash_of(decision)] = key;
    }
    print(key, decision);
  }

  Name known(std::string_view kind, const std::string& text) {
    const Name name = text.find('\0') == std::string::npos ? link_.find_name(text) : Name{0};
    if (name != 0) return name;
    if (kind == "program" && program::preset(text)) {
      throw Refusal(fmt::format("unknown program '{0}'; it is a preset, but is not loaded yet", text));
    }
    std::vector<std::string_view> names;
    for (Name other = 1; other < limits::kNames; ++other) {
      if (const std::string_view one = link_.name_text(other); !one.empty()) names.push_back(one);
    }
    throw Refusal(fmt::format("unknown {} {}{}", kind, program::quote(text), program::suggest(text, names)));
  }

  void print(std::string_view key, const Decision& decision) {
    Json line = identity_json(key, decision.session);
    if (decision.run != 0) line.set("run", decision.run);
    line.set("status", agentgpu_status_text(decision.status));
    if (is_work(decision)) line.set("queue", queue_);
    add_outcome(line, decision, [this](Name name) { return link_.name_text(name); });
    line.print();

    const bool closed = decision.status == AGENTGPU_APPLIED && decision.state == 0;
    if (closed || (decision.flags & AGENTGPU_FINAL) != 0) owned_keys_.erase(hash_of(decision));
  }

  void refuse(const Request& request, std::string_view reason, std::optional<size_t> number) {
    Json line = Json::object();
    if (request.key) line.set("session", *request.key);
    if (!request.key && !number) line = identity_json({}, request.input.session);
    line.set("status", "refused").set("reason", reason);
    if (number) line.set("line", *number);
    line.print();
    any_refused_ = true;
  }

  Transport& link_;
  // A notice names its session by the key's hash. These are the sessions that may still send one.
  std::map<Hash, std::string> owned_keys_;
  Transport::OnNotice on_notice_ = [this](const Decision& notice) {
    print(is_work(notice) ? key_of(notice) : owned_keys_.at(hash_of(notice)), notice);
  };
  std::string queue_;
  bool is_worker_ = false;
  bool any_refused_ = false;
};

}  // namespace

int drive(Transport& link) { return Driver(link).run(); }

}  // namespace agentgpu::ctl
