// An archive is its members, each after a local header, then a directory of them, then an end
// record that locates the directory. A number too large for its field is stored as all ones, and
// its value is found in a ZIP64 extra field or end record. The writer always uses those, so that
// small files take the same way as large ones.
#include "zip.h"

#include "report.h"
#include "unicode.h"

#include <limits.h>
#include <string.h>
#define ZLIB_CONST
#include <zlib.h>

enum {
    LOCAL_HEADER = 0x04034b50,
    DIRECTORY_ENTRY = 0x02014b50,
    END_RECORD = 0x06054b50,
    END_RECORD_64 = 0x06064b50,
    END_LOCATOR_64 = 0x07064b50,
};
enum { END_RECORD_SIZE = 22, END_LOCATOR_SIZE = 20, END_RECORD_64_SIZE = 56 };
enum { STORED = 0, DEFLATED = 8 };
enum { ENCRYPTED = 1 << 0, UTF8_NAME = 1 << 11 };
enum { ZIP64_FIELD = 1, ZIP64_VERSION = 45 };
enum { BEST_DEFLATE_RATIO = 1032 };

// ---- Reading ----

// Reading past the end sets `overran`, and gives zeros.
typedef struct cursor {
    bytes file;
    uint64_t at;
    bool overran;
} cursor;

static bytes take(cursor *from, uint64_t size) {
    from->overran |= from->at > from->file.size || size > from->file.size - from->at;
    if (from->overran) return (bytes){from->file.data, 0};
    from->at += size;
    return (bytes){from->file.data + from->at - size, size};
}

static uint64_t take_number(cursor *from, int size) {
    bytes field = take(from, size);
    uint64_t value = 0;
    for (size_t i = field.size; i > 0; i--) value = value << 8 | field.data[i - 1];
    return value;
}

static bool has_signature(bytes file, uint64_t at, uint32_t signature) {
    return take_number(&(cursor){file, at, false}, 4) == signature;
}

bool is_zip(bytes file) {
    return has_signature(file, 0, LOCAL_HEADER) || has_signature(file, 0, END_RECORD) ||
           has_signature(file, 0, END_RECORD_64);
}

static bool locate_directory(bytes file, uint64_t *count, uint64_t *offset) {
    if (file.size < END_RECORD_SIZE) return false;
    uint64_t last = file.size - END_RECORD_SIZE, end = last;
    while (!has_signature(file, end, END_RECORD))
        if (end == 0 || last - --end > UINT16_MAX) return false; // a comment may follow it

    cursor record = {file, end + 10, false};
    bool wide =
        end >= END_LOCATOR_SIZE && has_signature(file, end - END_LOCATOR_SIZE, END_LOCATOR_64);
    if (wide) {
        record.at = end - END_LOCATOR_SIZE + 8;
        record.at = take_number(&record, 8);
        if (take_number(&record, 4) != END_RECORD_64) return false;
        take(&record, 28);
    }
    *count = take_number(&record, wide ? 8 : 2);
    take(&record, wide ? 8 : 4); // the directory's size
    *offset = take_number(&record, wide ? 8 : 4);
    return !record.overran;
}

static bool read_extra_fields(bytes extra, zip_member *member) {
    cursor fields = {extra, 0, false};
    while (fields.at + 4 <= extra.size && !fields.overran) {
        uint64_t kind = take_number(&fields, 2);
        cursor field = {take(&fields, take_number(&fields, 2)), 0, false};
        if (kind != ZIP64_FIELD) continue;
        if (member->size == UINT32_MAX) member->size = take_number(&field, 8);
        if (member->stored_size == UINT32_MAX) member->stored_size = take_number(&field, 8);
        if (member->offset == UINT32_MAX) member->offset = take_number(&field, 8);
        return !field.overran;
    }
    return true;
}

static bool read_entry(pool *memory, cursor *entries, zip_member *member) {
    if (take_number(entries, 4) != DIRECTORY_ENTRY) return false;
    take(entries, 4); // versions
    member->flags = take_number(entries, 2);
    member->method = take_number(entries, 2);
    take(entries, 4); // time and date
    member->checksum = take_number(entries, 4);
    member->stored_size = take_number(entries, 4);
    member->size = take_number(entries, 4);
    uint64_t name_size = take_number(entries, 2);
    uint64_t extra_size = take_number(entries, 2);
    uint64_t comment_size = take_number(entries, 2);
    take(entries, 8); // disk and attributes
    member->offset = take_number(entries, 4);
    bytes name = take(entries, name_size);
    member->name = pool_format(memory, "%.*s", (int)name.size, (const char *)name.data);
    bytes extra = take(entries, extra_size);
    take(entries, comment_size);
    return !entries->overran && read_extra_fields(extra, member);
}

bool read_zip_directory(pool *memory, bytes file, zip_directory *directory) {
    *directory = (zip_directory){0};
    uint64_t count;
    cursor entries = {.file = file};
    if (!locate_directory(file, &count, &entries.at))
        return fail("the archive has no directory; it was probably cut short");
    for (uint64_t i = 0; i < count; i++) {
        zip_member member = {0};
        if (!read_entry(memory, &entries, &member))
            return fail("the archive's directory is damaged");
        APPEND(memory, directory->members, directory->count, member);
    }
    return true;
}

static uInt next_piece(size_t *left) {
    uInt piece = *left < UINT_MAX ? (uInt)*left : UINT_MAX;
    *left -= piece;
    return piece;
}

