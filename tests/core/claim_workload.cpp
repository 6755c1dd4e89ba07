// Budgets and rates must add up exactly, whatever happens to the daemon and to the owners of their claims.
//
// Spenders open claims, send and settle them, and die, often with inputs under way. A keeper has the amounts,
// and now and then inspects everything. It checks that against what each spender did and saw.
#include <algorithm>
#include <deque>
#include <map>

#include "client/key.hpp"
#include "program/presets.hpp"
#include "tests/core/host.hpp"
#include "tests/device/rules/oracle_judge.hpp"
#include "tests/oracle/audit.hpp"
#include "tests/oracle/reader.hpp"
#include "tests/oracle/sharing.hpp"

namespace agentgpu::test {
namespace {

constexpr int kClaimActions = 120;
constexpr size_t kLiveClaimsMax = 200;  // More than a round looks at.
constexpr size_t kSpenders = 3;
constexpr const char* kMarket = "market";
constexpr int64_t kBurstMs = 2;

struct Supply {
  const char* preset;
  std::vector<oracle::NamedValue> settings;
  std::string key = {};
  int64_t run = 0;
  int64_t total = 0;  // Of a budget.
  // Of the claims that are closed.
  int64_t charged = 0;
  int64_t grants_seen = 0;
  int64_t grants_unseen = 0;  // At most, since the last inspection.

  [[nodiscard]] bool is_budget() const { return std::string_view(preset) == "budget"; }
  [[nodiscard]] int64_t setting(const char* name) const { return oracle::find_named(settings, name)->value; }
};

struct Share {
  size_t supply;
  int64_t size;
  int64_t used;  // If it is settled. Never above the size, so no total may be passed.
};

struct Claim {
  std::string key;
  uint64_t owner;  // A peer's id.
  size_t line;
  std::vector<Share> shares;
  bool may_lapse;
  bool has_sent = false;  // These two are about inputs, which may be lost.
  bool has_settled = false;
  uint64_t run = 0;        // These are about decisions, which may not.
  std::string state = {};  // The latest that anyone has heard of.
  bool was_granted = false;
  bool was_sent = false;

  [[nodiscard]] bool has_ended() const {
    return state == "settled" || state == "withdrawn" || state == "denied";
  }
  [[nodiscard]] int64_t charge(const Share& share) const {
    return state == "settled" ? share.used : state == "abandoned" ? share.size : 0;
  }
};

class ClaimWorkload {
 public:
  ClaimWorkload(uint64_t seed, Tally& tally)
      : rng_(seed), tally_(tally), host_(seed, {.sessions_max = 2000, .first_run = 1}, tally) {
    for (const char* name : {"budget", "rate", "claim"})
      programs_[name] = oracle::read_program(program::preset(name).value());
    connect_all();
    for (uint32_t i = 0; Supply & supply : supplies_) {
      supply.key = fmt::format("{}supply {}", oracle::kSharedPrefix, i);
      submit(*keeper_, AGENTGPU_OPEN, supply.key, i++, supply.preset, supply.settings);
    }
    check_all();
  }

  void play() {
    for (int action = 1; action <= kClaimActions; ++action) {
      act();
      if (rng_.percent(60)) host_.run();
      if (action % 10 == 0) check_all();
    }
    while (!spenders_.empty()) dismiss(0);
    check_all();
    for (const Supply& supply : supplies_) {
      const oracle::Values& vars = found_.at(supply.key).inspection.vars;
      require(vars.at("held") + vars.at("holders") + vars.at("waiting") == 0, "{} is held by nobody",
              supply.key);
    }
    check_damaged_salvage();
  }

 private:
  // Lower tags are the numbers of supplies.
  static constexpr uint32_t kInspectionTag = 99;
  static constexpr uint32_t kFirstClaimTag = 100;

