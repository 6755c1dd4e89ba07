// Any text is a program or a clear error. A program is sound, links, and runs.
#include <algorithm>
#include <array>
#include <optional>

#include "client/key.hpp"
#include "core/local_service.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "program/compile.hpp"
#include "program/presets.hpp"
#include "program/verify.hpp"
#include "tests/fuzz/programs.hpp"
#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {
namespace {

constexpr int kTimersMax = 4;

std::optional<program::Program> compile(std::string_view text) {
  try {
    return program::compile(text, "fuzz.toml");
  } catch (const program::Error& error) {
    const std::string_view message = error.what();
    require(std::ranges::none_of(message, [](unsigned char c) { return c < ' ' || c == 0x7F; }),
            "an error has no control character");
    require(error.line() <= std::ranges::count(text, '\n') + 1, "an error's line is in the text");
    return std::nullopt;
  }
}

// Opens a session, sends it each event once, and lets its timers fire.
void exercise(const program::Program& program) {
  core::LocalService service(device::make_cpu_backend(), device::Settings{.sessions_max = 1});
  require(service.load(program).is_new, "a first load is new");
  require(!service.load(program).is_new, "a second load changes nothing");

  client::Channel& channel = service.connect();
  const auto decide = [&](uint8_t kind, const std::string& name) {
    agentgpu_input input{};
    input.kind = kind;
    input.session = client::hash_key(shm::kSharedPrefix);
    input.name = channel.find_name(name);
    channel.submit({&input, 1});
    service.run();
    int answers = 0;
    for (agentgpu_decision decision{}; channel.poll({&decision, 1}) > 0;) {
      answers += decision.status != AGENTGPU_TIMER ? 1 : 0;  // A claim is soon woken.
      require(decision.status != AGENTGPU_REFUSED, "what a program declares is not refused");
    }
    require(answers == 1, "an input gets one decision");
  };
  decide(AGENTGPU_OPEN, program.name);
  for (const program::Event& event : program.events) decide(AGENTGPU_EVENT, event.name);
  for (int i = 0; i < kTimersMax; ++i) service.advance(core::LocalService::kClockMsMax);
}

}  // namespace

void run(std::string_view input) {
  if (const std::optional<program::Program> program = compile(input)) {
    program::verify(*program);
    exercise(*program);
  }
}

std::vector<std::string> seeds() {
  std::vector<std::string> texts{std::string(kSurvey), R"toml(name = "a"
start = "s"
vars.x = 1
states.s = { final = true, args.y = "min(x, 2) * -3 >> 1 ^ 4 | 5 & 6 || 7 <= x" }
)toml"};
  for (const std::string_view name : program::preset_names()) texts.emplace_back(*program::preset(name));
  return texts;
}

}  // namespace agentgpu::fuzz
