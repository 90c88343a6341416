// The commands, each defined in the file of its name.
#pragma once

#include "../arguments.h"

extern const command build_command, run_command, check_command, bench_command, inspect_command;
extern const command compare_command, reduce_command, sanitize_command, quantize_command;
extern const command refit_command, exec_command, doctor_command;
