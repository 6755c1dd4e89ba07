// How root acts for another user.
#pragma once

#include <sys/types.h>

#include <string>

#include "ctl/commands.hpp"

namespace agentgpu::ctl {

// Given by name or number.
uid_t uid_of(const std::string& user);

// Takes on a user, and with that the user's namespace. The socket stays the one that root would have used.
void become(const std::string& user, Options& options);

// Takes on a user with that user's own groups, as a login would.
void become_fully(uid_t user);

// Gives a user a new or empty folder. Any other is left alone, as is all of it unless root asks.
void make_folder_for(uid_t user, const std::string& path);

}  // namespace agentgpu::ctl
