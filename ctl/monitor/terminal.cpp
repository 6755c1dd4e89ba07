#include "ctl/monitor/terminal.hpp"

#define NCURSES_NOMACROS
#include <curses.h>
#include <langinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <csignal>
#include <cstdlib>
#include <stdexcept>

#include "shm/atomics.hpp"

namespace agentgpu::ctl::monitor {
namespace {

// A signal that comes just before a wait is noticed after this.
constexpr int64_t kWaitMsMax = 200;
constexpr int kControlL = '\f';

struct Appearance {
  attr_t attributes;
  short color;  // -1 for the terminal's own.
};

// By `Style`. Without color, what needs attention is still bold.
constexpr std::array<Appearance, 9> kAppearances{{{A_NORMAL, -1},
                                                  {A_DIM, -1},
                                                  {A_NORMAL, COLOR_CYAN},
                                                  {A_BOLD, -1},
                                                  {A_NORMAL, COLOR_GREEN},
                                                  {A_BOLD, COLOR_YELLOW},
                                                  {A_BOLD, COLOR_RED},
                                                  {A_REVERSE, COLOR_CYAN},
                                                  {A_REVERSE | A_BOLD, COLOR_RED}}};

volatile std::sig_atomic_t is_told_to_quit = 0;

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Names are drawn as UTF-8 in any case. The user's locale says whether charts may be.
bool adopt_utf8() {
  std::setlocale(LC_CTYPE, "");
  const bool is_expected = std::string_view(::nl_langinfo(CODESET)) == "UTF-8";
  std::setlocale(LC_CTYPE, "C.UTF-8");
  return is_expected;
}

}  // namespace

Terminal::Terminal() : has_unicode_(adopt_utf8()) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT})
    std::signal(number, [](int) { is_told_to_quit = 1; });
  for (const char* name : {"LINES", "COLUMNS"}) ::unsetenv(name);  // They would outrank the window's size.
  const bool is_known = ::newterm(nullptr, stdout, stdin) != nullptr;
  if (!is_known || ::tigetstr("cup") == nullptr) {
    if (is_known) ::endwin();
    throw std::runtime_error("cannot draw on a terminal of the type '" + std::string(variable("TERM")) +
                             "'; set TERM, or use --once");
  }
  ::cbreak();
  ::noecho();
  ::curs_set(0);
  has_color_ =
      variable("NO_COLOR").empty() && ::has_colors() && ::start_color() == OK && ::use_default_colors() == OK;
  for (size_t style = 1; has_color_ && style < kAppearances.size(); ++style)
    ::init_pair(static_cast<short>(style), kAppearances[style].color, -1);
}

Terminal::~Terminal() { ::endwin(); }

Window Terminal::window() const {
  return {static_cast<size_t>(COLS), static_cast<size_t>(LINES), has_unicode_};
}

void Terminal::show(const Lines& lines) const {
  ::erase();
  for (size_t row = 0; row < lines.size(); ++row) {
    ::move(static_cast<int>(row), 0);
    for (const Line::Span& span : lines[row].spans()) {
      const auto style = static_cast<short>(span.style);
      ::attr_set(kAppearances.at(style).attributes, has_color_ ? style : short{0}, nullptr);
      ::addstr(span.text.c_str());
    }
  }
  ::refresh();
}

Terminal::Event Terminal::wait(int64_t until_ns) {
  // After a hang-up, standard input is no longer a terminal, and each wait would end at once.
  while (is_told_to_quit == 0 && ::isatty(STDIN_FILENO) != 0) {
    const int64_t left_ns = until_ns - shm::monotonic_ns();
    ::timeout(static_cast<int>(std::clamp<int64_t>(left_ns / 1'000'000 + 1, 0, kWaitMsMax)));
    const int key = ::getch();
    if (key == 'q' || key == 'Q') break;
    if (key == kControlL) ::wrefresh(curscr);
    if (key == KEY_RESIZE) return Event::kResize;
    if (shm::monotonic_ns() >= until_ns) return Event::kTime;
  }
  return Event::kQuit;
}

}  // namespace agentgpu::ctl::monitor
