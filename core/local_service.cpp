#include "core/local_service.hpp"

#include <algorithm>

namespace agentgpu::core {

LocalService::LocalService(std::unique_ptr<device::Backend> backend, const device::Settings& settings)
    : LocalService(std::move(backend), Options{.engine = settings}) {}

LocalService::LocalService(std::unique_ptr<device::Backend> backend, Options options, journal::Disk* disk)
    : runtime_(std::move(backend), on_own_clock(std::move(options)), disk) {}

Options LocalService::on_own_clock(Options options) {
  options.host_ns = options.wall_ns = [this] { return now_ns_; };
  return options;
}

program::Loaded LocalService::load(const program::Program& program, const std::string& space,
                                   std::string_view text) {
  return runtime_.load(runtime_.space(space), program, text);
}

client::Channel& LocalService::connect(const std::string& space) {
  const Space number = runtime_.space(space);
  Connection connection{shm::PerShard<shm::Segment>(shards())};
  connection.channel =
      std::make_unique<client::Channel>(connection.segments, runtime_.catalog(number), &now_ns_);
  connection.port = runtime_.attach(number, connections_.size() + 1, connection.segments);
  return *connections_.emplace_back(std::move(connection)).channel;
}

void LocalService::disconnect(const client::Channel& channel) { runtime_.detach(find(channel).port); }

shm::Segment& LocalService::segment_of(const client::Channel& channel, uint32_t shard) {
  return find(channel).segments[shard];
}

LocalService::Connection& LocalService::find(const client::Channel& channel) {
  return *std::ranges::find(connections_, &channel, [](const Connection& c) { return c.channel.get(); });
}

void LocalService::run() {
  device::NoObserver observer;
  next_due_ns_ = runtime_.run_at(now_ns_, observer);
}

bool LocalService::advance(int64_t until_ms) {
  return advance_ns(std::min(until_ms, kClockMsMax) * device::kNsPerMs);
}

bool LocalService::advance_ns(int64_t until_ns) {
  skip_to_ns(until_ns);
  run();
  return now_ns_ < until_ns;
}

}  // namespace agentgpu::core
