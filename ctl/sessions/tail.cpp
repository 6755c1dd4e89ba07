// `agentgpuctl tail`: steps as they happen. The engine drops what this has no room for.
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "agentgpu/agentgpu_store.hpp"
#include "client/admin.hpp"
#include "core/options.hpp"
#include "ctl/output/decision.hpp"
#include "ctl/output/identity.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/sessions/phrases.hpp"

namespace agentgpu::ctl {
namespace {

// In a cluster, a step's time is on the leader's clock, and its date is the database's.
int64_t cluster_offset_ns(const std::string& socket) {
  int64_t date_offset_ns = 0;
  if (agentgpu_store_cluster(Store(socket).get(), &date_offset_ns) == 0) return 0;
  return date_offset_ns + client::own_status_page(socket)->cluster.clock_offset_ns;
}

class Tail {
 public:
  Tail(const Options& options, const TailOptions& tail)
      : is_json_(options.json),
        key_(tail.key.value_or("")),
        results_(options.socket),
        offset_ns_(cluster_offset_ns(options.socket)),
        programs_(programs_for(tail.filter, results_)) {
    client::Query query = query_for(tail.filter, results_);
    query.is_watch = true;
    if (programs_.size() == 1) query.program = programs_.front();
    if (tail.key) query.session = session_of(*tail.key);
    results_.start(query);
  }

  void print_next() {
    const Decision* seen = next();
    while (programs_.size() > 1 && !std::ranges::binary_search(programs_, seen->program)) seen = next();
    const client::Match& match = results_.match();
    const bool follows_gap = std::exchange(gaps_, match.gaps) != match.gaps;
    const std::string time =
        timestamp(core::system_wall_ns() - (shm::monotonic_ns() - match.host_ns) + offset_ns_);
    const InputFacts input{match.step.cause, results_.text(match.step.name), match.step.answered_call,
                           match.step.index};
    is_json_ ? print_json(*seen, input, time, follows_gap) : print_text(*seen, input, time, follows_gap);
  }

 private:
  const Decision* next() {
    const Decision* seen = results_.next(std::chrono::milliseconds(0));
    while (seen == nullptr) {
      flush_output();
      seen = results_.next();
    }
    return seen;
  }

  [[nodiscard]] std::string_view key_text(const Decision& seen) const {
    return key_.empty() ? key_of(seen) : key_;
  }

  [[nodiscard]] std::string refusal() const {
    return reason_phrase(results_.match().step.reason, results_.text(results_.match().step.subject));
  }

  void print_json(const Decision& seen, const InputFacts& input, const std::string& time,
                  bool follows_gap) const {
    Json object = identity_json(key_text(seen), seen.session);
    if (seen.run != 0)
      object.set("run", seen.run).set("program", text_(seen.program)).set("version", seen.version);
    object.set("time", time).set("input", input.json()).set("status", agentgpu_status_text(seen.status));
    if (seen.status == AGENTGPU_REFUSED) object.set("reason", refusal());
    if (results_.match().from != 0) object.set("from", text_(results_.match().from));
    add_outcome(object, seen, text_);
    if (follows_gap) object.set("follows_gap", true);
    object.print();
  }

  void print_text(const Decision& seen, const InputFacts& input, const std::string& time,
                  bool follows_gap) const {
    if (follows_gap) fmt::print("... steps came faster than they were read, and some are left out here\n");
    fmt::print("{} {} {}\n", std::string_view(time).substr(time.find('T') + 1),
               key_phrase(key_text(seen), seen.session),
               printable(fmt::format("{}: {}", input.phrase(), outcome(seen, input.cause))));
  }

  [[nodiscard]] std::string outcome(const Decision& seen, shm::Cause cause) const {
    if (seen.status == AGENTGPU_REFUSED) return "refused, " + refusal();
    if (seen.status > AGENTGPU_TIMER || cause == shm::Cause::kResume || cause == shm::Cause::kClose)
      return fmt::format("{} in {}", agentgpu_status_text(seen.status), text_(seen.state));
    const Name from = results_.match().from;
    std::string text = fmt::format("{}{}-> {}", text_(from), from != 0 ? " " : "", text_(seen.state));
    if ((seen.flags & AGENTGPU_FINAL) != 0) text += " (final)";
    if (seen.reason != AGENTGPU_REASON_NONE) text += fmt::format(", {}", agentgpu_reason_text(seen.reason));
    if ((seen.flags & AGENTGPU_CALL) != 0) text += fmt::format(", call {} {}", seen.call, text_(seen.effect));
    if (seen.count > 1) text += fmt::format(" x{}", seen.count);
    return seen.value_count == 0 ? text : fmt::format("{} {}", text, values_json(seen, text_).text());
  }

  bool is_json_;
  std::string key_;
  client::QueryResults results_;
  int64_t offset_ns_;
  std::vector<Name> programs_;  // The engine can filter by one, and several are filtered here.
  NameText text_ = [this](Name name) { return std::string_view(results_.text(name)); };
  uint32_t gaps_ = 0;
};

}  // namespace

int run_tail(const Options& options, const TailOptions& tail) {
  Tail steps(options, tail);
  for (uint64_t count = 0; !tail.limit || count < *tail.limit; ++count) steps.print_next();
  return kDone;
}

}  // namespace agentgpu::ctl
