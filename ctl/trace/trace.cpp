// Finds the files, and tells their formats by their content.
#include "ctl/trace/trace.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "ctl/output/progress.hpp"
#include "ctl/trace/formats.hpp"

namespace agentgpu::ctl::trace {
namespace {

struct File {
  std::string path;
  bool is_named;  // By the user, and not only found in a folder.
};

class Listing {
 public:
  Listing(const std::vector<std::string>& paths, Notes& notes) : notes_(notes) {
    for (const std::string& path : paths) add(path, true);
  }

  [[nodiscard]] const std::vector<File>& files() const { return files_; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

 private:
  void add(const std::string& path, bool is_named) {
    struct stat status {};
    if ((path == kStandardInput ? fstat(STDIN_FILENO, &status) : stat(path.c_str(), &status)) != 0) {
      if (is_named || errno != ENOENT) throw std::system_error(errno, std::generic_category(), path);
      return notes_.skip_file(path + ": a link to nothing");
    }
    // This also ends a loop of links.
    if (!seen_.emplace(status.st_dev, status.st_ino).second) return notes_.skip_file(path + ": given twice");
    if (S_ISDIR(status.st_mode)) return add_folder(path);
    // A pipe that nobody writes to would be waited for.
    if (!is_named && !S_ISREG(status.st_mode)) return notes_.skip_file(path + ": not a regular file");
    files_.push_back({path, is_named});
    bytes_ += status.st_size;
  }

  void add_folder(const std::string& folder) {
    std::error_code error;
    const std::filesystem::directory_iterator entries(folder, error);
    if (error) throw std::system_error(error, folder);
    std::set<std::string> paths;
    for (const auto& entry : entries) paths.insert(entry.path().string());
    for (const std::string& path : paths) {
      if (path[path.rfind('/') + 1] == '.') {
        notes_.skip_file(path + ": hidden");
      } else {
        add(path, false);
      }
    }
  }

  Notes& notes_;
  std::vector<File> files_;
  std::set<std::pair<dev_t, ino_t>> seen_;
  uint64_t bytes_ = 0;
};

bool has_extension(std::string_view path, std::initializer_list<std::string_view> extensions) {
  if (path.ends_with(".gz")) path.remove_suffix(3);
  return std::ranges::any_of(extensions,
                             [&](std::string_view extension) { return path.ends_with(extension); });
}

// Stricter than a first bracket, with which a CSV's title or a page of Markdown may also start.
bool starts_as_json(std::string_view text) {
  const size_t first = text.find_first_not_of("[] \t\r\n");
  if (first == std::string_view::npos) return true;
  const size_t second = text.find_first_not_of(" \t\r\n", first + 1);
  return text[first] == '{' &&
         (second == std::string_view::npos || text[second] == '"' || text[second] == '}');
}

// The members that formats keep their records in.
bool is_envelope(uint64_t key) {
  return is_among(key, {"spans", "scope_spans", "resource_spans", "instrumentation_library_spans", "batches",
                        "log_records", "scope_logs", "resource_logs", "data", "trace", "traces", "result",
                        "simulations", "observations", "hits"});
}

class Loader {
 public:
  Loader(Collection& collection, uint64_t bytes)
      : collection_(collection), progress_("Reading", bytes), has_size_(bytes > 0) {}

  void load(const File& file) {
    Input input(file.path, [this](size_t bytes) {
      if (has_size_) progress_.update(read_bytes_ += bytes);
    });
    try {
      read_any(input, file);
    } catch (const NotATrace&) {
      if (file.is_named) throw;
      collection_.notes().skip_file(input.name() + ": not a trace");
    }
  }

 private:
  // A name only decides what a file that is not recognised is: broken, or something else.
  void read_any(Input& input, const File& file) {
    const std::string_view head = input.chunk();
    if (!head.empty() && starts_as_json(head)) return read_json(input);
    if (const size_t zero = head.find('\0'); zero != std::string_view::npos) {
      const std::string message =
          input.place(zero) + ": zero bytes in the file; save it as CSV or JSON in UTF-8";
      if (has_extension(file.path, {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}))
        throw std::runtime_error(message);
      throw NotATrace(message);
    }
    // Documentation may quote the header.
    if (!file.is_named && has_extension(file.path, {".md", ".rst"})) throw NotATrace(input.name());
    try {
      read_csv(input, ++csv_files_, collection_);
    } catch (const NotATrace&) {
      if (!has_extension(file.path, {".json", ".jsonl", ".ndjson"})) throw;
      read_json(input);
    }
  }

  void read_json(Input& input) {
    litellm_.start_file(input.name());
    bool is_trace = false;
    uint64_t others = 0;
    for_each_record(input, is_envelope, [&](const Record& record) {
      if (read_record(record) || (!record.is_envelope && read_inside(record.value, record.value))) {
        is_trace = true;
        input.count_record();
      } else if (record.is_listed && !record.is_envelope) {
        ++others;
      }
    });
    if (!is_trace)
      throw NotATrace(
          input.name() +
          ": no spans, Langfuse observations, LiteLLM log entries or tau2 simulations in the file");
    collection_.notes().count(Note::kOtherValue, others);
  }

  bool read_record(const Record& record) {
    return litellm_.read(record.value, collection_) || read_tau2_simulation(record.value, collection_) ||
           read_langfuse(record, collection_) || read_span(record, collection_) ||
           read_log_record(record.value, collection_);
  }

  // Log shippers and search engines wrap each record in an object of their own, under any key.
  bool read_inside(Value wrapper, Value envelope) {
    bool has_records = false;
    for (const Value part : wrapper) {
      const bool is_object = part.kind() == Kind::kObject;
      if (is_object && read_record({part, envelope, false, false})) {
        has_records = true;
      } else {
        has_records |= read_inside(part, is_object ? part : envelope);
      }
    }
    return has_records;
  }

  Collection& collection_;
  Progress progress_;
  bool has_size_;  // A pipe has none.
  uint64_t read_bytes_ = 0;
  uint32_t csv_files_ = 0;
  LiteLlmLogs litellm_;
};

void load(const std::vector<std::string>& paths, Collection& collection) {
  const Listing listing(paths, collection.notes());
  Loader loader(collection, listing.bytes());
  for (const File& file : listing.files()) loader.load(file);
}

}  // namespace

std::vector<std::string> for_each_call(const std::vector<std::string>& paths, const CallVisitor& visit) {
  Collection collection;
  load(paths, collection);
  const uint64_t calls = collection.drain(visit);
  std::vector<std::string> notes = collection.notes().lines();
  if (calls == 0) {
    std::string message = paths.size() == 1 ? paths.front() + ": " : "";
    message += "no finished model calls";
    for (const std::string& note : notes) message += "\n  " + note;
    throw std::runtime_error(message);
  }
  return notes;
}

Trace read(const std::vector<std::string>& paths) {
  Trace trace;
  trace.notes = for_each_call(paths, [&](const std::string& session, Call call) {
    if (trace.recordings.empty() || trace.recordings.back().session != session)
      trace.recordings.push_back({session, {}});
    trace.recordings.back().calls.push_back(std::move(call));
  });
  return trace;
}

}  // namespace agentgpu::ctl::trace
