add_library(cases STATIC cases.cpp numbers.cpp reference.cpp)
target_link_libraries(cases PUBLIC cpu_kernels)

foreach(name check_cpu check_ulp)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE cases)
endforeach()
