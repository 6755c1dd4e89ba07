add_library(fuzz_libfuzzer OBJECT EXCLUDE_FROM_ALL libfuzzer.cpp)
add_library(fuzz_replay OBJECT EXCLUDE_FROM_ALL replay.cpp)

add_library(fuzz_world STATIC rogues.cpp world.cpp)
target_link_libraries(fuzz_world PUBLIC agentgpu_channel agentgpu_core test_disk)

# fuzz_target(NAME LIBRARY...) builds NAME.cpp. Its test also replays the files in findings/NAME/.
function(fuzz_target name)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  if(AGENTGPU_FUZZ)
    target_link_libraries(fuzz_${name} PRIVATE fuzz_libfuzzer -fsanitize=fuzzer)
    return()
  endif()
  target_link_libraries(fuzz_${name} PRIVATE fuzz_replay)
  file(GLOB findings CONFIGURE_DEPENDS findings/${name}/*)
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${findings})
  set_tests_properties(fuzz_${name} PROPERTIES TIMEOUT 600)
endfunction()

fuzz_target(compiler agentgpu_local)
fuzz_target(rings fuzz_world)
fuzz_target(journal fuzz_world)
fuzz_target(socket agentgpu agentgpu_daemon)
