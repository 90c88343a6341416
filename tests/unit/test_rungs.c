// Which of the sizes that a GPU step was timed at serves a run.
#include "checks.h"

#include "backend/cuda/sizes.h"

static const tn_rungs rungs = {6, {512, 256, 384, 128, 16, 2048}};

static int served_by(double volume) {
    return (int)rungs.volumes[tn_rung_at(&rungs, volume)];
}

static void a_size_takes_the_next_rung_up_within_twice_its_own(void **state) {
    (void)state;
    assert_int_equal(served_by(128), 128);
    assert_int_equal(served_by(129), 256);
    assert_int_equal(served_by(257), 384);
    assert_int_equal(served_by(1024), 2048);
}

static void any_other_takes_the_nearest(void **state) {
    (void)state;
    assert_int_equal(served_by(1), 16);
    assert_int_equal(served_by(40), 16);
    assert_int_equal(served_by(50), 128);
    assert_int_equal(served_by(600), 512);
    assert_int_equal(served_by(1e9), 2048);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(a_size_takes_the_next_rung_up_within_twice_its_own),
        RUN(any_other_takes_the_nearest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