static bool inflate_member(pool *memory, bytes stored, uint64_t size, bytes *contents) {
    if (size / BEST_DEFLATE_RATIO > stored.size) return false;
    uint8_t *data = pool_allocate(memory, size, 1);
    z_stream stream = {.next_in = stored.data, .next_out = data};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) return false;
    size_t input_left = stored.size, output_left = size;
    int status = Z_OK;
    while (status == Z_OK) {
        if (!stream.avail_in) stream.avail_in = next_piece(&input_left);
        if (!stream.avail_out) stream.avail_out = next_piece(&output_left);
        status = inflate(&stream, Z_NO_FLUSH);
    }
    *contents = (bytes){data, stream.next_out - data};
    inflateEnd(&stream);
    return status == Z_STREAM_END;
}

bool read_zip_member(pool *memory, bytes file, const zip_member *member, bytes *contents) {
    if (member->flags & ENCRYPTED) return fail("the archive is encrypted");
    if (member->method != STORED && member->method != DEFLATED)
        return fail("compression method %d is not one that numpy.savez or savez_compressed uses",
                    member->method);
    cursor local = {file, member->offset, false};
    bool found = take_number(&local, 4) == LOCAL_HEADER;
    take(&local, 22); // what the directory repeats
    uint64_t name_size = take_number(&local, 2);
    take(&local, name_size + take_number(&local, 2));
    *contents = take(&local, member->stored_size);
    if (!found || local.overran) return fail("the archive's directory is damaged");
    if (member->method == DEFLATED && !inflate_member(memory, *contents, member->size, contents))
        return fail("the compressed data is damaged");
    return (contents->size == member->size &&
            (member->trusted || crc32_z(0, contents->data, contents->size) == member->checksum)) ||
           fail("the data is damaged: its checksum does not match");
}

// ---- Writing ----

static void put(zip_writer *writer, const void *data, size_t size) {
    if (size) fwrite(data, 1, size, writer->stream);
    writer->offset += size;
}

static void put_number(zip_writer *writer, uint64_t value, int size) {
    for (int i = 0; i < size; i++) put(writer, &(uint8_t){value >> 8 * i}, 1);
}

// A local header and a directory entry differ only in a few fields that the entry adds.
static void put_header(zip_writer *writer, const zip_member *member, bool in_directory) {
    enum { UNIX = 3 << 8, JANUARY_1_1980 = 1 << 5 | 1, REGULAR_FILE = 0100644 };
    int field_size = in_directory ? 24 : 16;
    put_number(writer, in_directory ? DIRECTORY_ENTRY : LOCAL_HEADER, 4);
    if (in_directory) put_number(writer, UNIX | ZIP64_VERSION, 2);
    put_number(writer, ZIP64_VERSION, 2);
    put_number(writer, member->flags, 2);
    put_number(writer, STORED, 2);
    put_number(writer, 0, 2);
    put_number(writer, JANUARY_1_1980, 2);
    put_number(writer, member->checksum, 4);
    put_number(writer, UINT64_MAX, 8); // both sizes
    put_number(writer, strlen(member->name), 2);
    put_number(writer, 4 + field_size, 2);
    if (in_directory) {
        put_number(writer, member->comment ? strlen(member->comment) : 0, 2);
        put_number(writer, 0, 4); // disk, internal attributes
        put_number(writer, (uint64_t)REGULAR_FILE << 16, 4);
        put_number(writer, UINT32_MAX, 4); // offset
    }
    put(writer, member->name, strlen(member->name));
    put_number(writer, ZIP64_FIELD, 2);
    put_number(writer, field_size, 2);
    put_number(writer, member->size, 8);
    put_number(writer, member->size, 8);
    if (in_directory) put_number(writer, member->offset, 8);
    if (in_directory && member->comment) put(writer, member->comment, strlen(member->comment));
}

bool write_zip_member(zip_writer *writer, const char *name, const bytes *parts, int count) {
    if (strlen(name) > UINT16_MAX)
        return fail("the name '%.40s...' is too long for an .npz file", name);
    zip_member member = {.name = name, .offset = writer->offset};
    if (is_utf8(name, strlen(name))) member.flags = UTF8_NAME;
    for (int i = 0; i < count; i++) {
        member.size += parts[i].size;
        if (parts[i].size) member.checksum = crc32_z(member.checksum, parts[i].data, parts[i].size);
    }
    put_header(writer, &member, false);
    for (int i = 0; i < count; i++) put(writer, parts[i].data, parts[i].size);
    APPEND(writer->memory, writer->directory.members, writer->directory.count, member);
    return true;
}

static void put_end_record_64(zip_writer *writer, uint64_t start) {
    uint64_t end = writer->offset;
    put_number(writer, END_RECORD_64, 4);
    put_number(writer, END_RECORD_64_SIZE - 12, 8);
    put_number(writer, ZIP64_VERSION, 2);
    put_number(writer, ZIP64_VERSION, 2);
    put_number(writer, 0, 8); // disks
    put_number(writer, writer->directory.count, 8);
    put_number(writer, writer->directory.count, 8);
    put_number(writer, end - start, 8);
    put_number(writer, start, 8);

    put_number(writer, END_LOCATOR_64, 4);
    put_number(writer, 0, 4);
    put_number(writer, end, 8);
    put_number(writer, 1, 4); // disks in all
}

void finish_zip(zip_writer *writer) {
    uint64_t start = writer->offset;
    int count = writer->directory.count;
    for (int i = 0; i < count; i++) put_header(writer, &writer->directory.members[i], true);
    // NumPy knows an empty archive by its starting with the plain end record.
    if (count) put_end_record_64(writer, start);
    uint64_t elsewhere = count ? UINT64_MAX : 0;
    put_number(writer, END_RECORD, 4);
    put_number(writer, 0, 4);         // disks
    put_number(writer, elsewhere, 4); // counts
    put_number(writer, elsewhere, 8); // the directory's size and offset
    put_number(writer, 0, 2);         // the comment's size
}
