// `agentgpuctl runs`: pages of the table of runs, each printed as it comes, or sums over it.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "ctl/output/printable.hpp"
#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/runs/filter.hpp"
#include "ctl/runs/listed_run.hpp"
#include "ctl/runs/wording.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr size_t kTerminalPage = 50;
constexpr size_t kRowsAtOnce = 1000;

class Listing {
 public:
  Listing(const Options& options, const ListOptions& wanted)
      : only_orphaned_(wanted.is_orphaned), link_(options.socket), lister_(link_) {
    filter_ = filter_for(wanted);  // By the daemon's date.
    const bool is_terminal = !options.json && ::isatty(STDOUT_FILENO) != 0;
    left_ = wanted.limit ? *wanted.limit : is_terminal ? kTerminalPage : SIZE_MAX - 1;
  }

  // Empty at the end.
  std::vector<ListedRun> next() {
    std::vector<ListedRun> runs;
    while (runs.empty() && !is_at_end_) {
      // One more shows whether another page follows.
      const size_t wanted = only_orphaned_ ? kRowsAtOnce : std::min(kRowsAtOnce, left_ + 1);
      runs = lister_.page(filter_, static_cast<int64_t>(wanted));
      is_at_end_ = runs.size() < wanted;
      if (runs.empty()) break;
      filter_.until_ms = runs.back().row.began_ms;
      filter_.until_id = runs.back().row.id;
      if (only_orphaned_) std::erase_if(runs, [](const ListedRun& run) { return run.state != "orphaned"; });
      if (runs.size() > left_) {
        runs.resize(left_);
        is_at_end_ = has_more_ = true;
      }
    }
    left_ -= runs.size();
    if (!runs.empty()) cursor_ = cursor_after(runs.back().row);
    return runs;
  }

  // Once it has ended: where the next page begins.
  [[nodiscard]] std::optional<std::string> cursor() const {
    return has_more_ ? std::optional(cursor_) : std::nullopt;
  }

 private:
  RunFilter filter_;
  bool only_orphaned_;
  DaemonLink link_;
  RunLister lister_;
  size_t left_ = 0;
  std::string cursor_;
  bool is_at_end_ = false;
  bool has_more_ = false;
};

int list_as_json(Listing& listing) {
  size_t count = 0;
  try {
    for (auto runs = listing.next(); !runs.empty(); runs = listing.next()) {
      for (const ListedRun& run : runs)
        fmt::print("{}\n{}", count++ == 0 ? R"({"runs": [)" : ",", run.json().text());
    }
  } catch (const Error& error) {
    if (count == 0) throw;
    fmt::print("\n], \"error\": {}}}\n", Json(error.what()).text());  // Still one object.
    return exit_code_of(error);
  }
  const std::string next = listing.cursor() ? fmt::format(R"(, "next": "{}")", *listing.cursor()) : "";
  fmt::print("{}], \"count\": {}{}}}\n", count == 0 ? R"({"runs": [)" : "\n", count, next);
  return kDone;
}

std::string tokens_phrase(const agentgpu_usage& usage) {
  return grouped(static_cast<size_t>(usage.input_tokens) + static_cast<size_t>(usage.output_tokens));
}

// What may be long comes last. `run` shows the rest.
Lines cells_of(const ListedRun& run) {
  constexpr size_t kAgentWidth = 24;
  constexpr size_t kReasonWidth = 100;
  const RunRow& row = run.row;
  const bool has_ended = !row.ending.empty();
  Line key(Json(row.key).text());
  if (row.turn > 0) key.add(fmt::format(" turn {}", row.turn));
  if (!row.labels.empty()) key.add("  " + labels_phrase(row.labels));
  if (!row.reason.empty()) key.add("  ").append(Line(row.reason).clip(kReasonWidth));
  return {date_phrase(row.began_ms),
          run.state == "lost" ? "" : length_phrase(run.length_ms()),
          run.status(),
          Line(row.agent).clip(kAgentWidth),
          has_ended ? grouped(row.usage.steps) : "",
          has_ended ? tokens_phrase(row.usage) : "",
          has_ended ? cost_phrase(row.usage.cost, row.is_estimated) : "",
          key};
}

