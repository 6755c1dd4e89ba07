#include "tests/core/host.hpp"

#include <algorithm>
#include <cstring>

#include "core/durable/state_tools.hpp"
#include "program/compile.hpp"
#include "tests/support/backends.hpp"
#include "tests/support/policies.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {
namespace {

constexpr int64_t kFirstDateNs = 1'800'000'000'000'000'000;
constexpr int kRunsMax = 10'000;  // At one instant. More means that something never ends.

bool is_behind(uint32_t position, uint32_t other) { return static_cast<int32_t>(position - other) < 0; }

// A client can read any slot of its ring, so all that was there counts as seen.
void check_nothing_seen_is_lost(shm::Segment& old, shm::Segment& fresh) {
  require(!is_behind(fresh.inputs.head, old.inputs.head),
          "inputs were taken up to {}, but kept only up to {}", old.inputs.head, fresh.inputs.head);
  require(!is_behind(fresh.decisions.tail, old.decisions.tail),
          "decisions were visible up to {}, but kept only up to {}", old.decisions.tail,
          fresh.decisions.tail);
  for (uint32_t at = old.decisions.head; at != old.decisions.tail; ++at)
    require(old.decisions.at(at).words == fresh.decisions.at(at).words, "decision slot {} has changed", at);
}

}  // namespace

Host::Host(uint64_t seed, const device::Settings& settings, Tally& tally)
    : rng_(~seed), tally_(tally), disk_(rng_.bits()), sessions_per_shard_(settings.sessions_max) {
  options_.engine = settings;
  options_.engine.shards = shards_for(seed);
  options_.engine.hash_seed = {arithmetic::mix(seed), arithmetic::mix(~seed)};
  options_.engine.sessions_max *= shards_for(seed);
  options_.compaction = {.slack_bytes = rng_.one_of<uint64_t>({0, 1 << 10, 16 << 10}),
                         .images_min = rng_.one_of<uint32_t>({1, 4, 64})};
  options_.host_ns = [this] { return host_ns(); };
  options_.wall_ns = [this] { return kFirstDateNs + now_ms_ * device::kNsPerMs; };
  disk_.on_fault([this] { released_at_fault_ = released_slots(); });
}

int64_t Host::host_ns() const { return (now_ms_ + host_offset_ms_) * device::kNsPerMs; }

uint64_t Host::released_slots() const {
  uint64_t sum = 0;
  for (const Peer& peer : peers_) {
    for (const shm::Segment& segment : peer.segments)
      sum += uint64_t{segment.decisions.tail} + segment.inputs.head;
  }
  return sum;
}

void Host::retry_through_crashes(const std::function<void()>& work) {
  while (true) {
    try {
      if (!runtime_) start();
      work();
      require(!disk_.struck(), "a failure of the disk went unreported");
      return;
    } catch (const Crash&) {
      discard_runtime();
    } catch (const journal::DiskError& error) {
      require(disk_.struck().has_value(), "{}, on a sound disk", error.what());
      require(released_slots() == released_at_fault_, "a decision was released after the disk had failed");
      discard_runtime();
    }
  }
}

void Host::arm() {
  using enum Fault;
  const Fault fault =
      rng_.one_of({kKill, kKill, kPowerLoss, kPowerLoss, kPowerLoss, kNoSpace, kIoError, kIoError});
  // A compaction starts over with each life, so lives get longer until one sees it through.
  disk_.arm(fault,
            rng_.below(rng_.one_of<size_t>({16, 40, 40, 150}) << std::min(deaths_in_compaction_ / 3, 10U)));
}

void Host::without_faults(const std::function<void()>& work) {
  run();
  disk_.disarm();
  work();
  arm();
}

void Host::start() {
  arm();
  // A new journal takes the host's clock, which must start with the oracle's to end with it.
  host_offset_ms_ = (now_ms_ == 0 ? 0 : rng_.between(0, 1'000'000)) - now_ms_;
  ++lives_;

  TeamKind team = rng_.percent(20) ? TeamKind::kShuffled : TeamKind::kCpu;
  // Now and then a folder goes to the other engine.
  if (teams().front() == TeamKind::kKernel && rng_.percent(80)) team = TeamKind::kKernel;
  options_.engine.policy = timeless_policy(rng_.bits());
  runtime_ = std::make_unique<core::Runtime>(make_backend(team, rng_.bits()), options_, &disk_);
  tally_.torn_tails += runtime_->torn_tail().has_value();
  const auto away = runtime_->away();
  for (const Peer& peer : peers_)
    require(std::ranges::count(away, peer.id, &core::Runtime::Away::id) == 1, "client {} is lost", peer.id);
  for (const auto [id, port] : away)
    if (std::ranges::count(peers_, id, &Peer::id) == 0) runtime_->detach(port);
}

void Host::discard_runtime() {
  // Some of what is in the old rings is read from there, and the rest from the new ones.
  for (Peer& peer : peers_) {
    if (rng_.percent(50)) read(peer, rng_.below(100));
    peer.port.reset();
  }
  ++tally_.crashes.at(static_cast<size_t>(*disk_.struck()));
  tally_.in_recovery += runtime_ == nullptr;
  const bool is_compacting = disk_.list().size() > 1;
  tally_.in_compaction += is_compacting;
  deaths_in_compaction_ = is_compacting ? deaths_in_compaction_ + 1 : 0;
  tally_.files += disk_.take_renames();
  runtime_.reset();
  in_transit_.clear();
  disk_.restart();
}

