// A seeded series of things to do to an engine, each with the decisions that must come of it.
//
//   Scenario scenario(seed);
//   start an engine with scenario.world().retention_ms(), and connect Scenario::kClients clients
//   while (const auto action = scenario.next()) {
//     do it, let the engine run dry, and compare each client's decisions, session by session
//     optionally, compare scenario.world().inspect(key) for any of scenario.keys()
//   }
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tests/oracle/input_generator.hpp"
#include "tests/oracle/messages.hpp"
#include "tests/oracle/rng.hpp"
#include "tests/oracle/sharing_inputs.hpp"
#include "tests/oracle/world.hpp"

namespace oracle {

// Either a program that differs from the newest of its name, or that one's very text again.
struct Load {
  std::string name;
  std::string toml;
  uint32_t version = 0;  // What the engine must call it.
};

// It can be submitted whole: a `run` is from an earlier batch or is kNoSuchRun, every name is in some
// loaded program, and an `index` fits 16 bits.
struct Batch {
  Client client = 0;
  std::vector<Input> inputs;
};

struct Wait {
  int64_t until_ms = 0;  // On the clock, which starts at 0.
};

// The client disconnects, and a new one takes its number.
struct ReplaceClient {
  Client client = 0;
};

struct Action {
  std::variant<Load, Batch, Wait, ReplaceClient> what;
  // For a batch, those that aren't notices answer its inputs one for one, in order.
  std::vector<Delivery> expected = {};
};

// What an amount grants depends on which inputs share a round. So `kSharing` has batches of one input, and
// ends early if the world is undetermined. With `kSharingInBatches`, an engine need not give the expected
// decisions.
enum class Traffic : uint8_t { kOrdinary, kSharing, kSharingInBatches };

// Programs for a scenario to use in place of those that it would make up.
struct Repertoire {
  struct Entry {
    Program program;
    std::string toml;
  };

  std::vector<Entry> entries = {};
  bool is_gentle = false;   // Most values are small, and timers get more chances.
  bool is_revised = false;  // Revisions take their places now and then.
  Traffic traffic = Traffic::kOrdinary;
  // For `kSharing` on a team with small rounds, which can't take many timers, or those of many programs, at
  // once.
  bool is_small = false;
};

class Scenario {
 public:
  static constexpr Client kClients = 4;  // Numbered from 0.
  static constexpr size_t kKeysMax = 600;
  static constexpr size_t kBatchMax = 1500;      // More than any team takes in one round.
  static constexpr int kInstantsPerWaitMax = 8;  // Times at which some timer is due.
  static constexpr uint64_t kUsualSteps = 20'000;

  // A step is an input or a fired timer. The last action may overshoot `steps`.
  explicit Scenario(uint64_t seed, uint64_t steps = kUsualSteps, Repertoire repertoire = {});

  // None at the end.
  std::optional<Action> next();

  // The model, after the latest action.
  [[nodiscard]] const World& world() const { return world_; }
  // Every key that an input may use.
  [[nodiscard]] const std::vector<std::string>& keys() const { return keys_; }
  [[nodiscard]] uint64_t steps_done() const { return inputs_ + world_.tally().timers; }

 private:
  Action next_sharing(SharingInputs& inputs);
  Action load();
  Action load_from_repertoire();
  Action load(const Program& program, std::string toml);
  Action batch();
  Action flood();
  Action close_busy_sessions();
  Action wait(int64_t span_ms);
  Action replace_client();
  std::vector<std::string> keys_for(Client client);
  void submit(Input input, Action& action);

  Repertoire repertoire_;
  Rng rng_;
  World world_;
  InputGenerator generator_;
  std::optional<SharingInputs> sharing_;
  std::vector<std::string> keys_;
  std::map<std::string, Load> loaded_;
  uint64_t steps_;
  uint64_t inputs_ = 0;
  bool long_wait_next_ = false;
  bool has_flooded_ = false;
};

}  // namespace oracle
