#include "tests/fuzz/world.hpp"

#include <algorithm>

#include "device/cpu/cpu_backend.hpp"
#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {
namespace {

class GuardedBackend final : public device::HostBackend {
 public:
  [[nodiscard]] std::string_view name() const override { return cpu_->name(); }

  device::Memory allocate(size_t bytes) override {
    if (bytes > kGuardedBytesMax) return cpu_->allocate(bytes);
    return {std::memset(::operator new(bytes, kAlignment), 0, bytes),
            [](void* memory) { ::operator delete(memory, kAlignment); }};
  }

  void run(std::span<const device::Shard> shards, std::span<device::Control> controls,
           device::RoundObserver& observer) override {
    cpu_->run(shards, controls, observer);
  }

 private:
  static constexpr size_t kGuardedBytesMax = 128 << 10;  // Clearing more would take most of a run.
  static constexpr std::align_val_t kAlignment{shm::kApart};

  std::unique_ptr<device::Backend> cpu_ = device::make_cpu_backend();
};

}  // namespace

std::unique_ptr<device::Backend> make_guarded_backend() { return std::make_unique<GuardedBackend>(); }

World::World(test::SimulatedDisk* disk, const shm::Policy& policy) : disk_(disk), policy_(policy) { start(); }

// Everything is small, so that a short input fills the table, outlasts the retention and compacts.
void World::start() {
  core::Options options;
  options.engine = {.sessions_max = 2 * kSessionsQuota, .retention_ms = 1000, .policy = policy_};
  options.quota_of = [](const std::string&) { return program::Quota{.sessions = kSessionsQuota}; };
  options.compaction = {.slack_bytes = 1024, .images_min = 2};
  options.host_ns = options.wall_ns = [this] { return now_ns_; };
  runtime_.emplace(make_guarded_backend(), options, disk_);
}

void World::attach(Client& client) {
  const std::vector<core::Runtime::Away> away = runtime_->away();
  const auto is_taken = [&](uint64_t id) {
    return std::ranges::count(clients_, id, &Client::id) +
               std::ranges::count(away, id, &core::Runtime::Away::id) >
           0;
  };
  while (is_taken(++last_id_)) {
  }
  client.id = last_id_;
  client.port = runtime_->attach(client.space, client.id, client.segments);
}

World::Client& World::connect(core::Space space) {
  Client& client = clients_.emplace_back();
  client.space = space;
  attach(client);
  return client;
}

World::Client& World::connect_with_channel(core::Space space) {
  Client& client = connect(space);
  client.channel = std::make_unique<client::Channel>(client.segments, runtime_->catalog(space), &now_ns_);
  return client;
}

void World::take_over(core::Space space, uint64_t id) {
  Client client;
  client.space = space;
  client.id = id;
  if (runtime_->attach_again(space, id, client.segments)) clients_.push_back(std::move(client));
}

void World::replace(Client& client) {
  runtime_->detach(client.port);
  client.segments = shm::PerShard<shm::Segment>(1);
  attach(client);
}

void World::run() {
  device::NoObserver observer;
  runtime_->run_at(now_ns_, observer);
}

void World::wait(int64_t ms) {
  now_ns_ += ms * device::kNsPerMs;
  run();
}

void World::restart() {
  runtime_.reset();
  disk_->halt(test::Fault::kPowerLoss);
  disk_->restart();
  start();
  for (Client& client : clients_) {
    const auto old = std::exchange(client.segments, shm::PerShard<shm::Segment>(1));
    const std::optional<uint32_t> port = runtime_->attach_again(client.space, client.id, client.segments);
    require(port.has_value(), "a restart knows every client");
    client.port = *port;
    if (client.channel == nullptr) continue;
    require(client.channel->move_to(client.segments, runtime_->catalog(client.space)),
            "a restart has all that a client has seen");
  }
  for (const core::Runtime::Away& away : runtime_->away()) runtime_->detach(away.port);
}

}  // namespace agentgpu::fuzz
