#include "tests/oracle/audit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "tests/oracle/sharing.hpp"

namespace oracle {
namespace {

bool has_ended(const Audited& session) {
  const State* state = find_named(session.program->states, session.inspection.state);
  return state == nullptr || state->final;
}

class Auditor {
 public:
  explicit Auditor(const std::map<std::string, Audited>& sessions) {
    for (const auto& entry : sessions) {
      const auto& [key, session] = entry;
      if (has_ended(session)) continue;
      if (session.program->shares && key.starts_with(kSharedPrefix)) amounts_[session.name] = {&entry};
      if (!session.program->needs.empty()) claims_[session.inspection.run] = &entry;
    }
  }

  size_t run() {
    for (const auto& [run, claim] : claims_) check_claim(*claim);
    for (const auto& [name, amount] : amounts_) check_amount(amount);
    return waiting_;
  }

 private:
  using Entry = std::pair<const std::string, Audited>;

  struct Amount {
    const Entry* entry = nullptr;
    __int128 held = 0;
    int64_t holders = 0;
    int64_t waiting = 0;
    std::set<int64_t> wanted = {};  // By those that lead a line and need it.

    [[nodiscard]] const Values& vars() const { return entry->second.inspection.vars; }
  };

  static void expect(bool holds, const Entry& entry, const char* otherwise) {
    if (holds) return;
    throw std::runtime_error(
        fmt::format("'{}' {}: {}", entry.first, otherwise, describe(entry.second.inspection)));
  }

  void check_claim(const Entry& entry) {
    const auto& [program, inspection, name] = entry.second;
    const Values& vars = inspection.vars;
    expect(!inspection.deadline_in_ms, entry, "was not woken");
    expect(vars.at("owned") == (inspection.owned ? 1 : 0), entry, "is wrong about its owner");
    expect(vars.at("denied") == 0 || (vars.at("released") == 1 && vars.at("granted") == 0), entry,
           "is denied, yet not out of the way");
    for (const Need& need : program->needs) expect(vars.at(need.used) == 0, entry, "has kept its use");

    const std::vector<Part> parts = parts_of(*program, vars);
    const bool is_granted = vars.at("granted") != 0;
    expect(!is_granted || !lines_.contains(line_of(parts)), entry, "has passed an older claim of its line");
    if (vars.at("released") != 0) return;
    if (!is_granted) return check_waiter(entry, parts);
    for (const Part& part : parts) {
      if (!amounts_.contains(part.amount)) continue;
      amounts_.at(part.amount).held += part.size;
      ++amounts_.at(part.amount).holders;
    }
  }

  void check_waiter(const Entry& entry, const std::vector<Part>& parts) {
    ++waiting_;
    expect(entry.second.inspection.owned, entry, "waits for nobody");
    const bool leads = lines_.insert(line_of(parts)).second;
    bool is_blocked = false;
    for (const Part& part : parts) {
      if (!amounts_.contains(part.amount)) continue;
      Amount& amount = amounts_.at(part.amount);
      ++amount.waiting;
      if (!leads) continue;
      // An inspection doesn't tell where a claim waits, so any older leader that needs the amount may.
      const int64_t wanted = amount.vars().at("wanted");
      is_blocked |= amount.wanted.contains(wanted) || (wanted != 0 && !has_room(amount.vars(), part.size));
      amount.wanted.insert(std::max<int64_t>(part.size, 1));
    }
    expect(!leads || is_blocked, entry, "waits, though nothing blocks it");
  }

  static void check_amount(const Amount& amount) {
    const Entry& entry = *amount.entry;
    const Values& vars = amount.vars();
    expect(!entry.second.inspection.deadline_in_ms, entry, "was not woken");
    expect(vars.at("held") == amount.held, entry, "has not the sum of what claims hold");
    expect(vars.at("holders") == amount.holders, entry, "has miscounted its holders");
    expect(vars.at("waiting") == amount.waiting, entry, "has miscounted those that wait");
    const int64_t wanted = vars.at("wanted");
    expect(wanted == 0 || amount.wanted.contains(wanted), entry, "has a size that nobody wants");
  }

  std::map<int64_t, Amount> amounts_;
  std::map<uint64_t, const Entry*> claims_;  // Oldest first.
  std::set<std::vector<int64_t>> lines_;     // Of the claims so far that wait.
  size_t waiting_ = 0;
};

}  // namespace

size_t audit(const std::map<std::string, Audited>& sessions) { return Auditor(sessions).run(); }

}  // namespace oracle
