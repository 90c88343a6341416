// Tenon: an ONNX compiler and runtime for NVIDIA GPUs and CPUs.
//
// A network is a model as ONNX describes it. An engine is a network compiled for one device. A
// context holds one caller's bindings and memory, and runs the engine.
//
// Errors   Every function that can fail returns a tn_status, and leaves the cause in
//          tn_last_error(). The library never aborts, exits or prints.
// Threads  An engine may be shared by any number of threads. A network under construction, and a
//          context, belong to one thread at a time (tn_context_cancel aside).
// Growth   A struct that starts with `size` may gain fields. Zero it, set `size` to its sizeof, and
//          fill in what you need: zero always means the default, as does a NULL options pointer.
// Lifetime Handles may be destroyed in any order: an engine keeps its network alive, and a context
//          its engine. Destroying NULL does nothing.
#ifndef TENON_TENON_H
#define TENON_TENON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TN_API __attribute__((visibility("default")))

#define TN_VERSION "0.1.0"

// The version of the library in use, which may be later than TN_VERSION.
TN_API const char *tn_version(void);

// ---- Errors ----

typedef enum tn_status {
    TN_OK = 0,
    TN_INVALID_ARGUMENT = 1, // a bad call, option or input tensor
    TN_INVALID_MODEL = 2,    // a damaged file, or a network that breaks ONNX's rules
    TN_UNSUPPORTED = 3,      // a valid network that is past one of Tenon's limits
    TN_IO_ERROR = 4,
    TN_OUT_OF_MEMORY = 5,
    TN_UNAVAILABLE = 6,  // a device, library or compiler that is needed is not there
    TN_DEVICE_ERROR = 7, // the driver or one of NVIDIA's libraries failed
    TN_CANCELLED = 8,
    TN_INTERNAL = 9, // a fault in Tenon
} tn_status;

// What went wrong in this thread's last failed call, where, and what to do about it. It may span
// several lines, and is valid until the thread's next call into Tenon.
TN_API const char *tn_last_error(void);

// ---- Tensors ----

// The values are ONNX's TensorProto.DataType.
typedef enum tn_type {
    TN_UNDEFINED = 0,
    TN_FLOAT32 = 1,
    TN_UINT8 = 2,
    TN_INT8 = 3,
    TN_UINT16 = 4,
    TN_INT16 = 5,
    TN_INT32 = 6,
    TN_INT64 = 7,
    TN_STRING = 8,
    TN_BOOL = 9,
    TN_FLOAT16 = 10,
    TN_FLOAT64 = 11,
    TN_UINT32 = 12,
    TN_UINT64 = 13,
    TN_COMPLEX64 = 14,
    TN_COMPLEX128 = 15,
    TN_BFLOAT16 = 16,
    TN_FLOAT8_E4M3FN = 17,
    TN_FLOAT8_E4M3FNUZ = 18,
    TN_FLOAT8_E5M2 = 19,
    TN_FLOAT8_E5M2FNUZ = 20,
    TN_UINT4 = 21,
    TN_INT4 = 22,
    TN_FLOAT4_E2M1 = 23,
    TN_FLOAT8_E8M0 = 24,
    TN_UINT2 = 25,
    TN_INT2 = 26,
    TN_FLOAT6_E2M3 = 27,
    TN_FLOAT6_E3M2 = 28,
} tn_type;

// A name such as "float32"; "undefined" for anything that is no type.
TN_API const char *tn_type_name(tn_type type);

// The bytes that `count` elements take.
TN_API size_t tn_type_bytes(tn_type type, int64_t count);

// Converts host elements between numeric types, rounding to nearest even. Fails, naming the first
// element, if a value does not fit the new type.
TN_API tn_status tn_convert(tn_type from, const void *source, tn_type to, void *target,
                            int64_t count);

// One element of a TN_STRING tensor. The bytes need no terminator.
typedef struct tn_string {
    const char *bytes;
    size_t length;
} tn_string;

typedef enum tn_memory { TN_HOST_MEMORY = 0, TN_DEVICE_MEMORY = 1 } tn_memory;

// A view of dense, row-major, little-endian elements. Types narrower than a byte are packed, first
// element in the lowest bits. Strings are always in host memory.
typedef struct tn_tensor {
    tn_type type;
    int rank;
    const int64_t *shape;
    void *data;
    tn_memory memory;
} tn_tensor;

