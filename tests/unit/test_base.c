// Errors, arenas, text, tables, the hash and files.
#include "checks.h"

#include "base/hash.h"
#include "base/table.h"

static void raise_inner(void *argument) {
    tn_raise(TN_UNSUPPORTED, "inner %d", *(int *)argument);
}

static void raise_outer(void *argument) {
    tn_status status = tn_protect(raise_inner, argument);
    tn_error_note("while %s", "nested");
    tn_raise(status, "outer: %s", tn_last_error());
}

TEST(errors_gain_context_on_the_way_up) {
    assert_int_equal(tn_protect(raise_outer, &(int){7}), TN_UNSUPPORTED);
    assert_string_equal(tn_last_error(), "outer: inner 7\n  while nested");
}

TEST(an_overlong_message_is_cut_visibly) {
    tn_error(TN_UNSUPPORTED, "operators");
    for (int i = 0; i < 5000; i++) tn_error_note("Operator%d", i);
    assert_message("\n  Operator900\n");
    assert_string_equal(tn_last_error() + strlen(tn_last_error()) - 3, "...");
}

typedef struct sized {
    size_t size;
    int64_t first, second;
} sized;

static sized ours;

static void read_sized(void *theirs) {
    tn_read_sized(&ours, sizeof(ours), theirs, "sized");
}

TEST(sized_structs_may_be_older_or_newer) {
    assert_ok(tn_protect(read_sized, (int64_t[]){16, 5}));
    assert_true(ours.size == sizeof(ours) && ours.first == 5 && ours.second == 0);
    assert_ok(tn_protect(read_sized, (int64_t[]){32, 1, 2, 0}));
    assert_int_equal(ours.second, 2);
    assert_ok(tn_protect(read_sized, NULL));
    assert_int_equal(ours.first, 0);
    assert_fails(tn_protect(read_sized, (int64_t[]){32, 1, 2, 3}), TN_INVALID_ARGUMENT,
                 "sets a field");
    assert_fails(tn_protect(read_sized, (int64_t[]){0}), TN_INVALID_ARGUMENT,
                 "size field of sized");
}

static bool stop(void *user, const char *phase, int64_t done, int64_t total) {
    (void)user, (void)phase;
    return done < total;
}

static void report_progress(void *done) {
    tn_progress(&(tn_hooks){.progress = stop}, "tuning", *(int *)done, 2);
}

TEST(a_progress_hook_cancels) {
    assert_ok(tn_protect(report_progress, &(int){1}));
    assert_fails(tn_protect(report_progress, &(int){2}), TN_CANCELLED, "tuning");
}

TEST(allocations_are_zeroed_aligned_and_apart) {
    for (size_t size = 0; size < 1000000; size += size / 4 + 1) {
        uint8_t *bytes = TN_NEW(&scratch, uint8_t, size), seen = 0;
        assert_int_equal((uintptr_t)bytes % 16, 0);
        for (size_t i = 0; i < size; i++) seen |= bytes[i];
        assert_int_equal(seen, 0);
        memset(bytes, 0xff, size);
    }
}

static void double_it(void *number) {
    *(int *)number *= 2;
}

static void add_one(void *number) {
    *(int *)number += 1;
}

static void defer_then_overflow(tn_arena *arena, void *number) {
    tn_defer(arena, double_it, number);
    tn_defer(arena, add_one, number);
    tn_allocate(arena, SIZE_MAX / 2, 4);
}

TEST(cleanups_run_last_first_after_a_raise) {
    int number = 3;
    assert_fails(tn_with_arena(defer_then_overflow, &number), TN_OUT_OF_MEMORY,
                 "out of host memory");
    assert_int_equal(number, 8);
}

TEST(vectors_and_text_grow) {
    TN_VECTOR(int) numbers = {0};
    for (int i = 0; i < 1000; i++) TN_PUSH(&scratch, numbers, i);
    for (int i = 0; i < 1000; i++) assert_int_equal(numbers.items[i], i);

    tn_text text = {.arena = &scratch};
    assert_string_equal(tn_text_string(&text), "");
    tn_append(&text, "ab", 2);
    for (int i = 0; i < 10; i++) tn_print(&text, "%s", text.bytes);
    assert_int_equal(text.length, 2048);
    assert_int_equal(strspn(text.bytes, "ab"), 2048);
    assert_string_equal(tn_format(&scratch, "%s", ""), "");
    assert_string_equal(tn_format_shape(&scratch, 3, (int64_t[]){2, -1, 768}), "[2, -1, 768]");
    assert_string_equal(tn_format_shape(&scratch, 0, NULL), "[]");
}