  void act() {
    const int64_t choice = rng_.between(0, 99);
    if (choice < 25) return open_claims(rng_.percent(10) ? 100 : 1 + rng_.below(10));
    if (choice < 70) return move_on(rng_.one_of({30, 70, 100}));
    if (choice < 85) return wait(rng_.between(1, 6));
    if (choice < 88) return host_.crash(rng_.between(0, 10));
    if (choice < 97) return replace_spender();
    rng_.percent(50) ? host_.reshard(static_cast<uint32_t>(rng_.between(1, 4))) : host_.salvage(false);
    connect_all();
    for (uint32_t i = 0; const Supply& supply : supplies_) submit(*keeper_, AGENTGPU_RESUME, supply.key, i++);
  }

  void connect_all() {
    spenders_.clear();
    for (const auto& [name, program] : programs_)
      host_.load(kMarket, std::string(program::preset(name).value()));
    keeper_ = &host_.connect(kMarket, [this](const Decision& decision) { hear_as_keeper(decision); });
    host_.run();
    // A salvage numbers the names anew.
    names_.clear();
    const auto learn = [this](const std::string& name) { names_[name] = keeper_->channel->find_name(name); };
    for (const auto& [name, program] : programs_) {
      learn(name);
      for (const oracle::NamedValue& var : program.vars) learn(var.name);
      for (const oracle::Event& event : program.events) learn(event.name);
    }
    while (spenders_.size() < kSpenders) hire();
  }

  void hire() {
    Peer& peer = host_.connect(kMarket, {});
    peer.on_decision = [this, &peer](const Decision& decision) { hear(*peer.channel, decision); };
    peer.may_stay_away = true;
    spenders_.push_back(&peer);
  }

  void dismiss(size_t number) {
    Peer& peer = *spenders_[number];
    spenders_.erase(spenders_.begin() + static_cast<ptrdiff_t>(number));
    host_.disconnect(peer);
  }

  // In a deploy, the new one first takes over the claims.
  void replace_spender() {
    const size_t number = rng_.below(kSpenders);
    hire();
    if (rng_.percent(30)) {
      host_.run();
      for (auto& [tag, claim] : claims_) {
        if (claim.owner != spenders_[number]->id) continue;
        claim.owner = spenders_.back()->id;
        submit(*spenders_.back(), AGENTGPU_RESUME, claim.key, tag);
      }
      host_.run();
    }
    if (rng_.percent(30)) host_.crash();
    dismiss(number);
  }

  Peer* owner_of(const Claim& claim) {
    const auto found = std::ranges::find(spenders_, claim.owner, &Peer::id);
    return found != spenders_.end() ? *found : nullptr;
  }

  void wait(int64_t span_ms) {
    host_.run();
    for (const int64_t until_ms = host_.now_ms() + span_ms; host_.now_ms() < until_ms;)
      host_.advance(until_ms);
  }

  void submit(Peer& peer, uint8_t kind, const std::string& key, uint32_t tag, const std::string& name = {},
              const std::vector<oracle::NamedValue>& given = {}) {
    std::vector<Value> values;
    values.reserve(given.size());
    for (const auto& [value_name, value] : given) values.push_back({names_.at(value_name), value});
    Input input = event(client::hash_key(key), name.empty() ? 0 : names_.at(name), values);
    input.kind = kind;
    input.tag = tag;
    if (kind == AGENTGPU_OPEN) {
      input.flags = AGENTGPU_KEEP;
      input.key = key.data();
      input.key_bytes = static_cast<uint32_t>(key.size());
    }
    require(peer.channel->submit({&input, 1}) == 1, "an input does not fit");
  }

  void open_claims(size_t count) {
    for (; count > 0 && claims_.size() < kLiveClaimsMax; --count) {
      Peer& owner = *rng_.pick(spenders_);
      const uint32_t tag = ++last_tag_;
      Claim claim{fmt::format("{}claim {}", oracle::kSharedPrefix, tag),
                  owner.id,
                  rng_.below(lines_.size()),
                  {},
                  rng_.percent(15)};
      std::vector<oracle::NamedValue> vars;
      if (claim.may_lapse)
        vars.push_back({rng_.one_of({"wait_ms", "hold_ms", "hold_ms"}), rng_.between(1, 8)});
      for (const size_t supply : lines_[claim.line]) {
        const int64_t size = rng_.between(0, 20);
        claim.shares.push_back({supply, size, rng_.between(0, size)});
        vars.push_back({fmt::format("amount_{}", claim.shares.size()), supplies_.at(supply).run});
        vars.push_back({fmt::format("size_{}", claim.shares.size()), size});
      }
      submit(owner, AGENTGPU_OPEN, claim.key, tag, "claim", vars);
      claims_.emplace(tag, std::move(claim));
    }
  }