int list_as_text(const Options& options, Listing& listing) {
  bool has_printed = false;
  try {
    for (auto runs = listing.next(); !runs.empty(); runs = listing.next()) {
      Grid grid{{{"began", Grid::kName},
                 {"took", Grid::kNumber},
                 {"status", Grid::kName},
                 {"agent", Grid::kName},
                 {"steps", Grid::kNumber},
                 {"tokens", Grid::kNumber},
                 {"cost", Grid::kNumber},
                 {"key", Grid::kName}}};
      for (const ListedRun& run : runs) grid.rows.push_back(cells_of(run));
      print_lines(grid.lines());
      has_printed = true;
    }
  } catch (const Error& error) {
    if (!has_printed) throw;
    fmt::print(stderr, "agentgpuctl: {}\n", printable(error.what()));  // It is too late to list again.
    return exit_code_of(error);
  }
  if (!has_printed) fmt::print("no runs{}\n", elsewhere_hint(options));
  if (listing.cursor()) fmt::print("more follow; add --after {}\n", *listing.cursor());
  return kDone;
}

// The dearest first.
std::vector<RunSum> sums_for(const Options& options, const ListOptions& wanted) {
  constexpr std::string_view kLabel = "label:";
  const std::string_view group = *wanted.sum;
  const bool is_label = group.starts_with(kLabel) && group != kLabel;
  if (!is_label && group != "agent" && group != "ending")
    throw UsageError(fmt::format("--sum: write agent, ending or label:NAME, not {}", program::quote(group)));
  Store store(options.socket);
  adopt_date(store);
  const RunFilter filter = filter_for(wanted);
  std::vector<RunSum> sums =
      is_label ? sum_runs(store, filter, AGENTGPU_BY_LABEL, group.substr(kLabel.size()))
               : sum_runs(store, filter, group == "agent" ? AGENTGPU_BY_AGENT : AGENTGPU_BY_ENDING);
  for (RunSum& sum : sums) {
    if (sum.group) sum.group = with_nuls(std::move(*sum.group));
  }
  std::ranges::sort(sums, [](const RunSum& a, const RunSum& b) {
    return std::tie(b.usage.cost, a.group) < std::tie(a.usage.cost, b.group);
  });
  return sums;
}

RunSum total_of(const std::vector<RunSum>& sums) {
  RunSum total;
  for (const RunSum& sum : sums) {
    total.runs += sum.runs;
    total.under_way += sum.under_way;
    add_to(total.usage, sum.usage);
    add_to(total.nested, sum.nested);
    total.is_estimated |= sum.is_estimated;
  }
  return total;
}

Json with_sum(Json object, const RunSum& sum) {
  object.set("runs", sum.runs).set("under_way", sum.under_way);
  return object.set("usage", usage_json(sum.usage, sum.is_estimated))
      .set("nested", usage_json(sum.nested, sum.is_estimated));
}

void print_sums(const Options& options, const std::string& group, const std::vector<RunSum>& sums) {
  const RunSum total = total_of(sums);
  if (options.json) {
    Json groups = Json::array();
    for (const RunSum& sum : sums) groups.push(with_sum(Json::object().set("group", sum.group), sum));
    return Json::object()
        .set("groups", std::move(groups))
        .set("total", with_sum(Json::object(), total))
        .print();
  }
  Grid grid{{{"runs", Grid::kNumber},
             {"under way", Grid::kNumber},
             {"steps", Grid::kNumber},
             {"tokens", Grid::kNumber},
             {"cost", Grid::kNumber},
             {group, Grid::kName}}};
  const auto add_row = [&](const RunSum& sum, const std::string& name) {
    grid.rows.push_back({grouped(sum.runs), grouped(sum.under_way), grouped(sum.usage.steps),
                         tokens_phrase(sum.usage), cost_phrase(sum.usage.cost, sum.is_estimated), name});
  };
  for (const RunSum& sum : sums) add_row(sum, sum.group ? Json(*sum.group).text() : "none");
  add_row(total, "total");
  print_lines(grid.lines());
  if (total.nested.cost > 0) {
    fmt::print("runs that other runs started cost {}, which counts for their callers\n",
               cost_phrase(total.nested.cost, false));
  }
}

}  // namespace

int list(const Options& options, const ListOptions& wanted) {
  filter_for(wanted);  // Wrong usage shows without a daemon.
  if (wanted.sum) {
    print_sums(options, *wanted.sum, sums_for(options, wanted));
    return kDone;
  }
  Listing listing(options, wanted);
  return options.json ? list_as_json(listing) : list_as_text(options, listing);
}

}  // namespace agentgpu::ctl::runs
