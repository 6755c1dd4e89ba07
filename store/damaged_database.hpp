// Reads the rows that are left in a damaged SQLite database, and creates the file that they are copied to.
#pragma once

#include <functional>
#include <string>

#include "store/sqlite.hpp"

namespace agentgpu::store {

// Opens it for reading. Unlike a usual connection, it accepts a file that has lost its end.
Database open_damaged(const std::string& path);

// Creates a database that only its owner can read. The file must not exist.
Database create_private(const std::string& path);

// Returns whether `read` got to its end, and met neither damage nor a sector that can't be read.
bool can_read(const std::function<void()>& read);

// Gives `take` each row that can be read, and returns whether that was all. The literal `sql` selects the
// rowid first, and ends with "WHERE rowid >= ?".
bool each_readable_row(Database& database, const char* sql, const std::function<void(const Rows&)>& take);

}  // namespace agentgpu::store
