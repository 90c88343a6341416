// Random choices for mutations and inputs, which favour the values that break things.
#pragma once

#include "base/types.h"

void seed_choices(unsigned seed);

int below(int count);
bool one_in(int count);

// Values to take the place of `old`.
int64_t other_integer(int64_t old);
int64_t other_size(int64_t old); // never negative
double other_real(double old);
tn_type some_type(void);

#define PICK(vector) (&(vector).items[below((vector).count)])