typedef struct tn_named_tensor {
    const char *name;
    tn_tensor tensor;
} tn_named_tensor;

typedef enum tn_kind {
    TN_TENSOR = 0,
    TN_SEQUENCE = 1,
    TN_OPTIONAL_TENSOR = 2,
    TN_OPTIONAL_SEQUENCE = 3,
} tn_kind;

// The length of the list of tensors that an empty optional holds.
#define TN_ABSENT (-1)

// The contents of one of ONNX's .pb data files.
typedef struct tn_proto {
    const char *name;
    int count; // 1 for a tensor, a sequence's length, or TN_ABSENT
    const tn_tensor *tensors;
} tn_proto;

// Parses a TensorProto, SequenceProto or OptionalProto, as `kind` says. The bytes are copied.
TN_API tn_status tn_proto_parse(const void *bytes, size_t size, tn_kind kind, tn_proto **proto);
TN_API void tn_proto_destroy(tn_proto *proto);

// An input or output, as the model declares it.
typedef struct tn_port {
    size_t size;
    const char *name;
    tn_kind kind;
    tn_type type;
    int rank;                      // -1 if the model does not say
    const int64_t *shape;          // -1 where a dimension varies
    const char *const *axis_names; // "" where a dimension has no name; may be NULL
} tn_port;

// ---- Networks ----

typedef struct tn_network tn_network;

// Maps an ONNX file and its external data, which must stay unchanged while the network lives.
TN_API tn_status tn_network_load(const char *path, tn_network **network);

// Parses a model from memory, copying it. External data is looked for in `folder`, if not NULL.
TN_API tn_status tn_network_parse(const void *bytes, size_t size, const char *folder,
                                  tn_network **network);

// Writes an ONNX file, atomically. Past 2 GB, the weights go to `path` with ".data" appended.
TN_API tn_status tn_network_save(const tn_network *network, const char *path);

TN_API void tn_network_destroy(tn_network *network);

// One of the network's inputs, for as long as it lives unchanged. NULL past the last.
TN_API const tn_port *tn_network_input(const tn_network *network, int index);

// One of the main graph's initializers, at any alignment, for as long as the network lives. False
// past the last.
TN_API bool tn_network_weight(const tn_network *network, int index, tn_named_tensor *weight);

// The path of one of the files that the network's external data was read from, for as long as the
// network lives. NULL past the last.
TN_API const char *tn_network_data_file(const tn_network *network, int index);

// Freezes the network and checks its operators as building would, compiling nothing. It reports
// each output in order (`report` may be NULL), with the type and the dimensions that follow from
// the inputs' declared ones; or as declared, if that takes a run. A port is valid during its call.
TN_API tn_status tn_network_infer(tn_network *network,
                                  void (*report)(void *user, const tn_port *output), void *user);

typedef enum tn_attribute_kind {
    TN_ATTRIBUTE_FLOAT = 1,   // values: const float *
    TN_ATTRIBUTE_INT = 2,     // const int64_t *
    TN_ATTRIBUTE_STRING = 3,  // const tn_string *
    TN_ATTRIBUTE_TENSOR = 4,  // const tn_tensor *
    TN_ATTRIBUTE_GRAPH = 5,   // const tn_network *, made by calls; it may read outer names
    TN_ATTRIBUTE_FLOATS = 6,  // `count` floats
    TN_ATTRIBUTE_INTS = 7,    // `count` int64_t
    TN_ATTRIBUTE_STRINGS = 8, // `count` tn_string
} tn_attribute_kind;

typedef struct tn_attribute {
    const char *name;
    tn_attribute_kind kind;
    int count;
    const void *values;
} tn_attribute;

// One ONNX node. An input or output named "" is left out.
typedef struct tn_operation {
    size_t size;
    const char *type;   // such as "Conv"
    const char *domain; // NULL for ONNX's own
    const char *name;   // optional
    const char *const *inputs;
    int input_count;
    const char *const *outputs;
    int output_count;
    const tn_attribute *attributes;
    int attribute_count;
} tn_operation;

// Builds a network through calls, which copy all they are given. Building an engine freezes it.
TN_API tn_status tn_network_create(int opset, tn_network **network);
TN_API tn_status tn_network_add_input(tn_network *network, const tn_port *input);
TN_API tn_status tn_network_add_constant(tn_network *network, const char *name,
                                         const tn_tensor *value);
