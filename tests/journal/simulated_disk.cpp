#include "tests/journal/simulated_disk.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace agentgpu::test {
namespace {

constexpr uint64_t kSectorBytes = 512;

}  // namespace

// A commit reads the caller's bytes as late as a real one may.
class SimulatedDisk::OpenFile final : public journal::File {
 public:
  OpenFile(SimulatedDisk& disk, std::shared_ptr<Inode> inode) : disk_(disk), inode_(std::move(inode)) {}

  void write(uint64_t offset, std::string_view bytes) override {
    require_idle();
    disk_.write(*inode_, offset, bytes);
  }

  void truncate(uint64_t bytes) override {
    require_idle();
    disk_.step();
    SimulatedDisk::truncate(*inode_, bytes);
  }

  void start_commit(uint64_t offset, std::string_view bytes) override {
    require_idle();
    disk_.step();
    commit_ = {offset, bytes, std::string(bytes), disk_.rng_.one_of({0, 0, 1, 2, 5, 30})};
  }

  bool finish_commit(int64_t wait_ns) override {
    if (disk_.struck_) disk_.throw_struck();
    if (!commit_) return true;
    if (wait_ns >= 0 && commit_->polls_left-- > 0) return false;
    const Commit commit = *std::exchange(commit_, {});
    if (commit.bytes != commit.bytes_at_start) throw std::logic_error("a commit's bytes changed in flight");
    disk_.write(*inode_, commit.offset, commit.bytes);
    disk_.sync(*inode_);
    disk_.step();
    return true;
  }

 private:
  struct Commit {
    uint64_t offset;
    std::string_view bytes;
    std::string bytes_at_start;
    int polls_left;
  };

  void require_idle() const {
    if (commit_) throw std::logic_error("a file was used while a commit was in flight");
  }

  SimulatedDisk& disk_;
  std::shared_ptr<Inode> inode_;
  std::optional<Commit> commit_;
};

SimulatedDisk::SimulatedDisk(uint64_t seed, const Files& files) : rng_(seed) {
  for (const auto& [name, bytes] : files) cached_[name] = std::make_shared<Inode>(Inode{bytes, bytes});
  durable_ = cached_;
}

bool SimulatedDisk::is_fault_due(bool needs_room) {
  if (struck_) throw_struck();
  if (!armed_) return false;
  if (armed_->steps == 0) return needs_room || armed_->fault != Fault::kNoSpace;
  --armed_->steps;
  return false;
}

void SimulatedDisk::strike() {
  struck_ = std::exchange(armed_, {})->fault;
  if (observer_) observer_();
  throw_struck();
}

void SimulatedDisk::throw_struck() const {
  if (struck_ == Fault::kNoSpace) throw journal::DiskError("disk: No space left on device");
  if (struck_ == Fault::kIoError) throw journal::DiskError("disk: Input/output error");
  throw Crash{};
}

void SimulatedDisk::step() {
  if (is_fault_due()) strike();
}

void SimulatedDisk::write(Inode& inode, uint64_t offset, std::string_view bytes) {
  const bool fails = is_fault_due(offset + bytes.size() > inode.cached.size());
  if (fails) bytes = bytes.substr(0, rng_.percent(20) ? 0 : rng_.below(bytes.size() + 1));
  if (rng_.percent(30)) flush(inode);  // The kernel writes back when it likes.
  if (!bytes.empty()) {
    inode.cached.resize(std::max(inode.cached.size(), offset + bytes.size()));
    inode.cached.replace(offset, bytes.size(), bytes);
    for (uint64_t sector = offset / kSectorBytes; sector * kSectorBytes < offset + bytes.size(); ++sector)
      inode.dirty_sectors.insert(sector);
  }
  if (fails) strike();
}

void SimulatedDisk::truncate(Inode& inode, uint64_t bytes) {
  inode.cached.resize(bytes);
  inode.cut_to = std::min(bytes, inode.cut_to.value_or(bytes));
}

void SimulatedDisk::sync(Inode& inode) {
  if (!is_fault_due()) return flush(inode);
  // Linux marks the pages clean, so that a second sync succeeds and writes nothing.
  if (armed_->fault == Fault::kIoError) flush_in_part(inode);
  strike();
}

