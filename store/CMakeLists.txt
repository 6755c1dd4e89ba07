add_library(agentgpu_store STATIC
  housekeeping.cpp identity.cpp layout.cpp schema.cpp scrubbing.cpp session.cpp sqlite.cpp store.cpp)
target_link_libraries(agentgpu_store PUBLIC agentgpu_journal agentgpu_shm PRIVATE fmt::fmt sqlite3::sqlite3 xxhash::xxhash)
