include_directories(${PROJECT_SOURCE_DIR}/xla_ffi)

if(TARGET cuda_kernels)
  add_executable(plans_test plans_test.cc early_reader.cu short_rows_test.cc soft_cap_check.cu)
  target_link_libraries(plans_test PRIVATE cuda_kernels cpu_kernels)
endif()

add_executable(cpu_test cpu_test.cc)
target_link_libraries(cpu_test PRIVATE cpu_kernels)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz_row fuzz_row.cc)
  target_link_libraries(fuzz_row PRIVATE cpu_kernels -fsanitize=fuzzer)
endif()
