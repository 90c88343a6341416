// The store and its disk cache.
#include "checks.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "base/disk_cache.h"
#include "base/threads.h"

static tn_hash key(uint64_t number) {
    return (tn_hash){number, 0};
}

static tn_blob blob(uint64_t number, const char *text) {
    return (tn_blob){TN_BLOB_TUNING, key(number), text_bytes(text)};
}

static const char *file_of(int number) {
    return tn_format(&scratch, "cache/blobs/%032x.1", (unsigned)number);
}

static tn_bytes get_afresh(uint64_t number) {
    return tn_store_get(tn_store_create(&scratch, "cache"), TN_BLOB_TUNING, key(number));
}

static const char *listed(tn_store *store) {
    tn_text text = {.arena = &scratch};
    tn_blob next;
    for (size_t cursor = 0; tn_store_next(store, &cursor, &next);)
        tn_append(&text, next.bytes.data, next.bytes.size);
    return tn_text_string(&text);
}

TEST(a_store_lists_what_was_used_in_order) {
    tn_store *store = tn_store_create(&scratch, "");
    tn_bytes first = tn_store_put(store, blob(1, "a"));
    tn_store_put(store, blob(2, "b"));
    assert_true(tn_store_adopt(store, blob(3, "c")));
    assert_null(tn_store_get(store, TN_BLOB_HOST_CODE, key(1)).data);
    tn_store_forget(store, TN_BLOB_TUNING, key(2));
    assert_string_equal(listed(store), "ac");
    assert_same_bytes(tn_store_get(store, TN_BLOB_TUNING, key(2)), text_bytes("b"));
    tn_store_put(store, blob(1, "A"));
    assert_string_equal(listed(store), "Abc");
    assert_same_bytes(first, text_bytes("a"));
    assert_int_equal(count_files("."), 0);
}

TEST(only_what_is_put_reaches_the_private_disk_cache) {
    tn_store *store = tn_store_create(&scratch, "cache");
    tn_store_put(store, blob(1, "kept"));
    tn_store_put(store, blob(2, ""));
    tn_store_adopt(store, blob(3, "foreign"));
    assert_same_bytes(get_afresh(1), text_bytes("kept"));
    assert_same_bytes(get_afresh(2), text_bytes(""));
    assert_null(get_afresh(3).data);
    struct stat status;
    assert_int_equal(stat("cache/blobs", &status), 0);
    assert_int_equal(status.st_mode & 0777, 0700);
    assert_int_equal(chmod("cache/blobs", 0777), 0);
    assert_null(get_afresh(1).data);
}

TEST(the_default_folder_follows_the_environment) {
    static const char *const places[][2] = {{"HOME", ".cache/tenon/blobs"},
                                            {"XDG_CACHE_HOME", "tenon/blobs"},
                                            {"TENON_CACHE", "blobs"}};
    unsetenv("XDG_CACHE_HOME");
    unsetenv("TENON_CACHE");
    for (int i = 0; i < TN_COUNT(places); i++) {
        setenv(places[i][0], *state, true);
        tn_store_put(tn_store_create(&scratch, NULL), blob(1, "a"));
        assert_int_equal(count_files(places[i][1]), 1);
    }
}

TEST(a_damaged_or_impossible_cache_only_misses) {
    tn_store_put(tn_store_create(&scratch, "cache"), blob(1, "kept"));
    tn_bytes whole = tn_map_file(&scratch, file_of(1));
    write_bytes(file_of(2), whole);
    assert_null(get_afresh(2).data);
    for (size_t size = 0; size < whole.size; size++) {
        write_bytes(file_of(1), (tn_bytes){whole.data, size});
        assert_null(get_afresh(1).data);
    }
    write_bytes("file", whole);
    assert_same_bytes(tn_store_put(tn_store_create(&scratch, "file/cache"), blob(1, "a")),
                      text_bytes("a"));
}

TEST(trimming_drops_what_was_used_longest_ago) {
    tn_disk_cache cache = tn_disk_cache_open("cache");
    write_bytes("cache/blobs/notes", text_bytes("not Tenon's"));
    for (int i = 0; i < 10; i++) {
        tn_disk_cache_write(&cache, blob((uint64_t)i, "a"));
        const struct timespec times[2] = {{.tv_sec = 1000 + i}, {.tv_sec = 1000 + i}};
        assert_int_equal(utimensat(AT_FDCWD, file_of(i), times, 0), 0);
    }
    assert_non_null(get_afresh(0).data);
    cache.limit = UINT64_C(8) * 4096;
    tn_disk_cache_trim(&cache);
    for (int i = 0; i < 10; i++) assert_int_equal(access(file_of(i), F_OK) == 0, i == 0 || i >= 5);

    for (uint64_t i = 10; i < 100; i++) tn_disk_cache_write(&cache, blob(i, "a"));
    assert_in_range(count_files("cache/blobs"), 2, 9);
    assert_int_equal(access("cache/blobs/notes", F_OK), 0);
    tn_disk_cache_close(&cache);
}