  // Takes about `percent` of the claims a step further.
  void move_on(int percent) {
    std::vector<uint32_t> closed;
    for (auto& [tag, claim] : claims_) {
      if (!rng_.percent(percent)) continue;
      Peer* const owner = owner_of(claim);
      Peer& sender = owner != nullptr ? *owner : *keeper_;
      const bool gives_up = owner != nullptr && !claim.has_sent && !claim.has_settled && rng_.percent(2);
      if (claim.has_ended() || gives_up) {
        submit(sender, AGENTGPU_CLOSE, claim.key, tag);
        closed.push_back(tag);
      } else if (owner != nullptr && claim.state == "granted" && !claim.has_sent && rng_.percent(90)) {
        claim.has_sent = true;
        submit(sender, AGENTGPU_EVENT, claim.key, tag, "send");
      } else if (owner != nullptr ? claim.was_granted : claim.state == "abandoned") {
        settle(sender, tag, claim);  // Perhaps again, before it has heard of the first.
      }
    }
    for (const uint32_t tag : closed) retire(tag);
  }

  void settle(Peer& sender, uint32_t tag, Claim& claim) {
    std::vector<oracle::NamedValue> fields;
    fields.reserve(claim.shares.size());
    for (const Share& share : claim.shares)
      fields.push_back({fmt::format("used_{}", fields.size() + 1), share.used});
    claim.has_settled = true;
    submit(sender, AGENTGPU_EVENT, claim.key, tag, "settle", fields);
  }

  // Its charge can't change any more, even if its close is lost along with its owner.
  void retire(uint32_t tag) {
    const Claim claim = std::move(claims_.extract(tag).mapped());
    for (const Share& share : claim.shares) {
      Supply& supply = supplies_.at(share.supply);
      supply.charged += claim.charge(share);
      if (claim.state != "denied") ++(claim.was_granted ? supply.grants_seen : supply.grants_unseen);
    }
  }

  void hear(const client::Channel& channel, const Decision& decision) {
    const auto found = claims_.find(decision.tag);
    if (found == claims_.end()) return;
    require(decision.status != AGENTGPU_REFUSED, "an input for {} is refused", found->second.key);
    note_state(found->second, channel.name_text(decision.state), decision.run);
  }

  void note_state(Claim& claim, const std::string& state, uint64_t run) {
    require(claim.run == 0 || claim.run == run, "{} was opened twice", claim.key);
    claim.run = run;
    require(state != "settled" || claim.has_settled, "{} is settled unasked", claim.key);
    require(state != "abandoned" || claim.has_sent, "{} is charged, but was never sent", claim.key);
    require(state != "withdrawn" || !claim.was_sent, "{} was sent, but is not charged", claim.key);
    require(state != "denied" || !claim.was_granted, "{} is denied after its grant", claim.key);
    require((state != "withdrawn" && state != "abandoned") || claim.may_lapse || owner_of(claim) == nullptr,
            "{} is {}, though its owner lives", claim.key, state);
    // Two clients may hear of one claim, each in its own time.
    if (stage_of(state) <= stage_of(claim.state)) return;
    claim.state = state;
    claim.was_sent |= state == "sent" || state == "abandoned";
    tally_.abandoned_claims += state == "abandoned" ? 1 : 0;
    if (state == "granted" || state == "settled" || claim.was_sent) note_grant(claim);
  }

