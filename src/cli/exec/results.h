// What trtexec shows and saves besides its timings: outputs, inner tensors and steps.
#pragma once

#include "../model.h"
#include "options.h"

// Each takes a context whose inputs are bound, and runs it if its flags ask for anything.
bool report_outputs(const exec_options *options, const model *opened);
bool report_steps(const exec_options *options, const model *opened);
bool save_inner_tensors(const exec_options *options, const model *opened);
bool check_reference_outputs(const exec_options *options, const model *opened, bool *differ);

// Such as "1x3x224x224".
void print_dimensions(FILE *stream, const tn_tensor *tensor);
