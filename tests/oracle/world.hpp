// A plain, slow model of the whole service, which every scheduler team must match exactly. It shares
// no code with the product. Rings always have room, the table is never full and no timer is late.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/oracle/messages.hpp"
#include "tests/oracle/program.hpp"
#include "tests/oracle/session.hpp"
#include "tests/oracle/sharing.hpp"

namespace oracle {

class World {
 public:
  // A final session that isn't kept is forgotten once the clock reaches its end plus `retention_ms`.
  explicit World(int64_t retention_ms) : retention_ms_(retention_ms) {}
  // Sessions point at their programs.
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // Takes a valid program. Returns its version, from 1; one equal to the newest makes no new version.
  uint32_t load(const Program& program);

  // The sender's decision, and then perhaps a notice for the owner. A client needs no introduction. The
  // notices of all wakes follow, as if the next input came only after those.
  std::vector<Delivery> apply(Client sender, const Input& input);

  // Its sessions lose their owner. From here on the number stands for a new client.
  std::vector<Delivery> disconnect(Client client);

  // Moves the clock, which starts at 0, and fires the timers due up to and at `until_ms`.
  std::vector<Delivery> advance_to(int64_t until_ms);

  // None if there is no such session.
  [[nodiscard]] std::optional<Inspection> inspect(const std::string& key) const;

  [[nodiscard]] int64_t now_ms() const { return now_ms_; }
  [[nodiscard]] int64_t retention_ms() const { return retention_ms_; }
  [[nodiscard]] std::optional<int64_t> next_due_ms() const;
  [[nodiscard]] uint64_t last_run() const { return last_run_; }
  [[nodiscard]] const std::map<std::string, Session>& sessions() const { return sessions_; }
  // Null if no program has that name.
  [[nodiscard]] const Program* newest(const std::string& name) const;
  [[nodiscard]] const Tally& tally() const { return tally_; }
  // If so, an engine may be right and still differ from here on.
  [[nodiscard]] bool is_undetermined() const { return sharing_.is_undetermined(); }

 private:
  Decision open(Client sender, const Input& input);
  std::vector<Delivery> event(Client sender, const Input& input, Session& session);
  bool fire(Session& session, std::optional<int64_t>& due_ms, const char* event, std::vector<Delivery>& out);
  void run_timer(Session& session, const char* event, std::vector<Delivery>& out);
  void wake_all(std::vector<Delivery>& out);
  [[nodiscard]] bool expired(const Session& session) const;
  std::vector<Delivery> decide(Client sender, const Input& input);

  int64_t retention_ms_;
  int64_t now_ms_ = 0;
  uint64_t last_run_ = 0;
  std::map<std::string, std::deque<Program>> versions_;
  std::map<std::string, Session> sessions_;
  Tally tally_;
  Sharing sharing_{tally_};
};

}  // namespace oracle
