// Checks that the hand-written server and the Lua decide as the engine does with PROGRAM_FILE. All three run
// on one virtual clock, so timers agree too.
#include <map>
#include <set>

#include "core/local_service.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "perf/drivers/driver.hpp"
#include "perf/drivers/input_generator.hpp"
#include "perf/drivers/redis_client.hpp"
#include "perf/peers/handwritten/server.hpp"
#include "program/compile.hpp"

namespace agentgpu::perf {
namespace {

constexpr uint32_t kAgents = 200;  // Their inputs fill more than one round.
constexpr uint32_t kBatchesMax = 10'000;
constexpr uint32_t kSessionsMax = 1 << 20;

using Decisions = std::vector<Decision>;

// One of the two that are compared.
class Side {
 public:
  virtual ~Side() = default;
  virtual Name name(std::string_view text) = 0;
  virtual std::string_view text(Name name) = 0;
  virtual Decisions decide(std::span<const Input> inputs) = 0;
  // Gives the notices of the timers that are due by then.
  virtual Decisions skip_to(int64_t now_ns) = 0;

  Decisions ask(std::span<const Request> requests) {
    std::vector<Input> inputs;
    std::deque<std::vector<Value>> values;
    for (const Request& request : requests) {
      auto& own = values.emplace_back();
      for (const auto& [field, value] : request.values) own.push_back({name(field), value});
      Input& input = inputs.emplace_back(request.input);
      input.name = name(request.name);
      input.values = own.data();
      input.value_count = static_cast<uint32_t>(own.size());
      input.tag = static_cast<uint32_t>(inputs.size() - 1);
    }
    Decisions decisions = decide(inputs);
    std::ranges::sort(decisions, {}, &Decision::tag);
    return decisions;
  }
};

class RingSide : public Side {
 public:
  Name name(std::string_view text) final { return channel().find_name(text); }
  std::string_view text(Name name) final { return channel().name_text(name); }

  Decisions decide(std::span<const Input> inputs) final {
    if (channel().submit(inputs) != inputs.size()) throw std::logic_error("an input did not go in");
    run();
    inspections_.clear();
    Decisions decisions;
    for (Decision decision; channel().poll({&decision, 1}) != 0; decisions.push_back(decision)) {
      if (decision.inspection == nullptr) continue;
      auto& [inspection, vars] = inspections_.emplace_back();
      inspection = *std::exchange(decision.inspection, &inspection);
      vars.assign(inspection.vars, inspection.vars + inspection.var_count);
      inspection.vars = vars.data();
    }
    return decisions;
  }

 protected:
  virtual client::Channel& channel() = 0;
  virtual void run() = 0;

 private:
  std::deque<std::pair<agentgpu_inspection, std::vector<Value>>> inspections_;
};

class Engine final : public RingSide {
 public:
  explicit Engine(std::string_view tool_loop) {
    program::Program program = program::compile(tool_loop, "tool_loop");
    program.name = handwritten::kNames[handwritten::kProgram];
    service_.load(program);
  }

  // It stops short at the next timer.
  Decisions skip_to(int64_t now_ns) override {
    service_.skip_to_ns(now_ns);
    return decide({});
  }
  [[nodiscard]] int64_t now_ns() const { return service_.now_ns(); }

 private:
  client::Channel& channel() override { return channel_; }
  void run() override { service_.run(); }

  core::LocalService service_{device::make_cpu_backend(), device::Settings{.sessions_max = kSessionsMax}};
  client::Channel& channel_ = service_.connect();
};

class Handwritten final : public RingSide {
 public:
  Handwritten() {
    handwritten::fill_catalog(*catalog_);
    segments_[0].start();
  }

  Decisions skip_to(int64_t now_ns) override {
    now_ns_ = now_ns;
    return decide({});
  }

 private:
  client::Channel& channel() override { return channel_; }
  void run() override {
    while (server_.run_round([this] { return now_ns_; })) {
    }
  }

