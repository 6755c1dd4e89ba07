add_library(agentgpu_store STATIC
  housekeeping.cpp identity.cpp inspection.cpp layout.cpp old_payloads.cpp rescue.cpp salvage.cpp schema.cpp
  scrubbing.cpp session.cpp sqlite.cpp store.cpp)
target_link_libraries(agentgpu_store PUBLIC agentgpu_journal agentgpu_shm PRIVATE fmt::fmt sqlite3::sqlite3 xxhash::xxhash)