  void note_grant(Claim& claim) {
    tally_.grants += std::exchange(claim.was_granted, true) ? 0 : 1;
    last_granted_[claim.line] = std::max(last_granted_[claim.line], claim.run);
  }

  static ptrdiff_t stage_of(std::string_view state) {
    constexpr std::array<std::string_view, 5> kStages{"", "waiting", "granted", "sent", "abandoned"};
    return std::ranges::find(kStages, state) - kStages.begin();
  }

  void hear_as_keeper(const Decision& decision) {
    client::Channel& channel = *keeper_->channel;
    if (decision.tag == kInspectionTag) {
      ++inspected_;
      if (decision.inspection == nullptr) return;
      const oracle::Inspection found = translate_inspection(channel, decision);
      found_[keys_.at(decision.session.low)] = {&programs_.at(found.program), found,
                                                static_cast<int64_t>(found.run)};
      return;
    }
    if (decision.tag >= kFirstClaimTag) return hear(channel, decision);
    Supply& supply = supplies_.at(decision.tag);
    require((decision.flags & AGENTGPU_REPORT) != 0, "{} gives no report", supply.key);
    supply.run = static_cast<int64_t>(decision.run);
    const auto reported = [&](const char* name) {
      return value_of(decision, channel.find_name(name)).value();
    };
    if (supply.is_budget()) {
      require(reported("held") <= reported("left"), "{} has granted more than is left", supply.key);
    } else {
      require(reported("calls") <= supply.setting("concurrent"), "{} has too many holders", supply.key);
    }
  }

  void inspect_all() {
    // They must be of one moment, and after a restart among them the claims would arrive again.
    host_.without_faults([this] { ask_for_inspections(); });
  }

  void ask_for_inspections() {
    found_.clear();
    keys_.clear();
    const auto ask = [this](const std::string& key) {
      keys_[client::hash_key(key).low] = key;
      Input input = inspect(client::hash_key(key));
      input.tag = kInspectionTag;
      require(keeper_->channel->submit({&input, 1}) == 1, "an inspection does not fit");
    };
    for (const Supply& supply : supplies_) ask(supply.key);
    for (const auto& [tag, claim] : claims_) ask(claim.key);
    inspected_ = 0;
    host_.run();
    require(inspected_ == keys_.size(), "{} inspections got {} answers", keys_.size(), inspected_);
  }

  void check_all() {
    inspect_all();
    oracle::audit(found_);
    std::vector<uint32_t> never_opened;
    for (auto& [tag, claim] : claims_) {
      if (found_.contains(claim.key)) {
        check_claim(claim, found_.at(claim.key).inspection);
      } else {
        require(claim.run == 0 && owner_of(claim) == nullptr, "{} is lost", claim.key);
        never_opened.push_back(tag);
      }
    }
    for (const uint32_t tag : never_opened) claims_.erase(tag);
    for (const auto& [tag, claim] : claims_) {
      require(claim.state != "waiting" || claim.run > last_granted_[claim.line], "{} was passed over",
              claim.key);
    }
    for (uint32_t number = 0; number < supplies_.size(); ++number) check_supply(number);
  }

  void check_claim(Claim& claim, const oracle::Inspection& found) {
    require(
        stage_of(found.state) >= stage_of(claim.state) && (!claim.has_ended() || found.state == claim.state),
        "{} was seen {}, but is {}", claim.key, claim.state, found.state);
    require(!claim.was_granted || found.vars.at("granted") == 1, "the grant of {} is lost", claim.key);
    require(found.owned == (owner_of(claim) != nullptr), "{} is wrong about its owner", claim.key);
    require(found.owned || found.vars.at("released") == 1, "{} holds for nobody", claim.key);
    note_state(claim, found.state, found.run);
    if (found.vars.at("granted") == 1) note_grant(claim);
  }