  shm::PerShard<shm::Segment> segments_{1};
  shm::Private<shm::Catalog> catalog_;
  client::Channel channel_{segments_, *catalog_};
  handwritten::Server server_{segments_[0], kSessionsMax};
  int64_t now_ns_ = 0;
};

class Lua final : public Side {
 public:
  Lua(const char* socket, const char* file) : connection_(socket) {
    connection_.load_functions(read_file(file));
    client_.set_time(0);
  }

  Name name(std::string_view text) override { return client_.name(text); }
  std::string_view text(Name name) override { return client_.text(name); }

  Decisions decide(std::span<const Input> inputs) override {
    Decisions decisions(client_.submit(inputs));
    for (std::span rest(decisions); !rest.empty();) {
      const size_t count = client_.wait(rest, std::chrono::seconds(10)).size();
      if (count == 0) throw std::runtime_error("Redis does not answer");
      rest = rest.subspan(count);
    }
    for (Decision& decision : decisions) decision.session = inputs[decision.tag].session;
    return decisions;
  }

  Decisions skip_to(int64_t now_ns) override {
    client_.set_time(now_ns);
    return client_.fire_timers();
  }

 private:
  Connection connection_;
  RedisClient client_{{&connection_, 1}};
};

class Comparison {
 public:
  Comparison(std::string_view tool_loop, std::string_view peer_name, Side& peer, bool is_for_lua)
      : peer_name_(peer_name),
        peer_(peer),
        is_for_lua_(is_for_lua),
        engine_(tool_loop),
        generator_(bench::kSeed, is_for_lua) {}

  // Returns how many decisions agreed.
  uint64_t run(uint32_t batches) {
    for (View& view : views_) open(view);
    for (uint32_t batch = 0; batch < batches; ++batch) {
      send_events();
      pass_time(generator_.one_of({0, 1, 5, 15}) * device::kNsPerMs);
      for (View& view : views_) {
        if (has_ended(view) ? generator_.one_in(2) : generator_.one_in(100)) replace(view);
      }
    }
    constexpr size_t kStates = handwritten::kFaulted + 1;
    if (states_.size() != kStates || statuses_.size() != shm::kStatusCount) {
      throw std::runtime_error(fmt::format("the stream reached only {} of {} states and {} of {} statuses",
                                           states_.size(), kStates, statuses_.size(), shm::kStatusCount));
    }
    return agreed_;
  }

 private:
  [[nodiscard]] bool has_ended(const View& view) const { return final_states_.contains(view.state); }

  // One at a time, since the order of run numbers within a round is not specified.
  void open(View& view) {
    view = {.session = {bench::next_random(keys_), bench::next_random(keys_)}, .state = {}};
    const std::array request{generator_.open(view.session)};
    compare(engine_.ask(request), peer_.ask(request));
    if (view.run == 0) open(view);
  }

  // The event finds no session, unless the close was stale. Some sessions are left open, with their timers.
  void replace(View& view) {
    if (!generator_.one_in(4)) {
      const std::array requests{generator_.close(view), Request{event(view.session, 0), "message", {}}};
      compare(engine_.ask(requests), peer_.ask(requests));
    }
    open(view);
  }

  void send_events() {
    std::vector<Request> requests;
    for (View& view : views_) {
      for (int64_t count = generator_.one_of({0, 1, 1, 1, 2}); count > 0; --count) {
        requests.push_back(generator_.next(view));
      }
    }
    compare(engine_.ask(requests), peer_.ask(requests));
  }

  void pass_time(int64_t ns) {
    for (const int64_t until_ns = engine_.now_ns() + ns; engine_.now_ns() < until_ns;) {
      Decisions ours = engine_.skip_to(until_ns);
      Decisions theirs = peer_.skip_to(engine_.now_ns());
      for (Decisions* notices : {&ours, &theirs}) {
        std::ranges::stable_sort(*notices, {}, [](const Decision& notice) { return notice.session.low; });
      }
      compare(ours, theirs);
    }
  }

