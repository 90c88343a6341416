// Prints the most float32 GFLOP/s that one core reaches in multiply-adds. Build it with
// -O3 -march=native -ffp-contract=fast.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define BYTES 64
#define REGISTER "+v"
#elif defined(__x86_64__)
#define BYTES 32
#define REGISTER "+x"
#else
#define BYTES 16
#define REGISTER "+w"
#endif

typedef float vector __attribute__((vector_size(BYTES)));

enum { CHAINS = BYTES == 32 ? 12 : 24, STEPS = 1000000, TRIALS = 40 };

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double trial(void) {
    double start = processor_seconds();
    vector sums[CHAINS] = {{0}}, factor = sums[0] + 0.5F;
    __asm__ volatile("" : REGISTER(factor));
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) {
            sums[i] = sums[i] * factor + factor;
            __asm__ volatile("" : REGISTER(sums[i]));
        }
    }
    return 2e-9 * STEPS * CHAINS * (BYTES / 4.0) / (processor_seconds() - start);
}

int main(void) {
    double best = 0;
    for (int i = 0; i < TRIALS; i++) {
        double rate = trial();
        if (rate > best) best = rate;
    }
    printf("%.1f\n", best);
    return 0;
}