  void check_supply(uint32_t number) {
    Supply& supply = supplies_.at(number);
    int64_t charged = supply.charged;
    int64_t grants = supply.grants_seen;
    for (const auto& [tag, claim] : claims_) {
      const auto share = std::ranges::find(claim.shares, number, &Share::supply);
      if (share == claim.shares.end()) continue;
      charged += claim.charge(*share);
      grants += claim.was_granted ? 1 : 0;
    }
    const oracle::Values& vars = found_.at(supply.key).inspection.vars;
    require(vars.at("spent") == charged, "{} has spent {}, but its claims {}", supply.key, vars.at("spent"),
            charged);
    require(vars.at("grants") >= grants && vars.at("grants") <= grants + supply.grants_unseen,
            "{} counts {} grants, but its claims {}", supply.key, vars.at("grants"), grants);
    supply.grants_seen += vars.at("grants") - grants;
    supply.grants_unseen = 0;
    check_offer(supply, vars);
    if (!supply.is_budget()) return;
    supply.total = std::max(supply.total, charged + supply.setting("total"));
    submit(*keeper_, AGENTGPU_EVENT, supply.key, number, "resize", {{"total", supply.total}});
  }

  // Its rules must have heard of every change.
  void check_offer(const Supply& supply, const oracle::Values& vars) const {
    if (supply.is_budget()) {
      const int64_t left = vars.at("total") - vars.at("spent") - vars.at("held");
      require(left >= 0 && vars.at("free") == left, "{} offers {} of {}", supply.key, vars.at("free"), left);
      return;
    }
    require(
        vars.at("requests") == vars.at("grants") && vars.at("tokens") == vars.at("held") + vars.at("spent"),
        "{} has missed a change", supply.key);
    const int64_t per_minute = supply.setting("per_minute");
    require(per_minute == 0 || (vars.at("grants") - 1) * 60'000 <= (host_.now_ms() + kBurstMs) * per_minute,
            "{} has granted too fast", supply.key);
  }

  // Whole steps may be lost then, and their charges with them. What is left must still fit together.
  void check_damaged_salvage() {
    while (spenders_.size() < kSpenders) hire();
    for (int i = 0; i < 5; ++i) {
      open_claims(10);
      move_on(70);
      wait(2);
    }
    host_.salvage(true);
    connect_all();
    inspect_all();
    oracle::audit(found_);
    for (const Supply& supply : supplies_) {
      if (!found_.contains(supply.key)) continue;
      const oracle::Values& vars = found_.at(supply.key).inspection.vars;
      require(vars.at("holders") + vars.at("waiting") == 0, "after a salvage, {} is held by nobody",
              supply.key);
      if (supply.is_budget())
        require(vars.at("free") == vars.at("most"), "{} keeps something back", supply.key);
    }
  }

  oracle::Rng rng_;
  Tally& tally_;
  // A budget's total is kept this far above what it has spent.
  std::array<Supply, 5> supplies_{{
      {"budget", {{"total", 150}}},
      {"budget", {{"total", 300}}},
      {"budget", {{"total", 500}}},
      {"rate", {{"per_minute", 600'000}, {"concurrent", 30}, {"burst_ms", kBurstMs}}},
      {"rate", {{"per_minute", 0}, {"tokens_per_minute", 3'000'000}, {"concurrent", 100}}},
  }};
  std::vector<std::vector<size_t>> lines_{{0},       {3},       {0, 2}, {1, 2},
                                          {0, 2, 3}, {1, 2, 4}, {4, 3}, {1, 0, 2, 3, 4}};
  std::map<size_t, uint64_t> last_granted_;  // The highest run, by line.
  std::map<uint32_t, Claim> claims_;         // By tag, until they are closed.
  uint32_t last_tag_ = kFirstClaimTag;
  std::map<std::string, oracle::Program> programs_;
  std::map<std::string, Name> names_;

  // Of the latest inspections.
  std::map<uint64_t, std::string> keys_;
  std::map<std::string, oracle::Audited> found_;
  size_t inspected_ = 0;

  Host host_;
  Peer* keeper_ = nullptr;
  std::vector<Peer*> spenders_;
};

}  // namespace

void simulate_claims(uint64_t seed, Tally& tally) { ClaimWorkload(seed, tally).play(); }

}  // namespace agentgpu::test
