// Has ONNX Runtime, where Python can import it, compute the tensors of a model's main graph.
#pragma once

#include "model.h"

// Saves them as an .npz file in `folder`, for the context's inputs, and gives its path.
bool ask_onnxruntime(pool *memory, const model *opened, const char *folder, const char **path);
