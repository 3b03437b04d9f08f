add_library(cases STATIC cases.cpp numbers.cpp reference.cpp)
target_link_libraries(cases PUBLIC cpu_kernels)

foreach(name check_cpu check_ulp)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE cases)
endforeach()

add_executable(check_emulated EXCLUDE_FROM_ALL
  check_emulated.cpp emulation/kernels.cpp emulation/runtime.cpp)
target_include_directories(check_emulated PRIVATE emulation)
target_link_libraries(check_emulated PRIVATE cases)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(check_emulated PRIVATE
  -O1 -g1 -fcf-protection=none -Wno-unknown-pragmas ${sanitizers})
target_link_options(check_emulated PRIVATE ${sanitizers})
# A stray double would be slow on most GPUs.
set_property(SOURCE emulation/kernels.cpp PROPERTY COMPILE_OPTIONS -Werror=double-promotion)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_executable(check_avx512_width EXCLUDE_FROM_ALL
    check_cpu.cpp ${PROJECT_SOURCE_DIR}/ops/cpu/kernels.cpp)
  target_include_directories(check_avx512_width PRIVATE avx512)
  target_compile_definitions(check_avx512_width PRIVATE OS_ENTRY=run_stand_in __AVX512F__ __FMA__)
  target_link_libraries(check_avx512_width PRIVATE cases)
endif()
