// Tells AddressSanitizer, if it is there, which bytes may be touched.
#pragma once

#ifdef TWIN_SANITIZE
#include <sanitizer/asan_interface.h>
#define twin_allow(start, bytes) __asan_unpoison_memory_region(start, bytes)
#define twin_forbid(start, bytes) __asan_poison_memory_region(start, bytes)
#else
#define twin_allow(start, bytes) ((void)0)
#define twin_forbid(start, bytes) ((void)0)
#endif
