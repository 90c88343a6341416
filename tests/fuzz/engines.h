// What the targets for models and engines share.
#pragma once

#include <tenon/tenon.h>

#include "base/file.h"
#include "target.h"

// Whether a call succeeded. It may refuse, but not with an internal error.
bool passes(tn_status status);

// With one thread and no disk cache. It also renews the allowance for running.
tn_runtime_options start_on(tn_device_kind device);

// Describes the engine, runs it on made-up inputs if it is the reference's, and destroys it. The
// inputs follow from the file that it came from.
void use_engine(tn_engine *engine, tn_bytes file);
