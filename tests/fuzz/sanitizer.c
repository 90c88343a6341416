// The sanitizers' settings. $ASAN_OPTIONS and $UBSAN_OPTIONS override them.
// NOLINTBEGIN(bugprone-reserved-identifier)
__attribute__((visibility("default"))) const char *__asan_default_options(void);
__attribute__((visibility("default"))) const char *__ubsan_default_options(void);

// A few bytes may fairly ask for gigabytes. Such a request fails here, as on a small machine, and
// the target goes on to test that failure. tests/conftest.py explains the last setting.
const char *__asan_default_options(void) {
    return "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=16:"
           "malloc_context_size=8:intercept_tls_get_addr=0";
}

const char *__ubsan_default_options(void) {
    return "halt_on_error=1:print_stacktrace=1";
}
// NOLINTEND(bugprone-reserved-identifier)