void SimulatedDisk::flush(Inode& inode) {
  if (const auto cut = std::exchange(inode.cut_to, {})) inode.durable.resize(*cut);
  inode.durable.resize(inode.cached.size());
  for (const uint64_t sector : std::exchange(inode.dirty_sectors, {})) {
    const uint64_t start = sector * kSectorBytes;
    if (start < inode.cached.size()) inode.cached.copy(&inode.durable[start], kSectorBytes, start);
  }
}

// The size and each dirty sector get to the disk or don't. A garbled sector keeps what was not to change.
void SimulatedDisk::flush_in_part(Inode& inode) {
  if (inode.cut_to && rng_.percent(50)) inode.durable.resize(*std::exchange(inode.cut_to, {}));
  if (const size_t size = inode.durable.size(); size < inode.cached.size()) {
    const size_t between = size + rng_.below(inode.cached.size() - size);
    const size_t grown = rng_.one_of({size, between, inode.cached.size(), inode.cached.size()});
    inode.durable.resize(grown, rng_.one_of({'\0', '\0', '?'}));
  }

  const int kept_percent = rng_.one_of({0, 50, 90, 100});
  const size_t size = std::min(inode.cached.size(), inode.durable.size());
  for (const uint64_t sector : std::exchange(inode.dirty_sectors, {})) {
    const bool is_kept = rng_.percent(kept_percent);
    if (!is_kept && rng_.percent(70)) continue;
    for (uint64_t at = sector * kSectorBytes; at < std::min(size, (sector + 1) * kSectorBytes); ++at) {
      if (inode.durable[at] == inode.cached[at]) continue;
      inode.durable[at] = is_kept ? inode.cached[at] : static_cast<char>(rng_.bits());
    }
  }
}

void SimulatedDisk::restart() {
  const auto fault = std::exchange(struck_, {});
  // A failed disk is often followed by a reboot, but what the cache shows until then is the harder case.
  if (fault != Fault::kPowerLoss && !(fault == Fault::kIoError && rng_.percent(20))) return;
  for (const Folder& change : std::exchange(unsynced_changes_, {}))
    if (rng_.percent(50)) apply(change, durable_);
  cached_ = durable_;
  for (const auto& [name, inode] : cached_) {
    flush_in_part(*inode);
    *inode = {inode->durable, inode->durable};
  }
}

SimulatedDisk::Files SimulatedDisk::files() const {
  Files files;
  for (const auto& [name, inode] : cached_) files[name] = inode->cached;
  return files;
}

uint64_t SimulatedDisk::bytes() const {
  uint64_t sum = 0;
  for (const auto& [name, inode] : cached_) sum += inode->cached.size();
  return sum;
}

std::vector<std::string> SimulatedDisk::list() {
  std::vector<std::string> names;
  names.reserve(cached_.size());
  for (const auto& [name, inode] : cached_) names.push_back(name);
  rng_.shuffle(names);
  return names;
}

std::shared_ptr<SimulatedDisk::Inode> SimulatedDisk::find(const std::string& name) {
  step();
  if (!cached_.contains(name)) throw std::logic_error("there is no file " + name);
  return cached_.at(name);
}

journal::Disk::Contents SimulatedDisk::read(const std::string& name) {
  const auto copy = std::make_shared<std::string>(find(name)->cached);
  return {*copy, copy};
}

std::unique_ptr<journal::File> SimulatedDisk::open(const std::string& name) {
  return std::make_unique<OpenFile>(*this, find(name));
}

std::unique_ptr<journal::File> SimulatedDisk::create(const std::string& name) {
  if (is_fault_due(true)) strike();
  if (!cached_.contains(name)) change_folder({{name, std::make_shared<Inode>()}});
  truncate(*cached_.at(name), 0);
  return open(name);
}

void SimulatedDisk::rename(const std::string& from, const std::string& to) {
  change_folder({{from, nullptr}, {to, find(from)}});
  ++renames_;
}

void SimulatedDisk::remove(const std::string& name) {
  find(name);
  change_folder({{name, nullptr}});
}

void SimulatedDisk::sync() {
  step();
  durable_ = cached_;
  unsynced_changes_.clear();
}

void SimulatedDisk::change_folder(const Folder& change) {
  apply(change, cached_);
  unsynced_changes_.push_back(change);
}

void SimulatedDisk::apply(const Folder& change, Folder& folder) {
  for (const auto& [name, inode] : change) {
    if (inode)
      folder[name] = inode;
    else
      folder.erase(name);
  }
}

}  // namespace agentgpu::test
