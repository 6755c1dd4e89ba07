# What a wheel holds besides python/agentgpu. pyproject.toml has the options.

if(AGENTGPU_CUDA AND NOT AGENTGPU_HAS_CUDA)
  message(FATAL_ERROR "AGENTGPU_CUDA needs an nvcc of CUDA 12.8 or later on the PATH")
endif()

install(TARGETS _native DESTINATION agentgpu)
install(TARGETS agentgpud agentgpuctl DESTINATION agentgpu/bin)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/program/presets DESTINATION agentgpu)

# The notices of the libraries that NOTICE lists. Boost asks for none in compiled code.
set(linked ${SKBUILD_METADATA_DIR}/licenses/linked)
foreach(package libcli11 libcsv libfmt liblz4 libncurses libsqlite3 libtomlplusplus liburing libxxhash libyajl nlohmann-json3 zlib1g)
  file(REAL_PATH /usr/share/doc/${package}-dev/copyright notice)
  install(FILES ${notice} DESTINATION ${linked} RENAME ${package} OPTIONAL)
endforeach()
install(FILES /usr/share/common-licenses/LGPL-2.1 DESTINATION ${linked} OPTIONAL)

file(GLOB notice ${NB_DIR}-*.dist-info/licenses/LICENSE)
install(FILES ${notice} DESTINATION ${linked} RENAME nanobind)

# This one's notice is only in the comment that opens its header.
file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
string(FIND "${header}" "#ifndef" notice_bytes)
string(SUBSTRING "${header}" 0 ${notice_bytes} notice)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map "${notice}")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION ${linked})