typedef struct contest {
    tn_store *stores[2];
    atomic_int wrong;
} contest;

static void put_and_get(void *argument, int64_t index, int worker) {
    contest *shared = argument;
    tn_store *store = shared->stores[worker % 2];
    uint64_t number = (uint64_t)index / 8;
    char text[32];
    (void)snprintf(text, sizeof(text), "blob %d", (int)number);
    tn_bytes found = tn_store_get(store, TN_BLOB_TUNING, key(number));
    if (!found.data || index % 3 == 0) found = tn_store_put(store, blob(number, text));
    if (found.size != strlen(text) || memcmp(found.data, text, found.size) != 0) shared->wrong++;
}

TEST(threads_and_stores_share_one_cache) {
    contest shared = {
        .stores = {tn_store_create(&scratch, "cache"), tn_store_create(&scratch, "cache")}};
    tn_parallel(tn_pool_create(&scratch, 4), 800, put_and_get, &shared);
    assert_int_equal(shared.wrong, 0);
    assert_int_equal(count_files("cache/blobs"), 100);
}

// Each writes, reads and trims at once. Whatever it reads must be whole.
static int churn(int process) {
    enum { KEYS = 40, MOST_BYTES = 3 * 4096 };
    static uint8_t bytes[MOST_BYTES];
    tn_disk_cache cache = tn_disk_cache_open("cache");
    cache.limit = UINT64_C(64) * 4096;
    int hits = 0;
    for (int i = 0; i < 300; i++) {
        uint64_t number = (uint64_t)(i * (process + 1) % KEYS);
        tn_bytes right = {memset(bytes, (int)number, sizeof bytes), MOST_BYTES - 200 * number};
        tn_disk_cache_write(&cache, (tn_blob){TN_BLOB_TUNING, key(number), right});
        tn_bytes found = tn_disk_cache_read(&cache, TN_BLOB_TUNING, key(number));
        if (!found.data) continue;
        bool whole = found.size == right.size && memcmp(found.data, bytes, found.size) == 0;
        free((void *)found.data);
        if (!whole) return 1;
        hits++;
    }
    return hits == 0;
}

TEST(processes_share_one_cache) {
    enum { PROCESSES = 4 };
    pid_t children[PROCESSES];
    for (int i = 0; i < PROCESSES; i++)
        if (!(children[i] = fork())) _exit(churn(i));
    for (int i = 0; i < PROCESSES; i++) {
        int status = -1;
        assert_int_equal(waitpid(children[i], &status, 0), children[i]);
        assert_int_equal(status, 0);
    }
    assert_in_range(count_files("cache/blobs"), 1, 39);
}

TEST(what_a_crash_left_does_not_stop_a_write) {
    tn_store *store = tn_store_create(&scratch, "cache");
    // This runs first, while the process's own count of files is still low.
    for (int serial = 0; serial < 10; serial++)
        write_bytes(tn_format(&scratch, "%s.%d-%d", file_of(1), (int)getpid(), serial),
                    text_bytes("half"));
    tn_store_put(store, blob(1, "kept"));
    assert_same_bytes(get_afresh(1), text_bytes("kept"));
}

// Permissions do not bind root, which becomes another user for this.
TEST(a_read_only_cache_is_read_and_another_user_s_is_not) {
    enum { NOBODY = 65534 };
    uid_t self = geteuid();
    tn_store_put(tn_store_create(&scratch, "cache"), blob(1, "kept"));
    if (self == 0) {
        if (chown("cache/blobs", NOBODY, 0) != 0) skip();
        assert_null(get_afresh(1).data);
        assert_int_equal(chown(file_of(1), NOBODY, 0) | chmod(".", 0755) | chmod("cache", 0755), 0);
        assert_int_equal(seteuid(NOBODY), 0);
    }
    int locked = chmod("cache/blobs", 0500);
    tn_bytes old = get_afresh(1);
    tn_bytes added = tn_store_put(tn_store_create(&scratch, "cache"), blob(2, "new"));
    assert_int_equal(locked | chmod("cache/blobs", 0700) | seteuid(self), 0);
    assert_same_bytes(old, text_bytes("kept"));
    assert_same_bytes(added, text_bytes("new"));
    assert_int_equal(count_files("cache/blobs"), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(what_a_crash_left_does_not_stop_a_write),
        RUN(a_store_lists_what_was_used_in_order),
        RUN(only_what_is_put_reaches_the_private_disk_cache),
        RUN(the_default_folder_follows_the_environment),
        RUN(a_damaged_or_impossible_cache_only_misses),
        RUN(trimming_drops_what_was_used_longest_ago),
        RUN(threads_and_stores_share_one_cache),
        RUN(processes_share_one_cache),
        RUN(a_read_only_cache_is_read_and_another_user_s_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
