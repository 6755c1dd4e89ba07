// Runs the benchmark's load through the emulated kernel, and prints what each kind of round costs as one JSON
// object. perf/kernel_cost.py runs it; docs/internals/engines.md has the method.
//
// Given the name of one kind of round, it prints that one by source line instead.
#include <cstdio>

#include "core/local_service.hpp"
#include "ctl/bench/workload.hpp"
#include "ctl/output/json.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "journal/memory_disk.hpp"
#include "perf/kernel_cost/counter.hpp"
#include "program/compile.hpp"
#include "tests/emulator/runtime/context.hpp"

namespace agentgpu::kernel_cost {
namespace {

using ctl::Json;

struct Case {
  const char* name;
  uint32_t events;
  bool is_durable = false;
  bool device::Tuning::*without = nullptr;
  bool has_lives = false;  // Opens and closes are among its inputs. An open takes several slots.
};
constexpr std::array kCases{Case{"no event, in memory", 0},
                            Case{"1 event, in memory", 1},
                            Case{"32 events, in memory", 32},
                            Case{"1,024 events, in memory", 1024},
                            Case{"1,024 slots of whole lives, in memory", 1024, false, nullptr, true},
                            Case{"no event, durable", 0, true},
                            Case{"1 event, durable", 1, true},
                            Case{"32 events, durable", 32, true},
                            Case{"1,024 events, durable", 1024, true},
                            Case{"1 event, without short_rounds", 1, false, &device::Tuning::short_rounds}};

constexpr uint32_t kTableSessions = 1'000'000;  // It sets the depth of the timers' tree.
constexpr uint32_t kRoundsMin = 4;
constexpr uint32_t kEventsMin = 256;  // So that the mean is over all of the load's routes.

// A server for `bench::Workload` that runs the kernel whenever its client has sent so many inputs.
class Server {
 public:
  Server(const std::shared_ptr<device::Gpu>& gpu, const Case& wanted)
      : disk_(wanted.is_durable ? journal::make_memory_disk() : nullptr),
        service_(device::make_cuda_backend(gpu), {.engine = settings_for(wanted)}, disk_.get()) {
    const std::string text = bench::program_text();
    service_.load(program::compile(text, "bench"), "", text);
  }

  Name name(const char* text) { return channel_.find_name(text); }
  std::string text(Name name) { return channel_.name_text(name); }

  size_t submit(std::span<const Input> inputs) {
    const size_t count = channel_.submit(inputs.first(std::min(inputs.size(), inputs_per_launch - sent_)));
    sent_ += count;
    return count;
  }
  std::span<Decision> poll(std::span<Decision> room) { return room.first(channel_.poll(room)); }
  std::span<Decision> wait(std::span<Decision> room, std::chrono::seconds /*patience*/) {
    service_.run();
    sent_ = 0;
    after_launch();
    return poll(room);
  }

  // The engine looks how far a client has read only when its ring seems half full, and until then takes no
  // more than it knows that it can answer. After this it knows of room for three full rounds.
  void renew_room() {
    std::vector<Input> refused(limits::kDecisionSlots / 4 + 1);
    for (size_t i = 0; i < refused.size(); ++i) refused[i] = resume({i, 0});
    for (int i = 0; i < 2; ++i) {
      channel_.submit(refused);
      service_.run();
    }
    for (Decision decision{}; channel_.poll({&decision, 1}) > 0;) {
    }
    service_.run();
  }

  size_t inputs_per_launch = limits::kInputSlots / 2;
  std::function<void()> after_launch = [] {};

 private:
  static device::Settings settings_for(const Case& wanted) {
    device::Settings settings{.sessions_max = kTableSessions,
                              .hash_seed = shm::Key{0x9E37'79B9'7F4A'7C15, 0xC2B2'AE3D'27D4'EB4F}};
    if (wanted.without != nullptr) settings.tuning.*wanted.without = false;
    return settings;
  }

