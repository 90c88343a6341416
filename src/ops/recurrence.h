// What a loop does with a value that it carries, read from the value's parameter and from `next`,
// its successor. Each answer that holds an expression of the loop's block may still read the
// parameter by some other way: the caller checks that.
#pragma once

#include "ir/region.h"

// What each iteration adds to an integer, if that is always the same. Else NULL.
tn_dim tn_counter_step(const tn_node *loop, tn_value *parameter, tn_value *next);

// How many iterations run, if the first does and `goes_on` is each one's condition for another.
// `limit` may be NULL. The answer may hold loads, and is NULL if only running would tell.
tn_dim tn_trip_count(const tn_node *loop, tn_dim number, tn_expr *goes_on, tn_dim limit);

// If `next` is the parameter and then more along one axis: that part, with `axis` moved first. For
// a list that may gain one element at its end: the element. Else NULL. Made in the current block.
tn_value *tn_appended_part(const tn_node *loop, tn_value *parameter, tn_value *next, int *axis);

// If `next` is the parameter combined with some term: the term, made in the current block.
tn_value *tn_accumulated_term(const tn_node *loop, tn_value *parameter, tn_value *next,
                              tn_op *combine);
