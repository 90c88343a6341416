// An account of what the library holds, and a way to refuse it more.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct holdings {
    int64_t blocks, bytes; // from malloc and its kin
    int64_t mappings, descriptors;
    int64_t driver_objects; // allocations, streams, events, graphs and modules
} holdings;

holdings count_holdings(void);

// Lets `granted` requests through and refuses the next, and with `lasting` all later ones too. With
// `fine`, each request to an arena counts, since any of them may be the one that needs a block.
void refuse_after(int64_t granted, bool lasting, bool fine);
bool has_refused(void);
void stop_refusing(void);

// Says on standard error where the first refused request came from, if there was one.
void print_refusal(void);

// For driver.c.
bool refuses(void);
void count_driver_objects(int change);