  std::unique_ptr<journal::Disk> disk_;
  core::LocalService service_;
  client::Channel& channel_ = service_.connect();
  size_t sent_ = 0;
};

// As under a steady load, the full round that counts has a full one before it and after it.
const Round& round_that_counts(const Case& wanted, const std::vector<Round>& launch) {
  const Round& round = launch.at(wanted.events == 0                   ? launch.size() - 1
                                 : wanted.events == device::kStepsMax ? 1
                                                                      : 0);
  if (round.input_bytes == wanted.events * sizeof(shm::InputSlot)) return round;
  throw std::runtime_error(
      fmt::format("a round of {} read {} bytes of inputs", wanted.name, round.input_bytes));
}

Json mean_json(const Round& sum, uint64_t rounds, bool is_by_line) {
  Json parts = Json::object();
  const auto add = [&](std::string_view name, const Row& row) {
    Json counts = Json::object();
    for (size_t i = 0; i < kCounts; ++i) counts.set(kCountNames[i], (row[i] + rounds / 2) / rounds);
    parts.set(name, counts);
  };
  for (const auto& [lines, row] : sum.by_line) add(lines, row);
  for (size_t phase = 0; phase < sum.by_phase.size() && !is_by_line; ++phase)
    add(kPhaseNames[phase], sum.by_phase[phase]);
  return parts;
}

// The mix of the benchmark itself, once closes and opens have begun. A launch's first round is full unless
// the engine knows of too little room for decisions.
Json measure_lives(const std::shared_ptr<device::Gpu>& gpu, const Case& wanted, bool is_by_line) {
  Server server(gpu, wanted);
  bench::Workload workload(server, 3 * wanted.events,
                           {.in_flight_max = wanted.events + bench::kBatch, .spins_max = 0});
  workload.open({}, 0);

  constexpr uint32_t kEarlyLaunches = 2;
  Counter counter(is_by_line);
  Round sum;
  uint32_t launches = 0;
  uint64_t rounds = 0;
  server.inputs_per_launch = wanted.events;
  server.after_launch = [&] {
    const Round first = counter.take_rounds().at(0);
    if (++launches <= kEarlyLaunches || first.input_bytes < wanted.events * sizeof(shm::InputSlot)) return;
    sum.add(first);
    ++rounds;
  };
  emulator::LockedContext()->device.machine.tracer = &counter;
  workload.stream_inputs(uint64_t{kEarlyLaunches + 4 * kRoundsMin} * wanted.events);
  emulator::LockedContext()->device.machine.tracer = nullptr;
  if (rounds < kRoundsMin)
    throw std::runtime_error(fmt::format("only {} rounds of {} were full", rounds, wanted.name));
  return mean_json(sum, rounds, is_by_line);
}

Json measure(const std::shared_ptr<device::Gpu>& gpu, const Case& wanted, bool is_by_line) {
  if (wanted.has_lives) return measure_lives(gpu, wanted, is_by_line);
  const uint32_t per_launch =
      wanted.events == device::kStepsMax ? 3 * wanted.events : std::max(wanted.events, 1U);
  Server server(gpu, wanted);
  bench::Workload workload(server, std::max(per_launch, kEventsMin),
                           {.in_flight_max = 2 * limits::kInputSlots, .spins_max = 0});
  workload.open({}, 0);
  workload.step_all();

  Counter counter(is_by_line);
  Round sum;
  uint64_t rounds = 0;
  server.inputs_per_launch = per_launch;
  while (rounds < kRoundsMin) {
    server.after_launch = [] {};
    workload.replace_ended();  // An open takes two slots, so a round of them would hold fewer events.
    server.after_launch = [&] {
      sum.add(round_that_counts(wanted, counter.take_rounds()));
      ++rounds;
    };
    if (wanted.events == device::kStepsMax) server.renew_room();
    emulator::LockedContext()->device.machine.tracer = &counter;
    workload.step_all();
    emulator::LockedContext()->device.machine.tracer = nullptr;
  }
  return mean_json(sum, rounds, is_by_line);
}

void run(const char* only) {
  const std::shared_ptr<device::Gpu> gpu = device::open_gpu();
  emulator::LockedContext()->device.schedule = emulator::Schedule::kInStep;
  // The host then does nothing during a launch's rounds.
  emulator::LockedContext()->options = {.slice = 1'500'000, .runs_unasked = false};
  if (only != nullptr) {
    const auto* const wanted = std::ranges::find(kCases, std::string_view(only), &Case::name);
    if (wanted == kCases.end())
      throw std::runtime_error(fmt::format("the report has no round of '{}'", only));
    return measure(gpu, *wanted, true).print();
  }
  Json cases = Json::object();
  for (const Case& wanted : kCases) cases.set(wanted.name, measure(gpu, wanted, false));
  cases.print();
}

}  // namespace
}  // namespace agentgpu::kernel_cost

int main(int argc, char** argv) try {
  agentgpu::kernel_cost::run(argc > 1 ? argv[1] : nullptr);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::fprintf(stderr, "perf_kernel_cost: %s\n", error.what());
  return EXIT_FAILURE;
}
