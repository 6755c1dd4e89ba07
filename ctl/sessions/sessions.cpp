// `agentgpuctl sessions`: each session is printed as it comes, since there may be millions.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "ctl/output/identity.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/runs/call_index.hpp"
#include "ctl/sessions/phrases.hpp"
#include "shm/sharding.hpp"

namespace agentgpu::ctl {
namespace {

// The engine lists one program at a time. A cursor has that program's name above the engine's own.
class Listing {
 public:
  Listing(const Options& options, const SessionsOptions& wanted)
      : calls_(options.socket),
        results_(options.socket),
        programs_(programs_for(wanted.filter, results_)),
        query_(query_for(wanted.filter, results_)) {
    const bool is_terminal = !options.json && ::isatty(STDOUT_FILENO) != 0;
    limit_ = wanted.limit.value_or(is_terminal && !wanted.only_count ? SessionsOptions::kTerminalPage
                                                                     : UINT32_MAX);
    query_.only_counts = wanted.only_count;
    const auto resumed = static_cast<Name>(wanted.after >> kProgramShift);
    program_ = std::ranges::lower_bound(programs_, resumed);
    if (program_ == programs_.end()) throw UsageError("--after: this cursor is from another listing");
    start(*program_ == resumed ? wanted.after % first_cursor_of(1) : 0);
  }

  const Decision* next() {
    for (;; start(0)) {
      if (const Decision* const seen = results_.next()) return seen;
      found_ += results_.found();
      if (results_.cursor() != 0 || ++program_ == programs_.end() || found_ >= limit_) return nullptr;
    }
  }

  std::optional<runs::CallOrigin> origin_of(const Decision& seen) { return calls_.find(key_of(seen)); }
  [[nodiscard]] const client::QueryResults& results() const { return results_; }
  // Of all programs, once it has ended.
  [[nodiscard]] uint32_t found() const { return found_; }
  // Once it has ended: where the next page begins, or 0 if there is none.
  [[nodiscard]] uint64_t cursor() const {
    return program_ == programs_.end() ? 0 : first_cursor_of(*program_) + results_.cursor();
  }

 private:
  static constexpr int kProgramShift = 48;
  static constexpr uint64_t first_cursor_of(Name program) { return uint64_t{program} << kProgramShift; }
  static_assert(shm::first_cursor_of(limits::kShards) < uint64_t{1} << kProgramShift);

  void start(uint64_t cursor) {
    query_.program = *program_;
    query_.cursor = cursor;
    query_.limit = limit_ - found_;
    results_.start(query_);
  }

  runs::CallIndex calls_;
  client::QueryResults results_;
  std::vector<Name> programs_;
  std::vector<Name>::const_iterator program_;
  client::Query query_;
  uint32_t limit_ = 0;
  uint32_t found_ = 0;
};

Json listed_json(const Decision& seen, Listing& listing) {
  const client::QueryResults& results = listing.results();
  Json object = identity_json(key_of(seen), seen.session);
  object.set("run", seen.run).set("program", results.text(seen.program)).set("version", seen.version);
  object.set("state", results.text(seen.state)).set("final", (seen.flags & AGENTGPU_FINAL) != 0);
  object.set("owned", (seen.flags & AGENTGPU_OWNED) != 0);
  if (const auto origin = listing.origin_of(seen)) object.set("tool", origin->tool).set("of", origin->key);
  return object.set("age_ms", results.match().age_ms).set("pending", results.match().pending);
}

int list_as_json(Listing& listing) {
  size_t count = 0;
  try {
    while (const Decision* const seen = listing.next()) {
      const Json listed = listed_json(*seen, listing);
      fmt::print("{}\n{}", count++ == 0 ? R"({"sessions": [)" : ",", listed.text());
    }
  } catch (const Error& error) {
    if (count == 0) throw;
    fmt::print("\n], \"error\": {}}}\n", Json(error.what()).text());  // Still one object.
    return exit_code_of(error);
  }
  const std::string next = listing.cursor() == 0 ? "" : fmt::format(R"(, "next": "{}")", listing.cursor());
  fmt::print("{}], \"count\": {}{}}}\n", count == 0 ? R"({"sessions": [)" : "\n", count, next);
  return kDone;
}

std::string age_phrase(int64_t ms) {
  constexpr int64_t kSecond = 1000;
  constexpr int64_t kMinute = 60 * kSecond;
  if (ms < 10 * kSecond) return fmt::format("{}ms", ms);
  if (ms < 10 * kMinute) return fmt::format("{}s", ms / kSecond);
  return ms < 600 * kMinute ? fmt::format("{}min", ms / kMinute) : fmt::format("{}h", ms / (60 * kMinute));
}

// The key is last, since it may be long. The first column fits the Python package's `tool_loop@1234abcd`.
void print_columns(const auto& program, const auto& version, const auto& state, const auto& age,
                   const auto& owner, const auto& key) {
  fmt::print("{:<18} {:>7}  {:<20} {:>6}  {:<5}  {}\n", program, version, state, age, owner, key);
}

int list_as_text(const Options& options, Listing& listing, bool ownerless) {
  const client::QueryResults& results = listing.results();
  size_t count = 0;
  try {
    while (const Decision* const seen = listing.next()) {
      const auto origin = listing.origin_of(*seen);
      if (count++ == 0) print_columns("program", "version", "state", "age", "owner", "key");
      const bool is_final = (seen->flags & AGENTGPU_FINAL) != 0;
      print_columns(printable(results.text(seen->program)), seen->version,
                    printable(results.text(seen->state)) + (is_final ? " (final)" : ""),
                    age_phrase(results.match().age_ms), (seen->flags & AGENTGPU_OWNED) != 0 ? "yes" : "none",
                    key_phrase(key_of(*seen), seen->session) + (origin ? "  " + origin->phrase() : ""));
    }
  } catch (const Error& error) {
    if (count == 0) throw;
    fmt::print(stderr, "agentgpuctl: {}\n", printable(error.what()));  // It is too late to list again.
    return exit_code_of(error);
  }
  if (count == 0) fmt::print("no {}sessions{}\n", ownerless ? "ownerless " : "", namespace_hint(options));
  if (listing.cursor() != 0) fmt::print("more follow; add --after {}\n", listing.cursor());
  return kDone;
}

}  // namespace

int run_sessions(const Options& options, const SessionsOptions& sessions) {
  Listing listing(options, sessions);
  if (!sessions.only_count)
    return options.json
               ? list_as_json(listing)
               : list_as_text(options, listing, sessions.filter.ownerless || sessions.filter.orphans);

  listing.next();
  const uint32_t count = listing.found();
  fmt::print("{}\n", options.json ? Json::object().set("count", count).text() : std::to_string(count));
  return kDone;
}

}  // namespace agentgpu::ctl
