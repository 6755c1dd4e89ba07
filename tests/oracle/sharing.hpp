// Amounts and claims, as docs/reference/sharing.md defines them. Nothing is kept that can be counted again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tests/oracle/session.hpp"

namespace oracle {

// A need that is in use.
struct Part {
  int64_t number = 0;  // Among the program's needs, from 1.
  int64_t amount = 0;
  int64_t size = 0;
};

std::vector<Part> parts_of(const Program& program, const Values& vars);
// Claims are in one line if this is the same.
std::vector<int64_t> line_of(const std::vector<Part>& parts);
bool has_room(const Values& amount, int64_t size);

class Sharing {
 public:
  explicit Sharing(Tally& tally) : tally_(tally) {}

  void add(Session& opened);
  // For sessions of any kind that have just made a step, all at once.
  void follow_up(const std::vector<Session*>& stepped);
  void note_resume(Session& session);
  void remove(Session& closed);

  // Deals with all claims that need it. Returns the sessions whose `wake` is then due.
  std::vector<Session*> look();

  // Whether an outcome has depended on an order or a limit that differs between engines.
  [[nodiscard]] bool is_undetermined() const { return is_undetermined_; }
  void note_timers(size_t due_together);

 private:
  enum class Stage : uint8_t { kArrived, kInLine, kHolding, kReleased };

  struct Claim {
    Session* session = nullptr;
    std::vector<Part> parts = {};
    Stage stage = Stage::kArrived;
    std::set<int64_t> waits_at = {};
    int moves = 0;

    [[nodiscard]] bool waits() const { return stage < Stage::kHolding; }
  };

  // What is ahead of some claim.
  struct Older {
    std::set<std::vector<int64_t>> lines;
    std::set<int64_t> waited_at;
  };

  void pass_on_use(const std::vector<Session*>& stepped);
  bool look_at_ownerless();
  bool look_at_oldest();
  [[nodiscard]] bool blocks(const Part& part, const Older& older) const;
  [[nodiscard]] bool stays(const Claim& claim, const Older& older) const;
  [[nodiscard]] int64_t denial_of(const Claim& claim) const;
  void decide(Claim& claim, const Older& older);
  void grant(Claim& claim);
  void recount();
  void set(Session& session, const char* var, __int128 value);
  static void release(Claim& claim);

  Tally& tally_;
  std::map<int64_t, Session*> amounts_;  // Those that are not gone, by what a claim calls them.
  std::map<uint64_t, Claim> claims_;     // Those that have not ended, by run.
  std::map<uint64_t, Session*> woken_;
  bool is_undetermined_ = false;
};

}  // namespace oracle
