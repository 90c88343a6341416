// What an engine's kernels and tuning choices were made with, and telling its user when that
// differs.
#pragma once

#include "backend/backend.h"
#include "runtime/engine_file.h"

// Notes Tenon's version and the device in the store. A back end notes its own libraries.
void tn_note_provenance(const tn_device *device);

// For a device that has just compiled the engine in `file`: logs how its notes differ from the
// file's. That is a warning if some of the file's blobs did not serve.
void tn_report_changes(const tn_device *device, const tn_engine_file *file);
