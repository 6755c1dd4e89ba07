#include "ctl/replay/script.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "ctl/output/text.hpp"

namespace agentgpu::ctl::replay {
namespace {

// A prime, so that no step loses what came before; and of 31 bits, so that a decision takes one slot.
constexpr uint64_t kModulus = 2'147'483'647;

constexpr uint64_t multiplier_of(uint32_t route) { return 48'271 + route; }

std::string bank_text(uint32_t bank, uint32_t routes) {
  std::string text = fmt::format(R"(
[states.{}]
report = {{ steps = "steps", digest = "digest" }}
rules = [
  {{ when = "bank != {}", goto = "switching" }},
)",
                                 bank_name(bank), bank);
  for (uint32_t route = bank * kBankRoutes; route < std::min((bank + 1) * kBankRoutes, routes); ++route) {
    text += fmt::format(R"(  {{ on = "{}", set = {{ steps = "steps + 1", bank = "event.bank", )"
                        R"(digest = "(digest * {} + event.value) % {}" }} }},)"
                        "\n",
                        event_name(route), multiplier_of(route), kModulus);
  }
  return text + "]\n";
}

std::string program_text(uint32_t routes) {
  std::string text = R"(name = "replay"
start = "switching"
vars = { steps = 0, digest = 0, bank = 0 }

[events]
)";
  for (uint32_t route = 0; route < std::min(routes, kBankRoutes); ++route)
    text += fmt::format("{} = [\"value\", \"bank\"]\n", event_name(route));
  for (uint32_t bank = 0; bank * kBankRoutes < routes; ++bank) {
    text += fmt::format("\n[[states.switching.rules]]\nwhen = \"bank == {}\"\ngoto = \"{}\"\n", bank,
                        bank_name(bank));
    text += bank_text(bank, routes);
  }
  return text;
}

void require_at_most(size_t most, size_t count, std::string_view what) {
  if (count <= most) return;
  throw std::runtime_error(
      fmt::format("the load has {} {}, and replay takes at most {}", grouped(count), what, grouped(most)));
}

}  // namespace

std::string event_name(uint32_t route) { return fmt::format("event_{}", route % kBankRoutes); }
std::string bank_name(uint32_t bank) { return fmt::format("bank_{}", bank); }

Script write_script(const plan::Load& load) {
  require_at_most(kRoutesMax, load.routes.size(), "routes");
  require_at_most(limits::kSessions, load.sessions, "sessions");
  Script script{program_text(static_cast<uint32_t>(load.routes.size())), std::vector<Expected>(load.sessions),
                std::vector<Expected>(load.events.size())};
  std::vector<Expected*> latest(load.sessions);
  for (uint32_t session = 0; session < load.sessions; ++session) {
    script.opens[session].digest = session + 1;
    latest[session] = &script.opens[session];
  }
  for (size_t i = 0; i < load.events.size(); ++i) {
    const plan::Event& event = load.events[i];
    Expected& before = *latest[event.session];
    before.bank = event.route / kBankRoutes;
    script.events[i] = {
        .steps = before.steps + 1,
        .digest = static_cast<uint32_t>((before.digest * multiplier_of(event.route) + i) % kModulus)};
    latest[event.session] = &script.events[i];
  }
  return script;
}

}  // namespace agentgpu::ctl::replay