void Host::crash(int64_t downtime_ms) {
  if (runtime_) {
    disk_.halt(rng_.one_of({Fault::kKill, Fault::kPowerLoss}));
    discard_runtime();
  }
  now_ms_ += downtime_ms;
}

void Host::reshard(uint32_t shards) {
  crash();
  peers_.clear();
  options_.engine.shards = shards;
  options_.engine.sessions_max = sessions_per_shard_ * shards;
  ++tally_.reshardings;
}

void Host::salvage(bool is_damaged) {
  crash();
  peers_.clear();
  SimulatedDisk::Files files = disk_.files();
  disk_.disarm();
  for (auto& [name, bytes] : files) {
    disk_.remove(name);
    for (int i = 0; is_damaged && i < 3 && !bytes.empty(); ++i) bytes[rng_.below(bytes.size())] ^= 1;
  }
  SimulatedDisk old(rng_.bits(), files);
  core::salvage(old, disk_);
  ++tally_.salvages;
}

uint32_t Host::load(const std::string& space, const std::string& text) {
  const program::Program program = program::compile(text, "program.toml");
  uint32_t version = 0;
  retry_through_crashes([&] { version = runtime_->load(runtime_->space(space), program, text).version; });
  if (rng_.percent(20)) crash();
  return version;
}

Peer& Host::connect(const std::string& space, std::function<void(const Decision&)> on_decision) {
  retry_through_crashes([&] {
    Peer& peer = in_transit_.emplace_back(
        Peer{++last_id_, space, {}, shm::PerShard<shm::Segment>(runtime_->shards())});
    const core::Space number = runtime_->space(space);
    peer.port = runtime_->attach(number, peer.id, peer.segments);
    // The hosts' clocks differ. An input from the future counts as submitted when it is admitted.
    peer.channel =
        std::make_unique<client::Channel>(peer.segments, runtime_->catalog(number), &device::kNever);
  });
  peers_.splice(peers_.end(), in_transit_);
  peers_.back().on_decision = std::move(on_decision);
  if (rng_.percent(20)) crash();
  return peers_.back();
}

void Host::disconnect(Peer& peer) {
  const uint64_t id = peer.id;
  const auto port = peer.port;
  in_transit_.splice(in_transit_.end(), peers_, std::ranges::find(peers_, id, &Peer::id));
  retry_through_crashes([&, life = lives_] {
    if (lives_ != life) return;  // `start` has done it.
    if (port) return runtime_->detach(*port);
    const auto away = runtime_->away();
    runtime_->detach(std::ranges::find(away, id, &core::Runtime::Away::id)->port);
  });
  in_transit_.clear();
}

void Host::reattach(Peer& peer) {
  Peer& fresh = in_transit_.emplace_back(
      Peer{peer.id, peer.space, {}, shm::PerShard<shm::Segment>(runtime_->shards())});
  const core::Space space = runtime_->space(peer.space);
  const auto port = runtime_->attach_again(space, peer.id, fresh.segments);
  require(port.has_value(), "client {} can't return", peer.id);
  for (uint32_t shard = 0; shard < runtime_->shards(); ++shard) {
    check_nothing_seen_is_lost(peer.segments[shard], fresh.segments[shard]);
    tally_.out_of_order += !fresh.segments[shard].spent.is_empty();
  }
  require(peer.channel->move_to(fresh.segments, runtime_->catalog(space)), "client {} can't go on", peer.id);
  peer.port = port;
  peer.segments = fresh.segments;
  in_transit_.clear();
}

void Host::run() {
  for (int runs = 0; runs < kRunsMax; ++runs) {
    const uint64_t decisions_before = tally_.decisions;
    retry_through_crashes([this] { run_once(); });
    for (Peer& peer : peers_) read(peer, SIZE_MAX);
    if (tally_.decisions == decisions_before) return;
  }
  require(false, "decisions never stop coming");
}

void Host::run_once() {
  for (Peer& peer : peers_) {
    if (!peer.port && (!peer.may_stay_away || peer.channel->has_untaken_inputs() || rng_.percent(20)))
      reattach(peer);
  }
  if (rng_.percent(30)) tally_.freed_versions += runtime_->free_unused();
  next_due_ms_ = runtime_->run_at(host_ns(), *this) / device::kNsPerMs - host_offset_ms_;
  require(disk_.list().size() <= 3, "there are more than two files and an unfinished one");
}

void Host::advance(int64_t until_ms) {
  const int64_t step_ms = std::max<int64_t>(std::min(until_ms, next_due_ms_) - now_ms_, 0);
  if (step_ms > 0 && rng_.percent(10))
    crash(step_ms);
  else
    now_ms_ += step_ms;
  run();
}

void Host::watch(int64_t /*now_ns*/, bool /*may_have_decided*/) {
  for (Peer& peer : peers_)
    if (rng_.percent(30)) read(peer, rng_.one_of({1, 10, 1000}));
}

void Host::read(Peer& peer, size_t count_max) {
  if (!peer.port || !peer.is_reading) return;
  size_t count = 0;
  for (Decision decision; count < count_max && peer.channel->poll({&decision, 1}) > 0; ++count)
    peer.on_decision(decision);
  tally_.decisions += count;
}

void Host::check_disk_use(uint64_t live_bytes) {
  int runs = 0;
  do {
    run();
    require(++runs < kRunsMax, "a compaction never ends");
  } while (next_due_ms_ <= now_ms_);
  require(disk_.bytes() <= options_.compaction.slack_bytes + 4 * live_bytes,
          "the journal has {} bytes for a live state of at most {}", disk_.bytes(), live_bytes);
}

}  // namespace agentgpu::test