TN_API tn_status tn_network_add_operation(tn_network *network, const tn_operation *operation);
// Only the output's name is required: TN_UNDEFINED leaves its type and shape to the compiler.
TN_API tn_status tn_network_add_output(tn_network *network, const tn_port *output);

// ---- Engines ----

typedef struct tn_engine tn_engine;

typedef enum tn_device_kind {
    TN_DEVICE_BEST = 0, // cuda if there is a GPU, else cpu if there is a C compiler, else reference
    TN_DEVICE_CUDA = 1,
    TN_DEVICE_CPU = 2,
    TN_DEVICE_REFERENCE = 3,
} tn_device_kind;

// How float32 work is done. Inputs and outputs keep their declared types.
typedef enum tn_precision {
    TN_PRECISION_MODEL = 0,
    TN_PRECISION_TF32 = 1,
    TN_PRECISION_FP16 = 2,
    TN_PRECISION_BF16 = 3,
} tn_precision;

typedef enum tn_severity { TN_WARNING = 1, TN_INFO = 2, TN_DEBUG = 3 } tn_severity;

// Callbacks, each optional. They may be called from any thread that calls into the engine. If
// that thread has under 4 MB of stack left, they run, like the engine, on a stack of Tenon's own.
typedef struct tn_hooks {
    size_t size;
    void *user;
    void (*log)(void *user, tn_severity severity, const char *message);
    // `done` of the phase's `total` pieces of work are finished. Returning false cancels the build.
    bool (*progress)(void *user, const char *phase, int64_t done, int64_t total);
    // Device memory, aligned to 256 bytes; NULL if there is none. Set both or neither.
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
} tn_hooks;

// Where an engine runs. None of this is stored in an engine file.
typedef struct tn_runtime_options {
    size_t size;
    tn_device_kind device; // on load, TN_DEVICE_BEST prefers the device the engine was built for
    int gpu;               // a CUDA device ordinal; Tenon shares its primary context
    int threads;           // default: the cores that this process may use
    const char *cache;     // the disk cache's folder; "" for none. Default: $TENON_CACHE, else
                           // tenon under $XDG_CACHE_HOME or ~/.cache
    bool trust_host_code;  // run CPU machine code found in an engine file, instead of recompiling
    const tn_hooks *hooks;
} tn_runtime_options;

typedef struct tn_named_shape {
    const char *name;
    int rank;
    const int64_t *shape;
} tn_named_shape;

typedef struct tn_build_options {
    size_t size;
    tn_precision precision;
    // Sizes to specialise for; other sizes still run. Naming an input again starts another set.
    const tn_named_shape *shapes;
    int shape_count;
    // A GPU architecture, such as 90 for sm_90. With no GPU present, the engine can be saved but
    // not run. On a later GPU, this architecture's forms of the kernels are used.
    int architecture;
    bool deterministic; // the same bits on every run, at some cost in speed
    bool unoptimized;   // leave out every optional optimisation
    // A sealed engine never compiles or tunes during a run. It serves sizes from min_shapes
    // (default 1) to max_shapes, which must cover every input that varies, and refuses all others.
    bool sealed;
    const tn_named_shape *min_shapes;
    int min_shape_count;
    const tn_named_shape *max_shapes;
    int max_shape_count;
    // GPU architectures whose kernels the engine's file is to hold too, so that it opens on those
    // GPUs with no compiler. None of them need be present.
    const int *architectures;
    int architecture_count;
    // Names of nodes and tensors that `precision` is to leave in float32. In one, * stands for any
    // text and ? for any one byte. Each must match something. tn_network_calibrate finds them.
    const char *const *keep_float32;
    int keep_float32_count;
} tn_build_options;

TN_API tn_status tn_engine_build(tn_network *network, const tn_build_options *build,
                                 const tn_runtime_options *runtime, tn_engine **engine);

// Writes the engine, atomically: a failure leaves any old file whole.
TN_API tn_status tn_engine_save(tn_engine *engine, const char *path);

// Opens an engine file, recompiling whatever does not suit this machine or this version.
TN_API tn_status tn_engine_load(const char *path, const tn_runtime_options *runtime,
                                tn_engine **engine);

// The same two in memory. Serialising sets `*size`, and writes the bytes only if `capacity` is
// enough, so ask with 0 first. Parsing copies them.
TN_API tn_status tn_engine_serialize(tn_engine *engine, void *bytes, size_t capacity, size_t *size);
TN_API tn_status tn_engine_parse(const void *bytes, size_t size, const tn_runtime_options *runtime,
                                 tn_engine **engine);

