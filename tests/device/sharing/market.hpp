// Short ways to open the sharing presets, and to see what has become of them.
#pragma once

#include <map>

#include "program/presets.hpp"
#include "tests/device/restart_fixture.hpp"

namespace agentgpu::test {

// For a `Rig` or `Lives`. It names sessions without their prefix.
template <typename Service>
class Market {
 public:
  explicit Market(Service& service) : service_(service) {
    for (const char* name : {"budget", "rate", "claim"}) service.load(program::preset(name).value());
    keeper = &service.connect();
    spender = &service.connect();
  }

  static std::string key_of(const std::string& name) { return std::string(shm::kSharedPrefix) + name; }

  // Returns its run.
  int64_t open(const std::string& name, const char* preset, Phrases::Values vars) {
    submit_open(*keeper, name, preset, vars);
    hear();
    return static_cast<int64_t>(last_.at(name).run);
  }
  std::string claim(const std::string& name, Phrases::Values vars) {
    submit_open(*spender, name, "claim", vars);
    hear();
    return state(name);
  }
  std::string send(const std::string& name, const char* what, Phrases::Values fields = {}) {
    REQUIRE(Phrases::submit(*keeper, event(client::hash_key(key_of(name)), 0), what, fields));
    hear();
    return state(name);
  }
  void close(const std::string& name) {
    REQUIRE(Phrases::submit(*keeper, agentgpu::close(client::hash_key(key_of(name)))));
    hear();
  }

  void submit_open(Channel& channel, const std::string& name, const char* preset, Phrases::Values vars) {
    const Session hash = client::hash_key(key_of(name));
    names_[{hash.low, hash.high}] = name;
    REQUIRE(Phrases::open_key(channel, key_of(name), preset, vars));
  }

  void hear(Channel& channel) {
    for (const Heard& heard : service_.drain(channel)) {
      const std::string& name = names_.at({heard.session.low, heard.session.high});
      last_[name] = heard;
      if (&channel != keeper && heard.has(AGENTGPU_NOTICE) && state(name) == "granted")
        grants.push_back(name);
    }
  }
  void hear() {
    if (spender != nullptr) hear(*spender);
    hear(*keeper);
  }

  [[nodiscard]] std::string state(const std::string& name) const { return state_of(*keeper, last_.at(name)); }
  [[nodiscard]] int64_t value(const std::string& name, const char* field) const {
    return value_of(last_.at(name), keeper->find_name(field)).value();
  }
  // From the daemon, for a session whose owner has gone.
  std::string inspect(const std::string& name) {
    REQUIRE(Phrases::submit(*keeper, agentgpu::inspect(client::hash_key(key_of(name)))));
    hear();
    return state(name);
  }

  Channel* keeper;  // It opens the amounts, and sends all events.
  Channel* spender;
  std::vector<std::string> grants;  // In order.

 private:
  Service& service_;
  std::map<std::pair<uint64_t, uint64_t>, std::string> names_;
  std::map<std::string, Heard> last_;
};

}  // namespace agentgpu::test
