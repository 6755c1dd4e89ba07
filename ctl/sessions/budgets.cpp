// `agentgpuctl budgets`: every budget and rate of a namespace, from their sessions.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <span>

#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "ctl/programs/program_name.hpp"
#include "ctl/sessions/phrases.hpp"
#include "shm/amount_name.hpp"

namespace agentgpu::ctl {
namespace {

struct SharedAmount {
  std::string key;
  Session session;
  bool is_rate;
  std::map<std::string, int64_t, std::less<>> vars = {};  // Empty if it has gone since the listing.
  int64_t age_ms = 0;

  // A preset of an earlier release lacks some.
  [[nodiscard]] int64_t operator[](std::string_view name) const {
    const auto found = vars.find(name);
    return found != vars.end() ? found->second : 0;
  }
  [[nodiscard]] int64_t held() const {
    return (*this)["held"] + (*this)["held_now"] + (*this)["held_before"];
  }
  [[nodiscard]] int64_t free() const {
    return std::max<int64_t>((*this)["total"] - (*this)["spent"] - held(), 0);
  }
  [[nodiscard]] std::string_view period() const {
    constexpr std::array<std::string_view, 4> kPeriods{"", "hour", "day", "month"};
    const auto renews = static_cast<size_t>((*this)["renews"]);
    return renews < kPeriods.size() ? kPeriods[renews] : "";
  }
};

std::vector<SharedAmount> list_amounts(const Options& options) {
  client::QueryResults results(options.socket);
  std::vector<SharedAmount> amounts;
  for (Name program = 1; program < limits::kNames; ++program) {
    const bool is_rate = covers("rate", results.text(program));
    if (!is_rate && !covers("budget", results.text(program))) continue;
    results.start({.program = program});
    while (const Decision* const seen = results.next()) {
      if ((seen->flags & AGENTGPU_FINAL) == 0)
        amounts.push_back({std::string(key_of(*seen)), seen->session, is_rate});
    }
  }
  std::ranges::sort(amounts, {}, &SharedAmount::key);
  return amounts;
}

void inspect_amounts(const Options& options, std::span<SharedAmount> amounts) {
  constexpr size_t kBatch = 64;
  constexpr std::chrono::seconds kPatience{10};
  Client client(options.socket);
  for (size_t asked = 0, answered = 0; answered < amounts.size(); ++answered) {
    for (; asked < std::min(answered + kBatch, amounts.size()); ++asked) {
      Input input = inspect(amounts[asked].session);
      input.tag = static_cast<uint32_t>(asked);
      client.submit(input);
    }
    const std::optional<Decision> decision = client.wait(kPatience);
    if (!decision)
      throw Error(AGENTGPU_ERROR_NO_DAEMON, "the daemon gave no answer; see `agentgpuctl status`");
    if (decision->inspection == nullptr) continue;
    SharedAmount& amount = amounts[decision->tag];
    amount.age_ms = decision->inspection->age_ms;
    for (const Value& var : std::span(decision->inspection->vars, decision->inspection->var_count))
      amount.vars.emplace(client.text(var.name), var.value);
  }
}

Json amount_json(const SharedAmount& amount) {
  const shm::AmountName name(amount.key);
  Json row = Json::object();
  row.set("name", name.text).set("session", amount.key);
  const auto set_amount = [&](std::string_view field, int64_t count) {
    name.is_cost ? row.set(field, name.in_units(count)) : row.set(field, count);
  };
  if (amount.is_rate) {
    for (const std::string_view limit : {"per_minute", "tokens_per_minute", "concurrent"}) {
      if (amount[limit] > 0) row.set(limit, amount[limit]);
    }
    row.set("requests", amount["grants"]).set("tokens", amount["spent"]);
    row.set("paused_ms", std::max<int64_t>(amount["paused_until"] - amount.age_ms, 0));
  } else {
    set_amount("total", amount["total"]);
    set_amount("spent", amount["spent"]);
    set_amount("held", amount.held());
    set_amount("free", amount.free());
    if (!amount.period().empty())
      row.set("per", amount.period()).set("renews_in_ms", amount["renews_at"] - amount.age_ms);
  }
  return row.set("calls", amount["holders"]).set("waiting", amount["waiting"]);
}

void print_amounts(const std::vector<SharedAmount>& amounts) {
  Grid budgets{{{"BUDGET", Grid::kName},
                {"TOTAL", Grid::kNumber},
                {"PER", Grid::kName},
                {"SPENT", Grid::kNumber},
                {"HELD", Grid::kNumber},
                {"FREE", Grid::kNumber},
                {"WAITING", Grid::kNumber}}};
  Grid rates{{{"RATE", Grid::kName},
              {"A MINUTE", Grid::kNumber},
              {"TOKENS A MINUTE", Grid::kNumber},
              {"AT ONCE", Grid::kNumber},
              {"CALLS", Grid::kNumber},
              {"WAITING", Grid::kNumber},
              {"PAUSED FOR", Grid::kNumber}}};
  for (const SharedAmount& amount : amounts) {
    const shm::AmountName name(amount.key);
    const std::string label = amount.key.empty() ? key_phrase("", amount.session) : std::string(name.text);
    const auto limit = [&](std::string_view var) { return amount[var] > 0 ? grouped(amount[var]) : "-"; };
    if (amount.is_rate) {
      const int64_t paused_ms = std::min(amount["paused_until"] - amount.age_ms, INT64_MAX / 1'000'000);
      rates.rows.push_back({label, limit("per_minute"), limit("tokens_per_minute"), limit("concurrent"),
                            grouped(amount["holders"]), grouped(amount["waiting"]),
                            paused_ms > 0 ? brief_age(paused_ms * 1'000'000) : "-"});
    } else {
      budgets.rows.push_back({label, amount_phrase(name, amount["total"]),
                              std::string(amount.period().empty() ? "-" : amount.period()),
                              amount_phrase(name, amount["spent"]), amount_phrase(name, amount.held()),
                              amount_phrase(name, amount.free()), grouped(amount["waiting"])});
    }
  }
  if (!budgets.rows.empty()) print_lines(budgets.lines());
  if (!budgets.rows.empty() && !rates.rows.empty()) fmt::print("\n");
  if (!rates.rows.empty()) print_lines(rates.lines());
}

}  // namespace

int run_budgets(const Options& options) {
  std::vector<SharedAmount> amounts = list_amounts(options);
  inspect_amounts(options, amounts);
  std::erase_if(amounts, [](const SharedAmount& amount) { return amount.vars.empty(); });
  if (options.json) {
    Json budgets = Json::array();
    Json rates = Json::array();
    for (const SharedAmount& amount : amounts) (amount.is_rate ? rates : budgets).push(amount_json(amount));
    Json::object().set("budgets", budgets).set("rates", rates).print();
  } else if (amounts.empty()) {
    fmt::print("no budgets or rates{}\n", namespace_hint(options));
  } else {
    print_amounts(amounts);
  }
  return kDone;
}

}  // namespace agentgpu::ctl