TEST(tables_keep_every_key) {
    static char values[3000];
    tn_table table = {.arena = &scratch};
    assert_null(tn_name_get(&table, ""));
    for (int i = 0; i < TN_COUNT(values); i++)
        tn_name_set(&table, tn_format(&scratch, "%d", i), &values[i]);
    for (int i = 0; i < TN_COUNT(values); i++)
        assert_ptr_equal(tn_name_get(&table, tn_format(&scratch, "%d", i)), &values[i]);
    tn_name_set(&table, "7", values);
    tn_name_set(&table, "", &values[1]);
    tn_pointer_set(&table, NULL, &values[2]);
    assert_ptr_equal(tn_name_get(&table, "7"), values);
    assert_ptr_equal(tn_name_get(&table, ""), &values[1]);
    assert_ptr_equal(tn_pointer_get(&table, NULL), &values[2]);
    assert_null(tn_name_get(&table, "3000"));
    assert_int_equal(table.count, 3002);
}

// The values come from the definition in docs/engine-format.md.
TEST(the_hash_never_changes) {
    static const struct {
        size_t size;
        tn_hash hash;
    } known[] = {
        {0, {0xae9ce4fee0e6874b, 0xa00767247c59680f}},
        {1, {0x01e75cdccef08621, 0x22f1272a890ce680}},
        {63, {0x01d82ba291c6c05e, 0x1ce728e7ac70814a}},
        {64, {0x69f2a3cf3dc19ce4, 0x4d0a58d4ff3c8ff4}},
        {200, {0x20dab362e2ce450a, 0xb2d57cae57e8c0aa}},
    };
    uint8_t bytes[200];
    for (int i = 0; i < TN_COUNT(bytes); i++) bytes[i] = (uint8_t)i;
    for (int i = 0; i < TN_COUNT(known); i++)
        assert_true(
            tn_hash_equal(tn_hash_bytes((tn_hash){1, 2}, bytes, known[i].size), known[i].hash));
}

TEST(every_bit_stirs_the_whole_hash) {
    uint8_t bytes[160] = {0};
    tn_hash plain = tn_hash_bytes((tn_hash){0}, bytes, sizeof(bytes));
    for (int bit = 0; bit < 8 * TN_COUNT(bytes); bit++) {
        bytes[bit / 8] = (uint8_t)(1 << bit % 8);
        tn_hash changed = tn_hash_bytes((tn_hash){0}, bytes, sizeof(bytes));
        bytes[bit / 8] = 0;
        assert_in_range(__builtin_popcountll(plain.low ^ changed.low), 12, 52);
        assert_in_range(__builtin_popcountll(plain.high ^ changed.high), 12, 52);
    }
}

static void map(tn_arena *arena, void *path) {
    tn_map_file(arena, path);
}

static void write_new(tn_arena *arena, void *path) {
    tn_output_file *file = tn_create_file(arena, path);
    tn_write_file(file, "new", 3);
    tn_commit_file(file, true);
}

static void write_and_give_up(tn_arena *arena, void *path) {
    tn_write_file(tn_create_file(arena, path), "half", 4);
}

TEST(file_errors_name_the_path) {
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_fails(tn_with_arena(map, "absent"), TN_IO_ERROR, "cannot open absent");
    assert_fails(tn_with_arena(map, "."), TN_IO_ERROR, "a folder");
    assert_fails(tn_with_arena(map, "pipe"), TN_IO_ERROR, "not a regular file");
    assert_fails(tn_with_arena(write_new, "absent/file"), TN_IO_ERROR, "cannot write absent/file");
    assert_fails(tn_with_arena(write_new, "."), TN_IO_ERROR, "cannot write .");
}

TEST(output_files_are_atomic) {
    write_bytes("file", text_bytes("old"));
    assert_int_equal(chmod("file", 0640) | symlink("file", "link"), 0);
    tn_bytes old = tn_map_file(&scratch, "file");
    assert_ok(tn_with_arena(write_and_give_up, "file"));
    assert_same_bytes(tn_map_file(&scratch, "file"), text_bytes("old"));

    assert_ok(tn_with_arena(write_new, "link"));
    assert_same_bytes(tn_map_file(&scratch, "file"), text_bytes("new"));
    assert_same_bytes(old, text_bytes("old"));
    assert_int_equal(count_files("."), 2);
    struct stat status;
    assert_int_equal(stat("file", &status), 0);
    assert_int_equal(status.st_mode & 0777, 0640);
}

TEST(evicted_pages_come_back) {
    tn_bytes written = text_bytes(tn_format(&scratch, "%300000d", 1));
    write_bytes("file", written);
    tn_bytes mapped = tn_map_file(&scratch, "file");
    tn_evict_mapped(mapped.data + 5, mapped.size - 5);
    assert_same_bytes(mapped, written);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(errors_gain_context_on_the_way_up),
        RUN(an_overlong_message_is_cut_visibly),
        RUN(sized_structs_may_be_older_or_newer),
        RUN(a_progress_hook_cancels),
        RUN(allocations_are_zeroed_aligned_and_apart),
        RUN(cleanups_run_last_first_after_a_raise),
        RUN(vectors_and_text_grow),
        RUN(tables_keep_every_key),
        RUN(the_hash_never_changes),
        RUN(every_bit_stirs_the_whole_hash),
        RUN(file_errors_name_the_path),
        RUN(output_files_are_atomic),
        RUN(evicted_pages_come_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
