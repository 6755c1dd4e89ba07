#include "tests/oracle/scenario.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "tests/oracle/program_generator.hpp"
#include "tests/oracle/sharing_programs.hpp"

namespace oracle {
namespace {

constexpr std::array kProgramNames{"alpha", "beta", "gamma", "delta", "epsilon"};
constexpr size_t kFirstLoads = 2;
constexpr int64_t kSoonMs = 1000;
constexpr int64_t kLongWaitMs = int64_t{1} << 33;

// Some differ only in case or in spaces, and one is as long as a key can be.
std::vector<std::string> make_keys(size_t count) {
  std::vector<std::string> keys{"k", "K", "k ", " k", "clé/会話", std::string(200, 'x')};
  while (keys.size() < count) keys.push_back(fmt::format("s{}", keys.size()));
  return keys;
}

void append(std::vector<Delivery>& to, std::vector<Delivery> more) {
  std::move(more.begin(), more.end(), std::back_inserter(to));
}

}  // namespace

Scenario::Scenario(uint64_t seed, uint64_t steps, Repertoire repertoire)
    : repertoire_(std::move(repertoire)),
      rng_(seed),
      world_(rng_.one_of({1, 5, 20, 60'000})),
      generator_(rng_, world_, repertoire_.is_gentle),
      keys_(make_keys(rng_.one_of<size_t>({12, 60, 200, 200, kKeysMax, kKeysMax}))),
      steps_(steps) {
  if (repertoire_.traffic == Traffic::kOrdinary) return;
  if (repertoire_.entries.empty()) {
    for (const Program& program : random_sharing_programs(rng_, repertoire_.is_small ? 1 : 3))
      repertoire_.entries.push_back({program, to_toml(program, rng_.bits())});
  }
  const size_t claims = repertoire_.traffic == Traffic::kSharingInBatches ? 200
                        : repertoire_.is_small                            ? 10
                                                                          : rng_.one_of({6, 12, 24, 36});
  keys_ = sharing_.emplace(rng_, world_, generator_, claims).keys();
}

std::optional<Action> Scenario::next() {
  if (steps_done() >= steps_) return std::nullopt;
  if (std::exchange(long_wait_next_, false)) return wait(kLongWaitMs);
  if (sharing_) {
    Action action = next_sharing(*sharing_);
    if (repertoire_.traffic == Traffic::kSharing && world_.is_undetermined()) return std::nullopt;
    return action;
  }
  const bool is_given = !repertoire_.entries.empty();
  const size_t first_loads = is_given ? repertoire_.entries.size() : kFirstLoads;
  if (loaded_.size() < first_loads || rng_.percent(repertoire_.is_revised ? 30 : 5))
    return is_given ? load_from_repertoire() : load();
  if (steps_done() >= steps_ / 2 && !std::exchange(has_flooded_, true)) return flood();
  if (rng_.percent(3)) return replace_client();
  if (rng_.percent(repertoire_.is_gentle ? 60 : 22)) return wait(rng_.one_of({0, 1, 1, 2, 3, 5, 5, 10, 20}));
  if (rng_.percent(1) && world_.next_due_ms()) return close_busy_sessions();
  return batch();
}

Action Scenario::next_sharing(SharingInputs& inputs) {
  const bool in_batches = repertoire_.traffic == Traffic::kSharingInBatches;
  const size_t chance = rng_.below(in_batches ? 100 : 1000);
  if (loaded_.size() < repertoire_.entries.size() || (repertoire_.is_revised && chance < 3))
    return load_from_repertoire();
  if (chance < 10) return replace_client();
  if (rng_.percent(15)) return wait(rng_.one_of({1, 1, 2, 3, 5, 10, 20}));

  Action action{Batch{static_cast<Client>(rng_.below(kClients)), {}}};
  generator_.begin_batch(rng_.one_of({0, 0, 0, 0, 10, 30}));
  for (size_t left = in_batches ? rng_.one_of({3, 20, 100, 300}) : 1; left > 0; --left)
    submit(inputs.next(), action);
  return action;
}

Action Scenario::load() {
  const std::string name = rng_.pick(kProgramNames);
  const Program* newest = world_.newest(name);
  if (newest != nullptr && rng_.percent(10)) return {loaded_.at(name)};
  const bool revise = newest != nullptr && rng_.percent(35);
  const Program program = revise ? random_revision(rng_, *newest) : random_program(rng_, name);
  return load(program, to_toml(program, rng_.bits()));
}

// Each in turn at first.
Action Scenario::load_from_repertoire() {
  const auto& entries = repertoire_.entries;
  const bool is_first = loaded_.size() < entries.size();
  const auto& [program, toml] = is_first ? entries[loaded_.size()] : rng_.pick(entries);
  if (is_first || !repertoire_.is_revised || rng_.percent(30)) return load(program, toml);
  const Program revision = random_revision(rng_, program);
  return load(revision, to_toml(revision));
}

Action Scenario::load(const Program& program, std::string toml) {
  generator_.learn(program);
  if (sharing_) sharing_->learn(program);
  return {loaded_[program.name] = {program.name, std::move(toml), world_.load(program)}};
}

// Often only the client's own share, or it would seldom own the sessions that it moves.
std::vector<std::string> Scenario::keys_for(Client client) {
  const bool own_share = rng_.percent(50);
  std::vector<std::string> keys;
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (!own_share || static_cast<Client>(i % kClients) == client) keys.push_back(keys_[i]);
  }
  const auto count = rng_.one_of<size_t>({1, 1, 2, 5, 30, kKeysMax, kKeysMax, kKeysMax});
  return rng_.sample(std::move(keys), count);
}

Action Scenario::batch() {
  const auto client = static_cast<Client>(rng_.below(kClients));
  const std::vector<std::string> keys = keys_for(client);
  const size_t size = 1 + rng_.below(rng_.one_of<size_t>({1, 4, 16, 64, 64, 200, kKeysMax, kKeysMax}));
  generator_.begin_batch(rng_.one_of({0, 0, 10, 20, 30, 50}));

  Action action{Batch{client, {}}};
  const bool in_turn = rng_.percent(30);
  for (size_t i = 0; i < size; ++i) {
    submit(generator_.next(in_turn ? keys[i % keys.size()] : rng_.pick(keys)), action);
  }
  return action;
}

// It goes round the keys, so that no session has enough inputs to cut a round short.
Action Scenario::flood() {
  generator_.begin_batch(0);
  Action action{Batch{static_cast<Client>(rng_.below(kClients)), {}}};
  for (size_t i = 0; i < kBatchMax; ++i) submit(generator_.next(keys_[i % keys_.size()]), action);
  return action;
}

// Timers that start themselves again would keep the clock from ever getting far.
Action Scenario::close_busy_sessions() {
  std::vector<std::string> busy{keys_.front()};
  for (const auto& [key, session] : world_.sessions()) {
    const int64_t due_ms =
        std::min(session.timeout_due_ms.value_or(kMax), session.deadline_due_ms.value_or(kMax));
    if (due_ms <= world_.now_ms() + kSoonMs && key != keys_.front()) busy.push_back(key);
  }
  Action action{Batch{static_cast<Client>(rng_.below(kClients)), {}}};
  for (const std::string& key : busy) submit({.kind = Kind::kClose, .session = key}, action);
  long_wait_next_ = true;
  return action;
}

void Scenario::submit(Input input, Action& action) {
  auto& batch = std::get<Batch>(action.what);
  // An odd factor keeps tags distinct and fills all of their bits.
  input.tag = static_cast<uint32_t>(++inputs_ * 0x9E37'79B1);
  append(action.expected, world_.apply(batch.client, input));
  batch.inputs.push_back(std::move(input));
}

Action Scenario::wait(int64_t span_ms) {
  const int64_t end_ms = world_.now_ms() + span_ms;
  std::vector<Delivery> expected;
  for (int instant = 0; instant < kInstantsPerWaitMax && world_.now_ms() < end_ms; ++instant) {
    append(expected, world_.advance_to(std::min(end_ms, world_.next_due_ms().value_or(end_ms))));
  }
  return {Wait{world_.now_ms()}, std::move(expected)};
}

Action Scenario::replace_client() {
  const auto client = static_cast<Client>(rng_.below(kClients));
  return {ReplaceClient{client}, world_.disconnect(client)};
}

}  // namespace oracle