  void compare(const Decisions& ours, const Decisions& theirs) {
    for (size_t i = 0; i < std::max(ours.size(), theirs.size()); ++i, ++agreed_) {
      const std::string expected = i < ours.size() ? describe(engine_, ours[i]) : "nothing";
      const std::string got = i < theirs.size() ? describe(peer_, theirs[i]) : "nothing";
      if (got != expected) {
        throw std::runtime_error(fmt::format("decision {} differs\n  the engine: {}\n  {}: {}", agreed_,
                                             expected, peer_name_, got));
      }
      note(ours[i]);
    }
  }

  void note(const Decision& decision) {
    statuses_.insert(decision.status);
    if (decision.status > AGENTGPU_TIMER || decision.inspection != nullptr || decision.state == 0) return;
    const std::string_view state = *states_.insert(engine_.text(decision.state)).first;
    if ((decision.flags & AGENTGPU_FINAL) != 0) final_states_.insert(state);
    const auto view =
        std::ranges::find(views_, decision.session.low, [](const View& v) { return v.session.low; });
    if (view == views_.end()) return;
    view->run = decision.run;
    view->state = state;
    if (decision.count != 0) *view = {view->session, view->run, state, decision.call, decision.count};
  }

  // Lua's replies have no names for values, no reasons, and no flag for a session that was final already.
  std::string describe(Side& side, const Decision& d) const {
    std::string text = fmt::format("session {:x}, status {}", d.session.low, d.status);
    if (!is_for_lua_) text += fmt::format(", reason {} '{}', tag {}", d.reason, side.text(d.subject), d.tag);
    if (d.status == AGENTGPU_REFUSED) return text;
    text += fmt::format(", run {}, state {}", d.run, side.text(d.state));
    if (d.inspection != nullptr) return text + describe(side, *d.inspection);
    const int flags = is_for_lua_ ? d.flags & ~AGENTGPU_FINAL : d.flags;
    text += fmt::format(", flags {:#x}, call {} of {}", flags, d.call, d.count);
    if (!is_for_lua_) text += fmt::format(" '{}'", side.text(d.effect));
    for (uint32_t i = 0; i < d.value_count; ++i) {
      text += fmt::format(", {} {}", is_for_lua_ ? "value" : side.text(d.value_names[i]), d.values[i]);
    }
    return text;
  }

  static std::string describe(Side& side, const agentgpu_inspection& seen) {
    std::string text = fmt::format(", age {}, timeout {}, deadline {}, seq {} {}", seen.age_ms,
                                   seen.timeout_in_ms, seen.deadline_in_ms, seen.has_seq, seen.seq);
    std::map<std::string_view, int64_t> vars;  // Each side has its own order.
    for (const auto [var, value] : std::span(seen.vars, seen.var_count)) vars[side.text(var)] = value;
    for (const auto& [var, value] : vars) text += fmt::format(", {} {}", var, value);
    return text;
  }

  std::string_view peer_name_;
  Side& peer_;
  bool is_for_lua_;
  Engine engine_;
  InputGenerator generator_;
  std::array<View, kAgents> views_{};
  uint64_t keys_ = bench::kSeed;
  uint64_t agreed_ = 0;
  std::set<std::string_view> states_;
  std::set<std::string_view> final_states_;
  std::set<uint8_t> statuses_;
};

void run(Arguments arguments) {
  if (arguments.size() == 3) throw std::runtime_error("a socket needs the Lua file too");
  const uint32_t batches = parse_number(arguments[0], 1U, kBatchesMax);
  const std::string tool_loop = read_file(arguments[1]);
  Handwritten handwritten;
  std::string agreed = fmt::format(R"("hand-written":{})",
                                   Comparison(tool_loop, "hand-written", handwritten, false).run(batches));
  if (arguments.size() == 4) {
    Lua lua(arguments[2], arguments[3]);
    agreed += fmt::format(R"(,"Redis":{})", Comparison(tool_loop, "Redis", lua, true).run(batches));
  }
  report(agreed);
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver(
      {argv, argv + argc}, {"BATCHES", "PROGRAM_FILE", "[REDIS_SOCKET]", "[LUA_FILE]"}, agentgpu::perf::run);
}
