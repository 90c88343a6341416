// TensorProto and SparseTensorProto. Fields may come in any order, so one walk finds the type and
// shape, and later walks take the data. Nothing is allocated for elements until they have been
// counted.
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"
#include "onnx/schema.h"

tn_type tn_known_type(int64_t number, const char *name) {
    if (number < 0 || number > INT16_MAX)
        tn_raise(TN_INVALID_MODEL, "%s has no valid element type", name);
    if (number && !tn_type_bits((tn_type)number))
        tn_raise(TN_UNSUPPORTED, "%s has element type %" PRId64 ", which Tenon %s does not know",
                 name, number, TN_VERSION);
    return (tn_type)number;
}

static void read_shape(tn_arena *arena, tn_bytes message, int number, tn_onnx_tensor *tensor) {
    int64_t shape[TN_MAX_RANK], nonzero[TN_MAX_RANK];
    int rank = 0;
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number != number) continue;
        for (tn_bytes run = tn_field_run(&field, TN_WIRE_VARINT); run.size; rank++) {
            if (rank == TN_MAX_RANK)
                tn_raise(TN_UNSUPPORTED, "tensor %s has more than %d dimensions", tensor->name,
                         TN_MAX_RANK);
            shape[rank] = (int64_t)tn_take_varint(&run);
            nonzero[rank] = shape[rank] ? shape[rank] : 1;
        }
    }
    // Even an empty tensor's strides must not overflow.
    if (rank && tn_element_count(rank, nonzero) < 0)
        tn_raise(TN_INVALID_MODEL, "tensor %s has the impossible shape %s", tensor->name,
                 tn_format_shape(arena, rank, shape));
    tensor->rank = rank;
    tensor->shape = TN_COPY(arena, int64_t, shape, rank);
}

static void expect_amount(const tn_reader *reader, const tn_onnx_tensor *tensor, size_t found,
                          size_t needed, const char *unit) {
    if (found != needed)
        tn_raise(TN_INVALID_MODEL, "tensor %s holds %zu %s, but %s %s takes %zu", tensor->name,
                 found, unit, tn_type_name(tensor->type),
                 tn_format_shape(reader->arena, tensor->rank, tensor->shape), needed);
}

static void read_strings(tn_reader *reader, tn_bytes message, tn_onnx_tensor *tensor,
                         size_t count) {
    TN_VECTOR(tn_string) strings = {0};
    for (tn_field field; tn_next_field(&message, &field);)
        if (field.number == TENSOR_STRING_DATA)
            TN_PUSH(reader->arena, strings, tn_field_string(reader->arena, &field));
    expect_amount(reader, tensor, (size_t)strings.count, count, "strings");
    tensor->data = count ? strings.items : TN_NEW(reader->arena, tn_string, 0);
}

// Packed floats are already laid out as a tensor.
static void read_floats(tn_reader *reader, tn_bytes message, tn_onnx_tensor *tensor, size_t size,
                        bool doubles) {
    int number = doubles ? TENSOR_DOUBLE_DATA : TENSOR_FLOAT_DATA;
    size_t width = doubles ? 8 : 4, found = 0;
    tn_bytes run = {0}, rest = message;
    for (tn_field field; tn_next_field(&rest, &field);) {
        if (field.number != number) continue;
        run = tn_field_run(&field, doubles ? TN_WIRE_FIXED64 : TN_WIRE_FIXED32);
        found += run.size;
    }
    expect_amount(reader, tensor, found / width, size / width, "values");
    if (size && run.size == size) {
        tensor->data = run.data;
        tensor->mapped = reader->mapped;
        return;
    }
    uint8_t *next = TN_NEW(reader->arena, uint8_t, size);
    tensor->data = next;
    for (tn_field field; tn_next_field(&message, &field);)
        if (field.number == number) next = mempcpy(next, field.bytes.data, field.bytes.size);
}

// Returns how many there are, and stores the low `width` bytes of each in `data`, if not NULL.
static size_t walk_varints(tn_bytes message, int number, uint8_t *data, size_t width, bool truth) {
    size_t count = 0;
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number != number) continue;
        for (tn_bytes run = tn_field_run(&field, TN_WIRE_VARINT); run.size; count++) {
            uint64_t value = tn_take_varint(&run);
            if (truth) value = value != 0;
            if (data) memcpy(data + count * width, &value, width);
        }
    }
    return count;
}

// Each varint holds an element's bits, or a whole byte of a type of four or two bits.
static void read_varints(tn_reader *reader, tn_bytes message, tn_onnx_tensor *tensor, size_t size) {
    tn_type type = tensor->type;
    int number = type == TN_INT64 ? TENSOR_INT64_DATA : TENSOR_INT32_DATA;
    if (type == TN_UINT32 || type == TN_UINT64) number = TENSOR_UINT64_DATA;
    size_t width = tn_type_bytes(type, 1);
    bool needs_packing = tn_type_bits(type) == 6;
    if (needs_packing) size = (size_t)tn_element_count(tensor->rank, tensor->shape);
    expect_amount(reader, tensor, walk_varints(message, number, NULL, width, false), size / width,
                  "values");
    uint8_t *data = TN_NEW(reader->arena, uint8_t, size);
    walk_varints(message, number, data, width, type == TN_BOOL);
    tensor->data = data;
    if (!needs_packing) return;
    void *packed = tn_allocate(reader->arena, tn_type_bytes(type, (int64_t)size), 1);
    for (size_t i = 0; i < size; i++)
        tn_write_element(type, packed, (int64_t)i, tn_read_element(type, data + i, 0));
    tensor->data = packed;
}

