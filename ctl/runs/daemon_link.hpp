// A daemon's sessions and store, for a command that waits for each answer.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "agentgpu/agentgpu_store.hpp"
#include "ctl/runs/records.hpp"

namespace agentgpu::ctl::runs {

// The date by which runs are stored: in a cluster the database's, once a store of it has been adopted.
int64_t date_ms();
void adopt_date(const Store& store);

// Its names last as long as the link.
struct SessionView {
  [[nodiscard]] int64_t var(std::string_view name) const;
  // It holds the key of a run that is being forgotten.
  [[nodiscard]] bool is_lock() const { return program.starts_with("budget@"); }

  uint64_t run = 0;
  std::string_view program;
  std::string state;
  bool is_final = false;
  bool is_owned = false;
  bool is_idle = false;
  int64_t age_ms = 0;
  int64_t timeout_in_ms = -1;
  std::vector<std::pair<std::string_view, int64_t>> vars = {};
};

// A key's data, by name.
using Payloads = std::map<std::string, std::string, std::less<>>;

class DaemonLink {
 public:
  struct Place {
    std::string key, name;
  };

  struct Field {
    const char* name;
    int64_t value;
  };

  explicit DaemonLink(const std::string& socket) : socket_(socket), client_(socket), store_(socket) {
    adopt_date(store_);
  }

  [[nodiscard]] const std::string& socket() const { return socket_; }
  Store& store() { return store_; }

  std::vector<std::optional<SessionView>> inspect_all(std::span<const std::string> keys);
  std::optional<SessionView> inspect(const std::string& key) { return inspect_all({&key, 1}).front(); }
  // Whether a rule took the event. A field of 0 is left out, and a `run` of 0 stands for any.
  bool tell(const std::string& key, const std::string& event_name, Field field = {}, uint64_t run = 0);

  // Calls back with the index and the record of each that is there and can be read.
  void read_each(std::span<const Place> places, const std::function<void(size_t, Record)>& visit);
  // The same for payloads that are no JSON.
  void read_each_text(std::span<const Place> places,
                      const std::function<void(size_t, std::string_view)>& visit);
  std::optional<Record> read(const std::string& key, const std::string& name);
  Payloads read_all(const std::string& key);
  // False if that name is taken.
  bool add(const std::string& key, const std::string& name, const Record& record);
  // Its rows in the table of runs stay for `rows_ms`.
  void forget(const std::string& key, int64_t rows_ms = 0);

 private:
  Decision next_decision();

  std::string socket_;
  Client client_;
  Store store_;
};

}  // namespace agentgpu::ctl::runs
