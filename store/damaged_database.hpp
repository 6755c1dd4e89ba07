// Reads what is left of a damaged database, and makes the file that it goes into.
#pragma once

#include <functional>
#include <string>

#include "store/sqlite.hpp"

namespace agentgpu::store {

// To read. Unlike a usual connection, it accepts a file that has lost its end.
Database open_damaged(const std::string& path);

// To write, for its user alone. There must be no such file.
Database create_private(const std::string& path);

// Returns whether `read` got to its end, and met neither damage nor a sector that can't be read.
bool can_read(const std::function<void()>& read);

// Gives `take` each row that can be read, and returns whether that was all. The literal `sql` selects the
// rowid first, and ends with "WHERE rowid >= ?".
bool each_readable_row(Database& database, const char* sql, const std::function<void(const Rows&)>& take);

}  // namespace agentgpu::store
