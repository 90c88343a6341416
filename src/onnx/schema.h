// The field numbers of ONNX's protobuf messages, for the reader and the writer.
#pragma once

enum {
    MODEL_IR_VERSION = 1,
    MODEL_PRODUCER = 2,
    MODEL_PRODUCER_VERSION = 3,
    MODEL_DOMAIN = 4,
    MODEL_VERSION = 5,
    MODEL_DOC_STRING = 6,
    MODEL_GRAPH = 7,
    MODEL_OPSET = 8,
    MODEL_METADATA = 14,
    MODEL_FUNCTION = 25,
};

enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };

enum {
    FUNCTION_NAME = 1,
    FUNCTION_INPUT = 4,
    FUNCTION_OUTPUT = 5,
    FUNCTION_ATTRIBUTE_NAME = 6,
    FUNCTION_NODE = 7,
    FUNCTION_OPSET = 9,
    FUNCTION_DOMAIN = 10,
    FUNCTION_DEFAULT = 11,
    FUNCTION_OVERLOAD = 13,
};

enum {
    GRAPH_NODE = 1,
    GRAPH_NAME = 2,
    GRAPH_INITIALIZER = 5,
    GRAPH_INPUT = 11,
    GRAPH_OUTPUT = 12,
    GRAPH_SPARSE_INITIALIZER = 15,
};

enum {
    NODE_INPUT = 1,
    NODE_OUTPUT = 2,
    NODE_NAME = 3,
    NODE_TYPE = 4,
    NODE_ATTRIBUTE = 5,
    NODE_DOC_STRING = 6,
    NODE_DOMAIN = 7,
    NODE_OVERLOAD = 8,
    NODE_METADATA = 9,
};

enum {
    ATTRIBUTE_NAME = 1,
    ATTRIBUTE_FLOAT = 2,
    ATTRIBUTE_INT = 3,
    ATTRIBUTE_STRING = 4,
    ATTRIBUTE_TENSOR = 5,
    ATTRIBUTE_GRAPH = 6,
    ATTRIBUTE_FLOATS = 7,
    ATTRIBUTE_INTS = 8,
    ATTRIBUTE_STRINGS = 9,
    ATTRIBUTE_TENSORS = 10,
    ATTRIBUTE_GRAPHS = 11,
    ATTRIBUTE_TYPE = 14,
    ATTRIBUTE_TYPES = 15,
    ATTRIBUTE_KIND = 20,
    ATTRIBUTE_REFERENCE = 21,
    ATTRIBUTE_SPARSE_TENSOR = 22,
    ATTRIBUTE_SPARSE_TENSORS = 23,
};

// The two kinds that reading turns into dense ones.
enum { KIND_SPARSE_TENSOR = 11, KIND_SPARSE_TENSORS = 12 };

// X(kind in the file, the field of its value, kind once read, whether it is a list)
#define ATTRIBUTE_KINDS(X)                                                                         \
    X(TN_ATTRIBUTE_FLOAT, ATTRIBUTE_FLOAT, TN_ATTRIBUTE_FLOAT, false)                              \
    X(TN_ATTRIBUTE_INT, ATTRIBUTE_INT, TN_ATTRIBUTE_INT, false)                                    \
    X(TN_ATTRIBUTE_STRING, ATTRIBUTE_STRING, TN_ATTRIBUTE_STRING, false)                           \
    X(TN_ATTRIBUTE_TENSOR, ATTRIBUTE_TENSOR, TN_ATTRIBUTE_TENSOR, false)                           \
    X(TN_ATTRIBUTE_GRAPH, ATTRIBUTE_GRAPH, TN_ATTRIBUTE_GRAPH, false)                              \
    X(TN_ATTRIBUTE_TYPE, ATTRIBUTE_TYPE, TN_ATTRIBUTE_TYPE, false)                                 \
    X(KIND_SPARSE_TENSOR, ATTRIBUTE_SPARSE_TENSOR, TN_ATTRIBUTE_TENSOR, false)                     \
    X(TN_ATTRIBUTE_FLOATS, ATTRIBUTE_FLOATS, TN_ATTRIBUTE_FLOATS, true)                            \
    X(TN_ATTRIBUTE_INTS, ATTRIBUTE_INTS, TN_ATTRIBUTE_INTS, true)                                  \
    X(TN_ATTRIBUTE_STRINGS, ATTRIBUTE_STRINGS, TN_ATTRIBUTE_STRINGS, true)                         \
    X(TN_ATTRIBUTE_TENSORS, ATTRIBUTE_TENSORS, TN_ATTRIBUTE_TENSORS, true)                         \
    X(TN_ATTRIBUTE_GRAPHS, ATTRIBUTE_GRAPHS, TN_ATTRIBUTE_GRAPHS, true)                            \
    X(TN_ATTRIBUTE_TYPES, ATTRIBUTE_TYPES, TN_ATTRIBUTE_TYPES, true)                               \
    X(KIND_SPARSE_TENSORS, ATTRIBUTE_SPARSE_TENSORS, TN_ATTRIBUTE_TENSORS, true)

enum {
    TENSOR_DIMS = 1,
    TENSOR_TYPE = 2,
    TENSOR_SEGMENT = 3,
    TENSOR_FLOAT_DATA = 4,
    TENSOR_INT32_DATA = 5,
    TENSOR_STRING_DATA = 6,
    TENSOR_INT64_DATA = 7,
    TENSOR_NAME = 8,
    TENSOR_RAW_DATA = 9,
    TENSOR_DOUBLE_DATA = 10,
    TENSOR_UINT64_DATA = 11,
    TENSOR_EXTERNAL_DATA = 13,
    TENSOR_IS_EXTERNAL = 14,
};

enum { SPARSE_VALUES = 1, SPARSE_INDICES = 2, SPARSE_DIMS = 3 };

enum { VALUE_NAME = 1, VALUE_TYPE = 2 };
enum {
    TYPE_TENSOR = 1,
    TYPE_SEQUENCE = 4,
    TYPE_MAP = 5,
    TYPE_SPARSE_TENSOR = 8,
    TYPE_OPTIONAL = 9
};
enum { TYPE_ELEMENT = 1, TYPE_SHAPE = 2 }; // inside each of those
enum { MAP_KEY = 1, MAP_VALUE = 2 };
enum { SHAPE_DIMENSION = 1 };
enum { DIMENSION_SIZE = 1, DIMENSION_NAME = 2 };

// SequenceProto and OptionalProto number their fields alike.
enum {
    CONTAINER_NAME = 1,
    CONTAINER_TENSOR = 3,
    CONTAINER_SPARSE_TENSOR = 4,
    CONTAINER_SEQUENCE = 5,
    CONTAINER_MAP = 6,
    CONTAINER_OPTIONAL = 7,
};
