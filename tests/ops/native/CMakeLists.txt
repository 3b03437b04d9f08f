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
