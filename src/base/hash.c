// Four independent lanes each take 16 bytes a round, through one wide multiplication. The last
// round is padded with zeros, and then the lanes and the length are stirred together.
// docs/engine-format.md gives the definition.
#include "base/hash.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Tenon needs a little-endian machine");

enum { ROUND_BYTES = 64 };

// The fractional bits of the square roots of 3, 5, 7 and 11.
#define K0 UINT64_C(0xbb67ae8584caa73b)
#define K1 UINT64_C(0x3c6ef372fe94f82b)
#define K2 UINT64_C(0xa54ff53a5f1d36f1)
#define K3 UINT64_C(0x510e527fade682d1)

// Inlined even without optimisation: a debug build checksums whole models too.
#define ALWAYS_INLINE __attribute__((always_inline)) static inline

// The sum outside the product keeps every input alive when a factor happens to be zero.
ALWAYS_INLINE uint64_t mix(uint64_t state, uint64_t first, uint64_t second, uint64_t key) {
    uint64_t left = state ^ first;
    __uint128_t product = (__uint128_t)left * (second ^ key);
    return ((uint64_t)product ^ (uint64_t)(product >> 64)) + (left << 29 | left >> 35) + second;
}

typedef struct lanes {
    uint64_t a, b, c, d;
} lanes;

ALWAYS_INLINE lanes absorb(lanes state, const uint8_t *bytes) {
    uint64_t words[8];
    memcpy(words, bytes, sizeof(words));
    return (lanes){mix(state.a, words[0], words[1], K1), mix(state.b, words[2], words[3], K2),
                   mix(state.c, words[4], words[5], K3), mix(state.d, words[6], words[7], K0)};
}

tn_hash tn_hash_bytes(tn_hash seed, const void *bytes, size_t size) {
    lanes state = {seed.low ^ K0, seed.high ^ K1, seed.low ^ K2, seed.high ^ K3};
    const uint8_t *next = bytes;
    size_t left = size;
    for (; left >= ROUND_BYTES; left -= ROUND_BYTES, next += ROUND_BYTES)
        state = absorb(state, next);
    uint8_t last[ROUND_BYTES] = {0};
    if (left) memcpy(last, next, left);
    state = absorb(state, last);

    uint64_t low = mix(mix(state.a, size, state.b, K0), state.c, state.d, K1);
    uint64_t high = mix(mix(state.d, size, state.c, K2), state.b, state.a, K3);
    return (tn_hash){mix(low, K2, high, K0), mix(high, K3, low, K1)};
}

tn_hash tn_hash_string(tn_hash seed, const char *string) {
    return tn_hash_bytes(seed, string, strlen(string));
}

tn_hash tn_hash_integer(tn_hash seed, int64_t value) {
    return tn_hash_bytes(seed, &value, sizeof(value));
}
