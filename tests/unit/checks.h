// cmocka, and what tests of code that raises or touches files need besides.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

// Released after each test.
static tn_arena scratch;

#define assert_message(text)                                                                       \
    do {                                                                                           \
        if (!strstr(tn_last_error(), text))                                                        \
            fail_msg("expected \"%s\" in \"%s\"", text, tn_last_error());                          \
    } while (0)

#define assert_fails(call, status, text)                                                           \
    do {                                                                                           \
        tn_status returned = (call);                                                               \
        assert_int_not_equal(returned, TN_OK);                                                     \
        assert_message(text);                                                                      \
        assert_int_equal(returned, status);                                                        \
    } while (0)

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != TN_OK) fail_msg("%s", tn_last_error());                                      \
    } while (0)

// Each test runs in an empty folder of its own.
static inline int enter_folder(void **state) {
    const char *parent = getenv("TMPDIR");
    char *folder = tn_format(&scratch, "%s/tenon-test-XXXXXX", parent ? parent : "/tmp");
    *state = mkdtemp(folder);
    return *state ? chdir(folder) : -1;
}

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static inline int leave_folder(void **state) {
    int failed = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    tn_arena_release(&scratch);
    return failed;
}

#define TEST(name) static void name(void **state __attribute__((unused)))
#define RUN(name) cmocka_unit_test_setup_teardown(name, enter_folder, leave_folder)

static inline tn_bytes text_bytes(const char *text) {
    return (tn_bytes){(const uint8_t *)text, strlen(text)};
}

static inline void write_bytes(const char *path, tn_bytes bytes) {
    unlink(path); // it may be mapped
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes.data, 1, bytes.size, file), bytes.size);
    assert_int_equal(fclose(file), 0);
}

static inline void assert_same_bytes(tn_bytes found, tn_bytes expected) {
    assert_non_null(found.data);
    assert_int_equal(found.size, expected.size);
    assert_memory_equal(found.data, expected.data, expected.size);
}

static inline int count_files(const char *path) {
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, NULL);
    assert_true(count >= 2);
    for (int i = 0; i < count; i++) free(entries[i]);
    free((void *)entries);
    return count - 2;
}
