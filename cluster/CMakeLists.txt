# libpq and OpenSSL are loaded when they are first needed, so only their headers are used here.
add_library(agentgpu_cluster STATIC
  overview.cpp shared_library.cpp transfer.cpp
  database/compression.cpp database/connection.cpp database/history.cpp database/journal_table.cpp
  database/membership.cpp database/page_log.cpp
  database/page_table.cpp database/schema.cpp database/url.cpp
  peers/address.cpp peers/file_mirror.cpp peers/peer.cpp peers/tls.cpp)
target_include_directories(agentgpu_cluster SYSTEM PRIVATE ${libpq_headers} ${openssl_headers})
target_link_libraries(agentgpu_cluster PUBLIC agentgpu_store PRIVATE fmt::fmt lz4::lz4 xxhash::xxhash ${CMAKE_DL_LIBS})