// Replaces some of the engine's weights, which go by their initializers' names, with copies of host
// tensors of the same shapes. One float type converts to another. A failure changes nothing.
//
// Other threads may go on running: each run has the old weights or the new, never a mixture. A CUDA
// graph that the caller captured must be captured again. Nothing is compiled, unless a weight that
// changed is integers or at most 256 bytes, since kernels may hold what they know of those.
TN_API tn_status tn_engine_refit(tn_engine *engine, const tn_named_tensor *weights, int count);

// The same from one engine file to another, which may be the same file. It needs no device.
TN_API tn_status tn_engine_refit_file(const char *path, const tn_named_tensor *weights, int count,
                                      const tn_runtime_options *runtime, const char *output);

// Whether a file starts as an engine file does.
TN_API bool tn_is_engine_file(const char *path);

TN_API void tn_engine_destroy(tn_engine *engine);

TN_API tn_device_kind tn_engine_device(const tn_engine *engine);

// The options that the engine was built with, for as long as it lives.
TN_API const tn_build_options *tn_engine_options(const tn_engine *engine);

// The engine's network, with its present weights. Destroy it when done.
TN_API tn_network *tn_engine_network(tn_engine *engine);

// The most scratch memory that any run takes, for an engine that is sealed or has fixed inputs.
TN_API tn_status tn_engine_scratch_size(tn_engine *engine, size_t *bytes);

// Memory on the engine's device, aligned to 256 bytes, which keeps the engine alive until released.
TN_API tn_status tn_engine_allocate(tn_engine *engine, size_t bytes, void **memory);
TN_API void tn_engine_release(tn_engine *engine, void *memory);

// Ports live as long as the engine. An index out of range gives NULL.
TN_API int tn_engine_input_count(const tn_engine *engine);
TN_API int tn_engine_output_count(const tn_engine *engine);
TN_API const tn_port *tn_engine_input(const tn_engine *engine, int index);
TN_API const tn_port *tn_engine_output(const tn_engine *engine, int index);

// Text for people, in no fixed format: a network's ports, its operators and what stands in the way
// of building it; an engine's options and plans. Free it with tn_text_destroy.
TN_API tn_status tn_network_describe(const tn_network *network, char **text);
TN_API tn_status tn_engine_describe(tn_engine *engine, char **text);
// Likewise NVIDIA's driver, GPUs and libraries as an engine would find them, or what to install.
TN_API tn_status tn_describe_machine(char **text);
TN_API void tn_text_destroy(char *text);

// ---- Contexts ----

typedef struct tn_context tn_context;

typedef struct tn_context_options {
    size_t size;
    // Called during a run for each tensor output that has no buffer bound, once its shape is known.
    // It returns `bytes` of the engine's device's memory, or NULL to fail the run.
    void *(*allocate_output)(void *user, const char *name, const tn_tensor *output, size_t bytes);
    void *user;
    // A run that needs more for its inner tensors, those whose sizes depend on data included, fails
    // with TN_OUT_OF_MEMORY.
    size_t scratch_limit;
} tn_context_options;

TN_API tn_status tn_context_create(tn_engine *engine, const tn_context_options *options,
                                   tn_context **context);
TN_API void tn_context_destroy(tn_context *context);

// Binds an input until it is bound again. The shape is copied and the data is not: it is read
// during each run, and must stay valid until that run has finished.
TN_API tn_status tn_context_set_input(tn_context *context, const char *name,
                                      const tn_tensor *tensor);

// Binds a sequence or an optional: `count` tensors, or TN_ABSENT.
TN_API tn_status tn_context_set_input_list(tn_context *context, const char *name,
                                           const tn_tensor *tensors, int count);

// Binds made-up data, which the context owns, to each input that is still unbound: indices in
// range, sorted offsets, masks of ones. Sizes come from the bound inputs, then `shapes`, then the
// build's.
TN_API tn_status tn_context_invent_inputs(tn_context *context, const tn_named_shape *shapes,
                                          int shape_count, uint64_t seed);

// What is bound to an input: `count` tensors, or TN_ABSENT. They are valid until it is bound again.
TN_API tn_status tn_context_input(const tn_context *context, const char *name,
                                  const tn_tensor **tensors, int *count);

