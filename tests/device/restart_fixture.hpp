// A runtime on a real state folder, with virtual clocks.
#pragma once

#include <deque>
#include <filesystem>

#include "core/runtime.hpp"
#include "tests/device/rig.hpp"

namespace agentgpu::test {

// One life of the runtime after another. Its clients live on, and return after each restart.
class Lives : public Conversation<Lives>, device::RoundObserver {
 public:
  static constexpr uint32_t kSessions = 2000;

  Lives(TeamKind team, std::initializer_list<std::string_view> programs, core::Compaction compaction = {})
      : team_(team),
        compaction_(compaction),
        folder_(std::filesystem::temp_directory_path() / "agentgpu-XXXXXX") {
    REQUIRE(::mkdtemp(folder_.data()) != nullptr);
    disk_ = journal::open_folder(folder_, journal::Use::kOwn);
    restart_at(0);
    for (const std::string_view text : programs) load(text);
  }
  ~Lives() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  program::Loaded load(std::string_view text) {
    return runtime_->load(space_, program::compile(text, "test.toml"), text);
  }

  void unload(const std::string& name) { runtime_->unload(*runtime_->library().find(space_, name)); }

  core::Runtime& runtime() { return *runtime_; }
  journal::Disk& disk() { return *disk_; }

  Channel& connect() {
    Client& client = clients_.emplace_back(Client{shm::PerShard<shm::Segment>(shards_)});
    client.channel = std::make_unique<Channel>(client.segments, runtime_->catalog(space_));
    runtime_->attach(space_, clients_.size(), client.segments);
    return *client.channel;
  }

  void run() { run(*this); }
  void run(device::RoundObserver& watcher) { runtime_->run_at(host_ns(), watcher); }
  // Nothing runs on the way.
  void jump_to(int64_t ms) { date_ms_ = ms; }

  // The host's clock starts anew, as after a reboot.
  void restart_at(int64_t ms) {
    runtime_.reset();
    booted_ms_ = date_ms_ = ms;
    runtime_.emplace(make_backend(team_),
                     core::Options{.engine = {.sessions_max = kSessions, .shards = shards_},
                                   .compaction = compaction_,
                                   .host_ns = [this] { return host_ns(); },
                                   .wall_ns = [this] { return (kEpochMs + date_ms_) * device::kNsPerMs; }},
                     disk_.get());
    space_ = runtime_->space("");
    for (size_t i = 0; i < clients_.size(); ++i) {
      const auto old = std::exchange(clients_[i].segments, shm::PerShard<shm::Segment>(shards_));
      REQUIRE(runtime_->attach_again(space_, i + 1, clients_[i].segments).has_value());
      REQUIRE(clients_[i].channel->move_to(clients_[i].segments, runtime_->catalog(space_)));
    }
  }

  // Its clients don't return.
  void reshard(uint32_t shards) {
    runtime_.reset();
    clients_.clear();
    shards_ = shards;
    restart_at(date_ms_);
  }

  // `write` gets the folder empty.
  void replace_journal(const std::function<void(journal::Disk&)>& write) {
    runtime_.reset();
    for (const std::string& name : disk_->list()) disk_->remove(name);
    write(*disk_);
    restart_at(date_ms_);
  }

  // Checks that nothing comes before that time, and returns what comes then.
  Heard only_at(int64_t ms, Channel& channel) {
    jump_to(ms - 1);
    CHECK(drain(channel).empty());
    jump_to(ms);
    return only(channel);
  }

 private:
  static constexpr int64_t kEpochMs = 1'800'000'000'000;

  struct Client {
    shm::PerShard<shm::Segment> segments;
    std::unique_ptr<Channel> channel = {};
  };

  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {}
  [[nodiscard]] int64_t host_ns() const { return (77 + date_ms_ - booted_ms_) * device::kNsPerMs; }

  TeamKind team_;
  uint32_t shards_ = usual_shards();
  core::Compaction compaction_;
  std::string folder_;
  std::unique_ptr<journal::Disk> disk_;
  std::deque<Client> clients_;
  std::optional<core::Runtime> runtime_;
  core::Space space_{};
  int64_t date_ms_ = 0;
  int64_t booted_ms_ = 0;
};

}  // namespace agentgpu::test
