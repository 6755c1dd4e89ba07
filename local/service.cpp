#include "local/service.hpp"

#include <algorithm>

namespace agentgpu::local {

Service::Service(std::unique_ptr<device::Backend> backend, const device::Settings& settings)
    : library_(*catalog_), engine_(std::move(backend), settings) {}

program::Loaded Service::load(const program::Program& program) {
  program::Loaded loaded = library_.load(program);
  if (loaded.is_new) engine_.set_tables(library_.tables());
  return loaded;
}

client::Channel& Service::connect() {
  Connection& connection = connections_.emplace_back();
  connection.channel = std::make_unique<client::Channel>(*connection.segment, *catalog_);
  connection.port = engine_.attach(*connection.segment);
  return *connection.channel;
}

void Service::disconnect(const client::Channel& channel) { engine_.detach(find(channel).port); }

shm::Segment& Service::segment_of(const client::Channel& channel) { return *find(channel).segment; }

Service::Connection& Service::find(const client::Channel& channel) {
  return *std::ranges::find(connections_, &channel, [](const Connection& c) { return c.channel.get(); });
}

void Service::run() { next_due_ns_ = engine_.run_at(now_ms_ * device::kNsPerMs); }

bool Service::advance(int64_t until_ms) {
  until_ms = std::min(until_ms, kClockMsMax);
  // Timers start on whole milliseconds here, so they are due on whole ones.
  now_ms_ = std::max(now_ms_, std::min(until_ms, next_due_ns_ / device::kNsPerMs));
  run();
  return now_ms_ < until_ms;
}

}  // namespace agentgpu::local