// Binds a buffer for a tensor output; NULL unbinds it. A run fails if `capacity` bytes are too few.
// An output with no buffer goes to the allocate_output callback, else to the context's own memory.
// A buffer may overlap inputs, which are then read as they were before the run.
TN_API tn_status tn_context_set_output(tn_context *context, const char *name, void *data,
                                       size_t capacity, tn_memory memory);

// Before a run, with the inputs bound: an output's type and shape. A dimension that depends on data
// holds its upper bound, or -1 if it has none. The shape is valid until the context's next call.
// It may follow an input of one bool, a switch, which this reads if it has been bound anew.
TN_API tn_status tn_context_output_bound(tn_context *context, const char *name, tn_tensor *bound);

// The same, with -1 for every dimension that depends on data.
TN_API tn_status tn_context_output_shape(tn_context *context, const char *name, tn_tensor *shape);

// The scratch memory that a run with the bound inputs takes, and a way to supply it (aligned to 256
// bytes; NULL to stop). Contexts that never run at once may share it.
TN_API tn_status tn_context_scratch_size(tn_context *context, size_t *bytes);
TN_API tn_status tn_context_set_scratch(tn_context *context, void *memory, size_t bytes);

// Runs the engine. On a GPU the work is queued on `stream`, a CUstream or cudaStream_t (NULL is the
// default stream), and the call returns without waiting for it. It does block:
//   - to compile, when the inputs fit none of the engine's variants (never when sealed);
//   - to allocate, when the context needs more memory than it holds;
//   - to read a size, a condition or a switch from the device (tn_engine_describe shows where);
//   - to fill an output that is bound to host memory.
// A run that does none of these can be captured in the caller's CUDA graph. Output shapes are known
// when the call returns. On a CPU, the run is finished by then.
//
// A fault found on the device, such as an index out of range, is a late error. It is returned once,
// by the first of tn_context_wait, tn_context_read_output or tn_context_run that is called after
// the device has met it. The context stays usable.
TN_API tn_status tn_context_run(tn_context *context, void *stream);

// Queues a copy on `stream`, for which tn_context_wait then waits. One to host memory has finished
// on return, and one from it has read its source.
TN_API tn_status tn_context_copy(tn_context *context, void *target, tn_memory target_memory,
                                 const void *source, tn_memory source_memory, size_t bytes,
                                 void *stream);

// Waits for the last run to finish.
TN_API tn_status tn_context_wait(tn_context *context);

// Makes the run in progress return TN_CANCELLED at its next step. Safe from any thread, and from a
// signal handler.
TN_API void tn_context_cancel(tn_context *context);

// After a run: an output's real shape and where it lies, without waiting. What the context owns is
// valid until its next run, of which it may be an input.
TN_API tn_status tn_context_output(tn_context *context, const char *name, tn_tensor *tensor);

// Waits for the run, and gives any output in host memory that is valid until the next run: one
// tensor, a sequence's elements, or TN_ABSENT.
TN_API tn_status tn_context_read_output(tn_context *context, const char *name,
                                        const tn_tensor **tensors, int *count);

// Times `count` runs with the inputs and outputs resident on the device, each from before its first
// step to after its last, by the device's own clock.
TN_API tn_status tn_context_time(tn_context *context, int count, double *milliseconds);

typedef struct tn_statistics {
    size_t size;
    int64_t launches;            // kernels that the last run executed
    int64_t weight_bytes;        // device memory that the engine holds
    int64_t context_bytes;       // device memory that this context holds
    int64_t variants;            // compiled so far, for this engine
    int64_t compiler_calls;      // to NVRTC or the C compiler so far, for this engine
    int64_t allocations;         // of device memory so far, by this context
    int64_t enqueue_nanoseconds; // the host's mean time in a run, in the last tn_context_time
} tn_statistics;

TN_API tn_status tn_context_statistics(const tn_context *context, tn_statistics *statistics);

// Runs once, timing each step apart, and reports the steps in order.
typedef struct tn_step_profile {
    size_t size;
    const char *kernel; // what ran
    const char *nodes;  // the ONNX nodes that it computes
    double milliseconds;
    double bytes;      // read and written, each buffer counted once
    double operations; // floating-point, in matmuls, convolutions and attention
    // The device's nominal limits, per second, for this step's types; 0 where they are not known.
    double peak_bytes;
    double peak_operations;
} tn_step_profile;

TN_API tn_status tn_context_profile(tn_context *context,
                                    void (*report)(void *user, const tn_step_profile *step),
                                    void *user);

#ifdef __cplusplus
}
#endif

#endif