tn_onnx_tensor tn_read_tensor(tn_reader *reader, tn_bytes message) {
    tn_onnx_tensor tensor = {.name = ""};
    int64_t type = 0;
    bool external = false, segmented = false;
    tn_bytes raw = {0}, rest = message;
    for (tn_field field; tn_next_field(&rest, &field);) {
        switch (field.number) {
        case TENSOR_NAME: tensor.name = tn_field_name(reader->arena, &field); break;
        case TENSOR_TYPE: type = tn_field_integer(&field); break;
        case TENSOR_RAW_DATA: raw = tn_field_bytes(&field); break;
        case TENSOR_IS_EXTERNAL: external = tn_field_integer(&field) != 0; break;
        case TENSOR_SEGMENT: segmented = true; break;
        default: break;
        }
    }
    const char *name = tensor.name;
    if (!*name) tensor.name = "(unnamed)"; // for messages alone
    tensor.type = tn_known_type(type, tensor.name);
    if (!type) tn_raise(TN_INVALID_MODEL, "tensor %s has no element type", tensor.name);
    if (segmented) tn_raise(TN_UNSUPPORTED, "tensor %s is stored in segments", tensor.name);
    read_shape(reader->arena, message, TENSOR_DIMS, &tensor);
    int64_t count = tn_element_count(tensor.rank, tensor.shape);
    size_t size = tn_type_bytes(tensor.type, count);

    if (type == TN_STRING) {
        read_strings(reader, message, &tensor, (size_t)count);
    } else if (external && size) {
        tensor.data = tn_read_external_data(reader, message, tensor.name, size);
        tensor.mapped = reader->mapped || !reader->weights.data;
    } else if (raw.size) {
        expect_amount(reader, &tensor, raw.size, size, "bytes");
        tensor.data = raw.data;
        tensor.mapped = reader->mapped;
    } else if (type == TN_FLOAT32 || type == TN_COMPLEX64) {
        read_floats(reader, message, &tensor, size, false);
    } else if (type == TN_FLOAT64 || type == TN_COMPLEX128) {
        read_floats(reader, message, &tensor, size, true);
    } else {
        read_varints(reader, message, &tensor, size);
    }
    tensor.name = name;
    return tensor;
}

// Indices are either positions in the flattened tensor, or a row of coordinates for each value.
static int64_t sparse_position(const tn_onnx_tensor *dense, const tn_onnx_tensor *indices,
                               int64_t value) {
    int64_t count = tn_element_count(dense->rank, dense->shape), position = 0;
    int axes = indices->rank == 1 ? 1 : dense->rank;
    for (int axis = 0; axis < axes; axis++) {
        int64_t extent = indices->rank == 1 ? count : dense->shape[axis];
        int64_t index = tn_read_element(indices->type, indices->data, value * axes + axis).integer;
        if (index < 0 || index >= extent)
            tn_raise(TN_INVALID_MODEL,
                     "sparse tensor %s has index %" PRId64 " along an extent of %" PRId64,
                     dense->name, index, extent);
        position = position * extent + index;
    }
    return position;
}

static void *allocate_dense(tn_reader *reader, const tn_onnx_tensor *dense) {
    int64_t count = tn_element_count(dense->rank, dense->shape);
    size_t size = tn_type_bytes(dense->type, count);
    if (size > TN_MAX_DENSIFIED_BYTES - reader->densified)
        tn_raise(TN_UNSUPPORTED,
                 "with %s, the model's sparse tensors take more than %zu GB when made dense\n"
                 "  store them dense, as external data",
                 dense->name, TN_MAX_DENSIFIED_BYTES >> 30);
    reader->densified += size;
    void *data = tn_allocate(reader->arena, size, 1);
    if (dense->type == TN_STRING)
        for (int64_t i = 0; i < count; i++) ((tn_string *)data)[i].bytes = "";
    return data;
}

tn_onnx_tensor tn_read_sparse_tensor(tn_reader *reader, tn_bytes message) {
    tn_onnx_tensor values = {0}, indices = {0};
    tn_bytes rest = message;
    for (tn_field field; tn_next_field(&rest, &field);) {
        if (field.number == SPARSE_VALUES) values = tn_read_tensor(reader, tn_field_bytes(&field));
        if (field.number == SPARSE_INDICES)
            indices = tn_read_tensor(reader, tn_field_bytes(&field));
    }
    if (values.rank != 1) tn_raise(TN_INVALID_MODEL, "a sparse tensor has no list of values");
    tn_onnx_tensor dense = {.name = values.name, .type = values.type};
    read_shape(reader->arena, message, SPARSE_DIMS, &dense);
    int64_t count = values.shape[0];
    bool suits = indices.rank == 1 || (indices.rank == 2 && indices.shape[1] == dense.rank);
    if (count && !(suits && tn_is_integer(indices.type) && indices.shape[0] == count))
        tn_raise(TN_INVALID_MODEL, "sparse tensor %s lacks one index for each of its values",
                 dense.name);
    void *data = allocate_dense(reader, &dense);
    for (int64_t i = 0; i < count; i++)
        tn_write_element(dense.type, data, sparse_position(&dense, &indices, i),
                         tn_read_element(values.type, values.data, i));
    dense.data = data;
    return dense;
}
