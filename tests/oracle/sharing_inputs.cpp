#include "tests/oracle/sharing_inputs.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tests/oracle/expression_generator.hpp"

namespace oracle {
namespace {

constexpr int64_t kDayMs = 86'400'000;

void put_value(Input& input, const std::string& name, int64_t value) {
  std::erase_if(input.values, [&](const NamedValue& given) { return given.name == name; });
  input.values.push_back({name, value});
}

}  // namespace

SharingInputs::SharingInputs(Rng& rng, const World& world, InputGenerator& generator, size_t claims)
    : rng_(rng), world_(world), generator_(generator), plain_keys_{"agentgpu/shared", "Agentgpu/shared/a0"} {
  for (int i = rng.one_of({2, 2, 3, 3, 4, 7}); i > 0; --i)
    amount_keys_.push_back(fmt::format("{}a{}", kSharedPrefix, i));
  claim_keys_.emplace_back(kSharedPrefix);
  while (claim_keys_.size() < claims)
    claim_keys_.push_back(fmt::format("{}c{}", kSharedPrefix, claim_keys_.size()));
  for (int i = rng.one_of({3, 5, 10}); i > 0; --i)
    lines_.push_back(rng.sample(amount_keys_, rng.one_of({1, 1, 2, 2, 2, 3, 6})));
}

void SharingInputs::learn(const Program& program) {
  if (program.shares) amount_programs_.insert(program.name);
  if (!program.needs.empty()) claim_programs_.insert(program.name);
}

std::vector<std::string> SharingInputs::keys() const {
  std::vector<std::string> keys = amount_keys_;
  keys.insert(keys.end(), claim_keys_.begin(), claim_keys_.end());
  keys.insert(keys.end(), plain_keys_.begin(), plain_keys_.end());
  return keys;
}

const Session* SharingInputs::find(const std::string& key) const {
  const auto found = world_.sessions().find(key);
  return found != world_.sessions().end() ? &found->second : nullptr;
}

Input SharingInputs::next() {
  const std::string& key = choose_key();
  Input input = choose_input(key);
  input.session = key;
  input.tell_close = (input.kind == Kind::kOpen || input.kind == Kind::kResume) && rng_.percent(50);
  return input;
}

// A missing amount is soon replaced, and a claim that waits is mostly left to wait.
const std::string& SharingInputs::choose_key() {
  if (rng_.percent(2)) return rng_.pick(plain_keys_);
  const std::string& amount_key = rng_.pick(amount_keys_);
  const Session* amount = find(amount_key);
  if (amount == nullptr || amount->state->final || rng_.percent(claim_keys_.size() > 100 ? 4 : 15))
    return amount_key;
  for (;;) {
    const std::string& key = rng_.pick(claim_keys_);
    const Session* claim = find(key);
    const bool waits = claim != nullptr && !claim->program->needs.empty() && claim->vars.at("granted") == 0 &&
                       claim->vars.at("released") == 0;
    if (!waits || rng_.percent(5)) return key;
  }
}

Input SharingInputs::choose_input(const std::string& key) {
  if (generator_.noise() && rng_.percent(50)) return generator_.next(key);
  const Session* session = find(key);
  if (session == nullptr) {
    const bool is_plain = std::ranges::count(plain_keys_, key) > 0;
    const bool wants_amount = is_plain ? rng_.percent(50) : std::ranges::count(amount_keys_, key) > 0;
    return wants_amount ? open_amount() : open_claim();
  }
  const bool is_for_claims = std::ranges::count(claim_keys_, key) > 0;
  const bool is_in_place = is_for_claims ? !session->program->needs.empty() : session->program->shares;
  if (rng_.percent(session->state->final || !is_in_place ? 90 : is_for_claims ? 30 : 5))
    return generator_.resume_or_close(Kind::kClose, *session);
  if (rng_.percent(session->owner ? 5 : 50)) return generator_.resume_or_close(Kind::kResume, *session);
  if (rng_.percent(5)) return generator_.resume_or_close(Kind::kDisown, *session);
  Input input = generator_.event(*session);
  tame(input);
  return input;
}

Input SharingInputs::open_amount() {
  const std::string& name = rng_.pick(amount_programs_);
  Input input = generator_.open(name);
  tame(input);
  for (const char* setting :
       {"total", "renews", "date_ms", "per_minute", "tokens_per_minute", "concurrent", "pressure"}) {
    if (find_named(world_.newest(name)->vars, setting) != nullptr)
      put_value(input, setting, plausible(setting));
  }
  return input;
}

Input SharingInputs::open_claim() {
  const std::string& name = rng_.pick(claim_programs_);
  Input input = generator_.open(name);
  tame(input);
  const std::vector<Need>& needs = world_.newest(name)->needs;
  std::vector<std::string> line =
      rng_.percent(85) ? rng_.pick(lines_) : rng_.sample(amount_keys_, rng_.below(4));
  // Needs that are not in use may come anywhere.
  if (rng_.percent(15)) line.insert(line.begin() + rng_.between(0, std::ssize(line)), "");
  if (rng_.percent(2)) line.push_back(rng_.pick(amount_keys_));
  line.resize(needs.size());
  for (size_t i = 0; i < needs.size(); ++i) {
    put_value(input, needs[i].amount, line[i].empty() ? 0 : amount_at(line[i]));
    put_value(input, needs[i].size,
              generator_.noise() && rng_.percent(30) ? random_value(rng_) : rng_.between(0, 7));
  }
  return input;
}

int64_t SharingInputs::amount_at(const std::string& key) {
  const bool strays = rng_.percent(2);
  const Session* amount = find(strays ? rng_.pick(plain_keys_) : key);
  const uint64_t known = generator_.last_known_run();
  if (amount != nullptr && amount->run <= known && !rng_.percent(2)) return amount_of(amount->run);
  if (rng_.percent(30)) return amount_of(kForeignRun);
  return known > 0 && rng_.percent(70) ? amount_of(1 + rng_.below(known)) : random_value(rng_);
}

void SharingInputs::tame(Input& input) {
  // An open seldom has cause to set what the presets call progress.
  if (input.kind == Kind::kOpen && !generator_.noise()) {
    std::erase_if(input.values, [this](const NamedValue& given) {
      return !given.name.ends_with("_ms") && rng_.percent(90);
    });
  }
  if (input.kind == Kind::kOpen && world_.newest(input.name) != nullptr && rng_.percent(5))
    put_value(input, rng_.pick(settable_built_ins(*world_.newest(input.name))).name, 0);
  for (NamedValue& given : input.values) {
    if (!generator_.noise()) given.value = plausible(given.name);
  }
}

// The names are those of the presets.
int64_t SharingInputs::plausible(const std::string& name) {
  if (name == "total") return rng_.one_of({6, 10, 10, 20, 20, 40, 100});
  if (name == "renews") return rng_.between(0, 3);
  // Just before midnight, often at the end of January or February.
  if (name == "date_ms")
    return rng_.one_of({int64_t{31}, int64_t{59}, rng_.between(1, 50'000)}) * kDayMs - rng_.between(1, 40);
  if (name == "per_minute") return rng_.one_of({0, 0, 7000, 30'000, 200'000});
  if (name == "tokens_per_minute") return rng_.one_of({0, 0, 0, 40'000, 300'000});
  if (name == "pressure") return rng_.one_of({0, 1000});
  if (name == "concurrent") return rng_.between(0, 3);
  if (name.ends_with("_ms")) return rng_.one_of({0, 2, 5, 10, 30, 100});
  return rng_.one_of({0, 0, 0, 1, 1, 2, 3, 5});
}

}  // namespace oracle
