// Kernels for maps whose reduces are shared out among a team of threads.
#pragma once

#include "backend/cuda/map_parts.h"

// A team takes a row. What one pass over it computes for a later one stays in registers, so that a
// norm or a softmax reads its input once.
tn_kernel tn_row_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows);

// As tn_row_kernel, for upright rows. Neighbouring threads are in neighbouring teams.
tn_kernel tn_upright_kernel(const tn_map_site *site, const tn_step *step);

// For reduces that run down columns, as a pool of channels-last data does. A team takes a vector of
// columns.
tn_kernel tn_column_kernel(const tn_map_site *site, const tn_step *step, const tn_rows *rows,
                           tn_exprs reduces);
