#include "ctl/monitor/view.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "ctl/monitor/facts.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"

namespace agentgpu::ctl::monitor {
namespace {

using shm::Snapshot;

constexpr size_t kLabelWidth = 10;
constexpr size_t kChartColumn = 56;
constexpr size_t kRoomyWidth = 100;      // From here a table has all its columns,
constexpr size_t kTwoColumnWidth = 162;  // and from here tables stand side by side.
constexpr size_t kProgramsHeight = 30;
constexpr int64_t kWorryingLagNs = 100'000'000;

Style style_of_fill(double share) {
  return share >= 0.9 ? Style::kBad : share >= 0.5 ? Style::kWarning : Style::kGood;
}

// Anything above zero shows.
Line bar(double share, size_t width, bool has_unicode) {
  const auto full = static_cast<size_t>(std::ceil(std::min(share, 1.0) * static_cast<double>(width)));
  Line line;
  for (size_t at = 0; at < width; ++at) {
    if (at < full) line.add(has_unicode ? "■" : "#", style_of_fill(share));
    if (at >= full) line.add(has_unicode ? "·" : ".", Style::kFaint);
  }
  return line;
}

// From zero to the highest value in sight.
Line sparkline(const std::deque<double>& values, size_t width, bool has_unicode) {
  constexpr std::array<const char*, 8> kBlocks{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::array<const char*, 8> kLetters{"_", ".", ",", "-", "=", "+", "*", "#"};
  const auto first = values.end() - static_cast<ptrdiff_t>(std::min(values.size(), width));
  const double highest = std::accumulate(first, values.end(), 1e-9, std::ranges::max);
  Line line;
  line.pad(width - (values.end() - first));
  for (auto value = first; value != values.end(); ++value) {
    const auto level = static_cast<size_t>(std::lround(7 * *value / highest));
    line.add((has_unicode ? kBlocks : kLetters).at(level), *value > 0 ? Style::kLabel : Style::kFaint);
  }
  return line;
}

// A line of the summary: a label, then figures with their names.
class Summary {
 public:
  explicit Summary(const char* label) : line_(label, Style::kLabel) { line_.pad(kLabelWidth); }

  Summary& add(std::string_view before, std::string_view figure, std::string_view after = "",
               Style style = Style::kFigure) {
    if (line_.width() > kLabelWidth) line_.add("  ");
    line_.add(before).add(figure, style).add(after);
    return *this;
  }

  [[nodiscard]] const Line& line() const { return line_; }

 private:
  Line line_;
};

Line title_line(const Sample& sample) {
  const Snapshot& now = sample.now;
  Line line("agentgpud", Style::kFigure);
  line.pad(kLabelWidth).add(now.engine).add(" engine ");
  line.add(sample.engine_state(), now.is_stuck() || now.lacks_leader() ? Style::kBad : Style::kGood);
  return line.add(fmt::format(", {} policy, pid {}, {} {}", now.policy.name(), now.pid,
                              now.cluster ? "leader up" : "up", brief_age(now.taken_ns - now.started_ns)));
}

Lines alarms(const Snapshot& now) {
  Lines lines;
  const auto raise = [&](const std::string& text) { lines.emplace_back(text, Style::kAlarm); };
  if (now.is_stuck()) {
    raise(fmt::format("STUCK: no heartbeat for {}. The daemon is stopped or hung.",
                      brief_age(now.taken_ns - now.heartbeat_ns)));
  }
  if (now.cluster && !now.cluster->has_database) {
    raise("NO DATABASE: " + now.cluster->problem);
  } else if (now.lacks_leader()) {
    raise("NO LEADER: " + now.cluster->problem);
  }
  if (now.is_draining) {
    size_t running = 0;
    for (const Snapshot::Version& version : now.versions) running += version.running;
    raise(fmt::format("DRAINING: new sessions are refused; {} still running.", grouped(running)));
  }
  if (now.has_failed_reload) raise("RELOAD FAILED: what ran before still runs. The log has the cause.");
  if (!now.recovered_from.empty()) raise("GPU FAILED: " + now.recovered_from);
  return lines;
}

Line steps_line(const Sample& sample) {
  Summary summary("steps");
  summary.add("", brief(sample.step_rate()), "/s").add("", brief(sample.rate(shm::kRounds)), " rounds/s");
  return summary
      .add("", brief(sample.per_second(sample.now.launches - sample.before.launches)), " wake-ups/s")
      .line();
}

// Timers' steps are in the line of the timers.
Line statuses_line(const Sample& sample) {
  Summary summary("");
  for (size_t status = 0; status < shm::kStatusCount; ++status) {
    if (status == static_cast<size_t>(shm::Status::kTimer)) continue;
    const double rate = sample.rate(status);
    const bool is_refusal = status == static_cast<size_t>(shm::Status::kRefused);
    const Style style = rate == 0 ? Style::kFaint : is_refusal ? Style::kWarning : Style::kFigure;
    summary.add("", brief(std::ceil(rate)), fmt::format(" {}", shm::kCounterNames[status]), style);
  }
  return summary.line();
}

Line latency_line(const Sample& sample) {
  const shm::Histogram latency = sample.latency();
  Summary summary("latency");
  if (latency.count() == 0) return summary.add("", "no submits", "", Style::kFaint).line();
  const auto at = [&](double fraction) { return brief_time(*latency.quantile_ns(fraction)); };
  return summary.add("p50 ", at(0.5)).add("p90 ", at(0.9)).add("p99 ", at(0.99)).add("max ", at(1)).line();
}

double table_fill(const Snapshot& now) {
  return static_cast<double>(now.totals[shm::kSessions]) / static_cast<double>(now.sessions_max);
}

Line sessions_line(const Snapshot& now) {
  const std::string shards = now.shards > 1 ? fmt::format(" in {} shards", now.shards) : "";
  return Summary("sessions")
      .add("", grouped(now.totals[shm::kSessions]),
           fmt::format(" of {} ({:.0f}%){}", grouped(now.sessions_max), 100 * table_fill(now), shards))
      .line();
}

void add_lag(Summary& summary, int64_t lag_ns) {
  summary.add("lag ", lag_ns == 0 ? "0" : brief_time(lag_ns), "",
              lag_ns >= kWorryingLagNs ? Style::kBad : Style::kFigure);
}

Line timers_line(const Sample& sample) {
  Summary summary("timers");
  add_lag(summary, static_cast<int64_t>(sample.now.totals[shm::kTimerLagNs]));
  summary.add("", grouped(sample.now.totals[shm::kTimers]), " running");
  return summary.add("", brief(sample.rate(static_cast<size_t>(shm::Status::kTimer))), " steps/s").line();
}

Line journal_line(const Sample& sample) {
  Summary summary("journal");
  const std::optional<Snapshot::Journal>& journal = sample.now.journal;
  if (!journal) return summary.add("", "none: sessions end with the daemon", "", Style::kFaint).line();
  add_lag(summary, journal->lag_ns);
  summary.add("", brief(sample.commit_rate()), " commits/s");
  if (const auto p99_ns = sample.commit_time().quantile_ns(0.99)) summary.add("p99 ", brief_time(*p99_ns));
  summary.add("size ", brief_bytes(journal->figures.bytes));
  if (journal->figures.away_clients > 0)
    summary.add("", grouped(journal->figures.away_clients), " away", Style::kWarning);
  return summary.line();
}

Line cluster_line(const Snapshot::Cluster& cluster) {
  Summary summary("cluster");
  summary.add("leader ", cluster.is_leader ? "here" : cluster.leader.empty() ? "none" : cluster.leader);
  summary.add("term ", grouped(cluster.term));
  summary.add("", grouped(cluster.machines), cluster.machines == 1 ? " machine" : " machines");
  summary.add("", grouped(cluster.candidates), " may lead",
              cluster.candidates < 2 ? Style::kWarning : Style::kFigure);
  if (cluster.has_asynchronous_standby) summary.add("", "asynchronous standby", "", Style::kWarning);
  if (cluster.lost_commits_ms != 0) summary.add("", "has lost commits", "", Style::kWarning);
  return summary.line();
}

Line events_line(const Sample& sample) {
  uint64_t ended = 0;
  for (size_t fate = shm::kInCohort; fate < shm::kWaiting; ++fate) ended += sample.events(fate);
  Summary summary("events");
  const auto add_share = [&](size_t fate, const char* name, Style style) {
    const double percent = 100 * static_cast<double>(sample.events(fate)) / static_cast<double>(ended);
    summary.add("", fmt::format("{:.1f}%", percent), name, percent > 0 ? style : Style::kFaint);
  };
  if (ended > 0) {
    add_share(shm::kInCohort, " in cohorts", Style::kFigure);
    add_share(shm::kFallback, " fallback", Style::kFigure);
    add_share(shm::kLate, " late", Style::kBad);
  }
  return summary.add("", grouped((*sample.now.ledger)[shm::kWaiting]), " waiting").line();
}

// What stands to the right of some lines of the summary.
struct Charts {
  Line steps = {}, latency = {}, sessions = {};
};

Lines summary_lines(const Sample& sample, const Charts& charts) {
  const auto beside = [](Line line, const Line& chart) {
    return line.pad(kChartColumn).add(" ").append(chart);
  };
  Lines lines{beside(steps_line(sample), charts.steps),
              statuses_line(sample),
              beside(latency_line(sample), charts.latency),
              beside(sessions_line(sample.now), charts.sessions),
              timers_line(sample),
              journal_line(sample)};
  if (sample.now.cluster) lines.push_back(cluster_line(*sample.now.cluster));
  if (sample.has_ledger()) lines.push_back(events_line(sample));
  return lines;
}

// A table, of which there may be room for only the first rows.
struct Panel {
  [[nodiscard]] Lines lines(size_t rows_max, std::optional<size_t> width) const {
    Grid titled = grid;
    std::string& title = titled.columns.front().title;
    title += rows_max < count ? fmt::format(" {}/{}", rows_max, count) : fmt::format(" {}", count);
    return titled.lines(rows_max, width);
  }

  size_t count;
  Grid grid;
};

// How much of a panel to make.
struct PanelLimits {
  size_t rows;
  size_t bar_width;
  bool has_unicode;
};

template <typename Row>
std::span<const Row> first_rows(const std::vector<Row>& rows, const PanelLimits& fit) {
  return std::span(rows).first(std::min(rows.size(), fit.rows));
}

Line gauge(uint32_t level, uint32_t capacity, const PanelLimits& fit) {
  const double share = capacity == 0 ? 0 : static_cast<double>(level) / capacity;
  return Line(grouped(level) + (fit.bar_width > 0 ? " " : ""))
      .append(bar(share, fit.bar_width, fit.has_unicode));
}

Panel clients_panel(const Snapshot& now, const PanelLimits& fit) {
  Grid grid{{{"CLIENTS", Grid::kName},
             {"PID", Grid::kNumber},
             {"USER", Grid::kName, 0, 72},
             {"SERVES", Grid::kName, 0, 80},
             {"AGE", Grid::kNumber, 6, kRoomyWidth},
             {"INPUTS", Grid::kNumber, fit.bar_width + 6},
             {"DECISIONS", Grid::kNumber, fit.bar_width + 6}}};
  const std::vector<Snapshot::Client> clients = fullest_rings_first(now.clients);
  for (const Snapshot::Client& client : first_rows(clients, fit)) {
    grid.rows.push_back({process_name(client, now).value_or("?"), std::to_string(client.pid),
                         user_name(client, now).value_or(std::to_string(client.uid)), client.queue,
                         brief_age(now.taken_ns - client.attached_ns),
                         gauge(client.input_slots, limits::kInputSlots, fit),
                         gauge(client.decision_slots, limits::kDecisionSlots, fit)});
  }
  return {clients.size(), grid};
}

Panel routes_panel(const Sample& sample, const PanelLimits& fit) {
  Grid grid{{{"ROUTES", Grid::kName},
             {"ALL STEPS", Grid::kNumber, 0, kRoomyWidth},
             {"STEPS/s", Grid::kNumber},
             {"COHORTS/s", Grid::kNumber, 0, 60},
             {"MEAN SIZE", Grid::kNumber},
             {"LARGEST", Grid::kNumber, 0, 50}}};
  const std::vector<Sample::Route> routes = sample.routes();
  for (const Sample::Route& route : first_rows(routes, fit)) {
    const Style style = route.steps > 0 ? Style::kPlain : Style::kFaint;
    grid.rows.push_back({Line(std::string(route.label), style), Line(grouped(route.ever->steps), style),
                         Line(brief(sample.per_second(route.steps)), style),
                         Line(brief(sample.per_second(route.cohorts)), style),
                         Line(route.mean() ? fmt::format("{:.1f}", *route.mean()) : "-", style),
                         Line(grouped(route.ever->largest), style)});
  }
  return {routes.size(), grid};
}

Panel queues_panel(const Snapshot& now, const PanelLimits& fit) {
  Grid grid{{{"QUEUES", Grid::kName},
             {"NAMESPACE", Grid::kName, 0, now.spaces.size() > 1 ? 80 : kRoomyWidth},
             {"WAITING", Grid::kNumber},
             {"HELD", Grid::kNumber, 7},
             {"CAPACITY", Grid::kNumber, 9, 60},
             {"WORKERS", Grid::kNumber}}};
  std::vector<Snapshot::Queue> queues = now.queues;
  std::ranges::sort(queues, {}, [](const Snapshot::Queue& queue) {
    return std::tuple(-int64_t{queue.waiting}, -int64_t{queue.held}, queue.space, queue.name);
  });
  for (const Snapshot::Queue& queue : first_rows(queues, fit)) {
    const Style style = queue.waiting > 0 && queue.capacity == 0 ? Style::kBad : Style::kPlain;
    grid.rows.push_back({queue.name, queue.space, Line(grouped(queue.waiting), style), grouped(queue.held),
                         grouped(queue.capacity), Line(grouped(queue.workers), style)});
  }
  return {queues.size(), grid};
}

Panel amounts_panel(const Snapshot& now, const PanelLimits& fit) {
  Grid grid{{{"BUDGETS AND RATES", Grid::kName},
             {"NAMESPACE", Grid::kName, 0, now.spaces.size() > 1 ? 80 : kRoomyWidth},
             {"SPENT", Grid::kNumber},
             {"HELD", Grid::kNumber, 7},
             {"CALLS", Grid::kNumber, 0, 60},
             {"WAITING", Grid::kNumber}}};
  for (const Snapshot::Amount& amount : first_rows(now.amounts, fit)) {
    const shm::AmountName name(amount.key);
    grid.rows.push_back({std::string(name.text), amount.space, amount_phrase(name, amount.spent),
                         amount_phrase(name, amount.held), grouped(amount.holders), grouped(amount.waiting)});
  }
  return {now.amounts.size(), grid};
}

// Many daemons have no amounts, and a terminal has few lines.
std::vector<Panel> with_amounts(std::vector<Panel> panels, const Snapshot& now, const PanelLimits& fit) {
  if (!now.amounts.empty()) panels.insert(panels.begin() + 1, amounts_panel(now, fit));
  return panels;
}

Panel programs_panel(const Snapshot& now, const PanelLimits& fit) {
  Grid grid{{{"PROGRAMS", Grid::kName},
             {"NAMESPACE", Grid::kName, 0, now.spaces.size() > 1 ? 80 : kRoomyWidth},
             {"VERSION", Grid::kNumber},
             {"RUNNING", Grid::kNumber, 9},
             {"FINAL", Grid::kNumber, 7},
             {"COMPILED", Grid::kName, 0, kRoomyWidth}}};
  std::vector<Snapshot::Version> versions = now.versions;
  std::ranges::sort(versions, {}, [](const Snapshot::Version& version) {
    return std::tuple(-int64_t{version.running}, version.space, version.program, version.number);
  });
  for (const Snapshot::Version& version : first_rows(versions, fit)) {
    grid.rows.push_back({version.program, version.space,
                         fmt::format("{}{}", version.is_current ? "" : "old ", version.number),
                         grouped(version.running), grouped(version.finals),
                         version.is_compiled ? "yes" : "no"});
  }
  return {versions.size(), grid};
}

// One above the other. They take rows in turn, and the last give way if not all can have one.
Lines stack_panels(std::vector<Panel> panels, size_t width, size_t height) {
  const size_t overhead = height >= 4 * panels.size() ? 2 : 1;  // A blank line, and the heading.
  while (panels.size() * (overhead + 1) > height) panels.pop_back();
  std::vector<size_t> rows(panels.size());
  size_t spare = height - panels.size() * overhead;
  for (size_t turn = 0; turn < height; ++turn) {
    for (size_t at = 0; at < panels.size(); ++at) {
      if (spare == 0 || rows[at] == panels[at].count) continue;
      ++rows[at];
      --spare;
    }
  }
  Lines lines;
  for (size_t at = 0; at < panels.size(); ++at) {
    lines.resize(lines.size() + overhead - 1);
    std::ranges::move(panels[at].lines(rows[at], width), std::back_inserter(lines));
  }
  return lines;
}

Lines panel_lines(const Sample& sample, const Window& window, size_t height) {
  const bool is_split = window.width >= kTwoColumnWidth;
  const size_t width = is_split ? (window.width - 2) / 2 : window.width;
  const PanelLimits fit{height, width >= kRoomyWidth ? 16U : width >= 60 ? 8U : 0U, window.has_unicode};
  const Panel clients = clients_panel(sample.now, fit);
  const Panel routes = routes_panel(sample, fit);
  const Panel queues = queues_panel(sample.now, fit);
  const Panel programs = programs_panel(sample.now, fit);
  if (!is_split && window.height < kProgramsHeight)
    return stack_panels(with_amounts({clients, routes, queues}, sample.now, fit), width, height);
  if (!is_split)
    return stack_panels(with_amounts({clients, routes, queues, programs}, sample.now, fit), width, height);

  Lines lines = stack_panels(with_amounts({clients, queues}, sample.now, fit), width, height);
  const Lines right = stack_panels({routes, programs}, width, height);
  lines.resize(std::max(lines.size(), right.size()));
  for (size_t at = 0; at < right.size(); ++at) lines[at].pad(window.width - width).append(right[at]);
  return lines;
}

Line with_key_help(Line line, const Window& window) {
  const Line help("q quits", Style::kFaint);
  if (line.width() + 2 + help.width() <= window.width) line.pad(window.width - help.width()).append(help);
  return line;
}

Lines cut_to(Lines lines, const Window& window) {
  lines.resize(std::min(lines.size(), window.height));
  for (Line& line : lines) line.clip(window.width);
  return lines;
}

}  // namespace

Lines live_view(const Sample& sample, const Trends& trends, const Window& window) {
  Lines lines{with_key_help(title_line(sample), window)};
  for (Line& alarm : alarms(sample.now)) lines.push_back(alarm.pad(window.width, Style::kAlarm));
  Charts charts;
  if (window.width >= kChartColumn + 10) {
    const size_t width = window.width - kChartColumn - 1;
    charts = {sparkline(trends.step_rate, width, window.has_unicode),
              sparkline(trends.p99_ns, width, window.has_unicode),
              bar(table_fill(sample.now), width, window.has_unicode)};
  }
  std::ranges::move(summary_lines(sample, charts), std::back_inserter(lines));
  const size_t left = window.height - std::min(window.height, lines.size());
  std::ranges::move(panel_lines(sample, window, left), std::back_inserter(lines));
  return cut_to(lines, window);
}

Lines plain_view(const Sample& sample) {
  Lines lines{title_line(sample)};
  std::ranges::move(alarms(sample.now), std::back_inserter(lines));
  std::ranges::move(summary_lines(sample, {}), std::back_inserter(lines));
  const PanelLimits all{SIZE_MAX, 0, false};
  for (const Panel& panel : with_amounts({clients_panel(sample.now, all), routes_panel(sample, all),
                                          queues_panel(sample.now, all), programs_panel(sample.now, all)},
                                         sample.now, all)) {
    lines.emplace_back();
    std::ranges::move(panel.lines(SIZE_MAX, std::nullopt), std::back_inserter(lines));
  }
  return lines;
}

Lines notice_view(const std::string& headline, const std::string& detail, const Window& window) {
  Lines lines{with_key_help(Line("agentgpud", Style::kFigure), window),
              Line(headline, Style::kAlarm).pad(window.width, Style::kAlarm)};
  const std::string text = printable(detail, Escape::kAllInvisible);
  for (std::string_view rest = text; !rest.empty() && lines.size() < window.height;) {
    const std::string_view head = head_of(rest, window.width);
    lines.emplace_back(std::string(head));
    rest.remove_prefix(head.size());
  }
  return cut_to(lines, window);
}

}  // namespace agentgpu::ctl::monitor
