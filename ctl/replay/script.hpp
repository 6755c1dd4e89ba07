// A load as a program and its inputs, with the result that each event must have.
//
// Every route has a body of its own, which folds the event into its session's digest. So a decision is right
// only if that session's events so far ran once each, in order, and through the right bodies.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ctl/plan/load.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl::replay {

// A program has too few events for a body each, so a route is an event in one of several states, its bank.
// Each event names the bank of its session's next.
inline constexpr uint32_t kBankRoutes = limits::kEvents;
inline constexpr uint32_t kRoutesMax = limits::kRules / (kBankRoutes + 2) * kBankRoutes;

// What a session is after a step.
struct Expected {
  uint32_t steps = 0;
  uint32_t digest = 0;
  uint32_t bank = 0;
};

struct Script {
  std::string program;
  std::vector<Expected> opens;   // By session.
  std::vector<Expected> events;  // As in the load. An event's `value` is its index.
};

std::string event_name(uint32_t route);
std::string bank_name(uint32_t bank);

// Throws if the load has more routes or sessions than a scheduler takes.
Script write_script(const plan::Load& load);

}  // namespace agentgpu::ctl::replay
