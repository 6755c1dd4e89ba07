// Moving an earlier release's journal out of `journal/`.
#include "store/layout.hpp"

#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>

#include "tests/store/fixture.hpp"

namespace agentgpu::test {
namespace {

struct Killed {};

// A real folder, whose process is killed before its nth change.
class DyingFolder final : public journal::Disk {
 public:
  DyingFolder(const std::string& path, int steps)
      : real_(journal::open_folder(path, journal::Use::kOwn)), steps_(steps) {}

  [[nodiscard]] std::string path() const override { return real_->path(); }
  [[nodiscard]] std::string_view io_name() const override { return real_->io_name(); }
  std::vector<std::string> list() override { return real_->list(); }
  Contents read(const std::string& name) override { return real_->read(name); }
  std::unique_ptr<journal::File> open(const std::string& name) override { return step().open(name); }
  std::unique_ptr<journal::File> create(const std::string& name) override {
    auto file = step().create(name);
    step();  // It is left empty.
    return file;
  }
  void rename(const std::string& from, const std::string& to) override { step().rename(from, to); }
  void remove(const std::string& name) override { step().remove(name); }
  void sync() override { step().sync(); }

 private:
  journal::Disk& step() {
    if (steps_-- == 0) throw Killed{};
    return *real_;
  }

  std::unique_ptr<journal::Disk> real_;
  int steps_;
};

// Returns whether it came to its end.
bool flatten_for(const TemporaryFolder& folder, int steps = -1) try {
  DyingFolder disk(folder.path(), steps);
  store::flatten(disk);
  return true;
} catch (const Killed&) {
  return false;
}

// Each holds its own name.
void add_files(const std::filesystem::path& folder, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << name;
  }
}

void add_old_journal(const TemporaryFolder& folder) {
  add_files(folder.path() + "/journal",
            {"journal-0000000001", "journal-0000000002", "clients/0123456789abcdef"});
}

TEST_CASE("an old folder is flattened the same, wherever that is interrupted, even twice") {
  const TemporaryFolder unbroken;
  add_old_journal(unbroken);
  CHECK(store::journal_folder(unbroken.path()) == unbroken.path() + "/journal");
  REQUIRE(flatten_for(unbroken));
  CHECK(store::journal_folder(unbroken.path()) == unbroken.path());
  const auto expected = unbroken.files();
  CHECK(expected.size() == 4);
  CHECK(expected.contains("journal"));
  for (const char* name : {"journal-0000000001", "journal-0000000002", "clients/0123456789abcdef"})
    CHECK(expected.at(name) == name);

  constexpr int kSteps = 9;
  for (int first = 0; first <= kSteps; ++first) {
    for (int second = 0; second <= kSteps; ++second) {
      CAPTURE(first);
      CAPTURE(second);
      const TemporaryFolder folder;
      add_old_journal(folder);
      CHECK(flatten_for(folder, first) == (first == kSteps));
      flatten_for(folder, second);
      flatten_for(folder);
      CHECK((folder.files() == expected));
    }
  }
}

TEST_CASE("an old folder is left as it is if a daemon is using it, or if there is a second journal") {
  const TemporaryFolder folder;
  add_old_journal(folder);
  auto before = folder.files();
  {
    const auto in_use = journal::open_folder(folder.path() + "/journal", journal::Use::kOwn);
    CHECK_THROWS_WITH(flatten_for(folder), doctest::Contains("another agentgpud"));
    CHECK((folder.files() == before));
  }
  add_files(folder.path(), {"journal-0000000007"});
  before = folder.files();
  CHECK_THROWS_WITH(flatten_for(folder), doctest::Contains("each hold a journal"));
  CHECK((folder.files() == before));
}

}  // namespace
}  // namespace agentgpu::test
