// The leak check must work wherever a loaded library's thread-local block lies. It does only with
// the setting that conftest.py gives the sanitizers.
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dlfcn.h>
#include <pthread.h>

enum { PAGE = 4096, MISREAD_OFFSET = 16, TRIES = 20000 };

typedef struct {
    void *library;
    int (*use_thread_local)(void **context), (*has_leaks)(void);
    bool landed, leaks;
} trial;

static void *check_if_landed(void *argument) {
    trial *t = argument;
    void *context, *block = NULL;
    t->use_thread_local(&context);
    dlinfo(t->library, RTLD_DI_TLS_DATA, &block);
    t->landed = (uintptr_t)block % PAGE == MISREAD_OFFSET;
    if (t->landed) t->leaks = t->has_leaks();
    return NULL;
}

static void test_a_thread_local_block_near_a_page_s_start(void **state) {
    (void)state;
    trial t = {0};
    *(void **)&t.has_leaks = dlsym(RTLD_DEFAULT, "__lsan_do_recoverable_leak_check");
    if (!t.has_leaks) skip();
    t.library = dlopen(TENON_BUILD_FOLDER "/libtenon_twin.so", RTLD_NOW);
    assert_non_null(t.library);
    *(void **)&t.use_thread_local = dlsym(t.library, "cuCtxPopCurrent_v2");
    assert_non_null(t.use_thread_local);
    for (int i = 0; i < TRIES && !t.landed; i++) {
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, check_if_landed, &t), 0);
        assert_int_equal(pthread_join(thread, NULL), 0);
    }
    if (!t.landed) skip(); // this loader does not put such blocks on the heap
    assert_false(t.leaks);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_thread_local_block_near_a_page_s_start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
