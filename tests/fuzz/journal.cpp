// Any state folder is refused unchanged, or gives a daemon that runs and can start again. Whatever a salvage
// makes of it verifies.
#include <array>
#include <deque>
#include <stdexcept>

#include "client/key.hpp"
#include "core/durable/decoder.hpp"
#include "core/durable/history.hpp"
#include "core/durable/records.hpp"
#include "core/durable/state_tools.hpp"
#include "journal/format.hpp"
#include "program/compile.hpp"
#include "program/presets.hpp"
#include "tests/fuzz/hostile_clients.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/fuzz/world.hpp"

namespace agentgpu::fuzz {
namespace {

using Files = test::SimulatedDisk::Files;

// The first byte of an input. Texts follow: the files or, so as to get past the checksums, the bodies of
// blocks, where an empty one starts the next file.
enum Form : char { kFiles, kBodies };

constexpr size_t kFilesMax = 3;
constexpr uint64_t kSalt = 0x5A17;

Files take_files(Script& script) {
  Files files;
  while (!script.is_over() && files.size() < kFilesMax) {
    files.emplace(journal::file_name(files.size() + 1), script.take_text());
  }
  return files;
}

Files wrap_bodies(Script& script) {
  Files files;
  for (uint64_t sequence = 1; !script.is_over() && files.size() < kFilesMax;) {
    std::string& file = files[journal::file_name(files.size() + 1)];
    file = fuzz::bytes_of(journal::make_file_header(kSalt, sequence));
    for (std::string_view body = script.take_text(); !body.empty(); body = script.take_text()) {
      file += fuzz::bytes_of(journal::make_block_header(kSalt, sequence++, body)).append(body);
    }
  }
  return files;
}

template <typename Action>
bool is_accepted(Action action) {
  try {
    action();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// A worker lists the sessions, and then takes each through some steps.
void exercise(World& world, core::Space space) {
  client::Channel& channel = *world.connect_with_channel(space).channel;
  const auto submit = [&](uint8_t kind, const char* name, agentgpu_session session, uint32_t index = 0) {
    agentgpu_input input{};
    input.kind = kind;
    input.name = channel.find_name(name);
    input.session = session;
    input.index = index;
    channel.submit({&input, 1});
  };
  submit(AGENTGPU_SERVE, "panel", {}, 2);
  channel.submit_query({});
  world.run();
  std::array<agentgpu_decision, 2 * World::kSessionsQuota> listed{};
  size_t count = 0;
  while (const size_t more = channel.poll(std::span(listed).subspan(count))) count += more;
  for (const agentgpu_decision& decision : std::span(listed).first(count)) {
    for (const uint8_t kind : {AGENTGPU_INSPECT, AGENTGPU_RESUME}) submit(kind, "", decision.session);
    for (const char* event : {"plan", "verdict", "add", "send", "settle"})
      submit(AGENTGPU_EVENT, event, decision.session);
  }
  world.run();
  while (channel.poll(listed) > 0) world.run();
}

void recover(const Files& files) {
  test::SimulatedDisk disk(1, files);
  std::optional<World> world;
  if (!is_accepted([&] { world.emplace(&disk); }))
    return require(disk.files() == files, "a refusal changes nothing");
  world->run();
  core::Runtime& runtime = world->runtime();
  for (const char* name : {"hostile", "honest"}) {
    const core::Space space = runtime.space(name);
    for (const core::Runtime::Away& away : runtime.away()) {
      if (away.id % 2 != 0) world->take_over(space, away.id);  // The others depart.
    }
    exercise(*world, space);
  }
  for (const core::Runtime::Away& away : runtime.away()) runtime.detach(away.port);
  world->wait(200);
  world->wait(100'000);
  world->restart();
}

uint32_t count_erasures(journal::Disk& disk) {
  uint32_t count = 0;
  journal::Reader reader(disk);
  while (const std::optional<journal::Block> block = reader.next()) {
    for (Script records(block->body); !records.is_over();) {
      const auto head = records.take<uint32_t>();
      if (static_cast<core::record::Kind>(head) == core::record::Kind::kErasure) ++count;
      records.take_bytes(head >> 8);
    }
  }
  return count;
}

void salvage(const Files& files) {
  test::SimulatedDisk from(1, files);
  test::SimulatedDisk to(2);
  core::Findings saved;
  if (!is_accepted([&] { saved = core::salvage(from, to); })) return;
  require(from.files() == files, "a salvage leaves its source alone");
  require(core::verify(to).sessions + count_erasures(to) == saved.sessions,
          "a salvage writes the sessions that it reports, but for final ones whose time is up");
}

// Of the key that the first step names.
void look_back(const Files& files) {
  test::SimulatedDisk disk(1, files);
  is_accepted([&] {
    std::optional<shm::Key> key;
    journal::Reader finder(disk);
    for (auto block = finder.next(); block && !key; block = finder.next()) {
      core::BadRecordPolicy(true).each_record(block->body, [&](core::Decoder& record) {
        if (!key && record.kind() == core::record::Kind::kStep) key = record.key().first;
      });
    }
    journal::Reader reader(disk);
    require(core::read_history(reader, key.value_or(shm::Key{}), 3).steps.size() <= 3,
            "a history keeps to its limit");
  });
}

// Leaves a budget and a rate, with claims that hold both, and others that wait at each.
void write_claims(test::SimulatedDisk& disk) {
  World world(&disk);
  const core::Space space = world.runtime().space("hostile");
  for (const char* name : {"budget", "rate", "claim"}) {
    const std::string_view text = program::preset(name).value_or("");
    world.runtime().load(space, program::compile(text, name), text);
  }
  client::Channel& channel = *world.connect_with_channel(space).channel;
  const auto value = [&](const char* name, int64_t number) {
    return agentgpu_value{channel.find_name(name), number};
  };
  std::string key(shm::kSharedPrefix);
  const auto open = [&](const char* name, std::initializer_list<agentgpu_value> vars) {
    agentgpu_input input{};
    input.kind = AGENTGPU_OPEN;
    input.name = channel.find_name(name);
    input.session = client::hash_key(key += 'k');
    input.values = std::data(vars);
    input.value_count = static_cast<uint32_t>(vars.size());
    channel.submit({&input, 1});
    world.run();
    std::array<agentgpu_decision, 8> decisions{};
    require(channel.poll(decisions) > 0 && decisions[0].status == AGENTGPU_APPLIED,
            "a seed's open is applied");
    return static_cast<int64_t>(decisions[0].run);
  };
  const int64_t budget = open("budget", {value("total", 10)});
  const int64_t rate = open("rate", {value("concurrent", 2)});
  for (int i = 0; i < 3; ++i) {
    open("claim", {value("amount_1", budget), value("size_1", 6), value("amount_2", rate)});
    open("claim", {value("amount_1", rate)});
  }
}

}  // namespace

void run(std::string_view input) {
  Script script(input);
  const Files files = script.take<char>() % 2 == kFiles ? take_files(script) : wrap_bodies(script);
  recover(files);
  salvage(files);
  look_back(files);
}

// The journals that the hostile scripts and some claims leave, in both forms.
std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  std::deque<test::SimulatedDisk> disks;
  for (const std::string& script : hostile_scripts())
    run_hostile_clients(script, &disks.emplace_back(1), shm::Policy::Kind::kCohort);
  write_claims(disks.emplace_back(1));
  for (test::SimulatedDisk& disk : disks) {
    std::string files(1, kFiles);
    for (const auto& [name, bytes] : disk.files()) files += Script::text(bytes);

    std::string bodies(1, kBodies);
    journal::Reader reader(disk);
    std::string_view path;
    while (const std::optional<journal::Block> block = reader.next()) {
      if (!path.empty() && path != block->path) bodies += Script::text({});
      path = block->path;
      bodies += Script::text(block->body);
    }
    Script wrapped(std::string_view(bodies).substr(1));
    test::SimulatedDisk rebuilt(1, wrap_bodies(wrapped));
    require(core::verify(rebuilt).sessions == core::verify(disk).sessions,
            "wrapped bodies are a sound journal");
    inputs.insert(inputs.end(), {files, bodies});
  }
  return inputs;
}

}  // namespace agentgpu::fuzz
