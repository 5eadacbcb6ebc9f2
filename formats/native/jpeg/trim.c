/* A scan is rows of units (MCUs), each of a few blocks of each component. */
#include "trim.h"

enum { FIRST_FRAME_MARKER = 0xC0, LAST_SEQUENTIAL_MARKER = 0xC1, FRAME_HEIGHT_AT = 5, FRAME_WIDTH_AT = 7 };
/* libjpeg takes its quick path only while it has this much input in hand. */
enum { TRAILING_BYTES = 512 * D_MAX_BLOCKS_IN_MCU + 16 };
/* In a shorter scan, building tables costs more than trimming saves. */
enum { SHORTEST_SCAN = 8192 };

typedef struct {
    const HuffmanTable *dc, *ac;
    int component;
} BlockKind;

/* The lowest `count` of `bits` are still to be written. */
typedef struct {
    uint8_t *next;
    uint64_t bits;
    unsigned count;
} BitWriter;

typedef struct {
    size_t unit_height, unit_width, units_in_row, num_blocks;
    Extent rows, columns; /* the units that are kept */
    BlockKind blocks[D_MAX_BLOCKS_IN_MCU];
    HuffmanTable dc_tables[NUM_HUFF_TBLS], ac_tables[NUM_HUFF_TBLS];
    JHUFF_TBL complete_tables[MAX_COMPS_IN_SCAN];
    Span codes;
    BitReader reader;
    /* A block holds the difference from its component's last DC value, in the old scan and in the new one. */
    int64_t dc_read[MAX_COMPS_IN_SCAN], dc_written[MAX_COMPS_IN_SCAN];
    BitWriter writer;
} Trimmer;

static void *allocate(j_decompress_ptr jpeg, size_t size) {
    return jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_PERMANENT, size);
}

static bool choose_tables(Trimmer *trimmer, j_decompress_ptr jpeg) {
    unsigned dc_built = 0, ac_built = 0;
    for (int c = 0; c < jpeg->comps_in_scan; c++) {
        const jpeg_component_info *component = jpeg->cur_comp_info[c];
        int dc = component->dc_tbl_no, ac = component->ac_tbl_no;
        if (dc >= NUM_HUFF_TBLS || ac >= NUM_HUFF_TBLS || !jpeg->dc_huff_tbl_ptrs[dc] || !jpeg->ac_huff_tbl_ptrs[ac]) {
            return false;
        }
        if (!(dc_built >> dc & 1) && !build_codes(trimmer->dc_tables + dc, jpeg->dc_huff_tbl_ptrs[dc])) return false;
        if (!(ac_built >> ac & 1)) {
            if (!build_codes(trimmer->ac_tables + ac, jpeg->ac_huff_tbl_ptrs[ac])) return false;
            build_strides(trimmer->ac_tables + ac);
        }
        dc_built |= 1u << dc;
        ac_built |= 1u << ac;
        trimmer->complete_tables[c] = *jpeg->dc_huff_tbl_ptrs[dc];
        if (!complete_dc_table(trimmer->complete_tables + c)) return false;
        for (int n = jpeg->comps_in_scan == 1 ? 1 : component->h_samp_factor * component->v_samp_factor; n; n--) {
            if (trimmer->num_blocks == D_MAX_BLOCKS_IN_MCU) return false;
            trimmer->blocks[trimmer->num_blocks++] = (BlockKind){trimmer->dc_tables + dc, trimmer->ac_tables + ac, c};
        }
    }
    return true;
}

/* In a scan, 0xFF is followed by a zero that is not data. With anything else it is a marker, which ends the scan. */
static Span without_stuffing(Span scan, uint8_t *room) {
    uint8_t *end = room;
    for (const uint8_t *at = scan.start, *found; (found = memchr(at, 0xFF, (size_t)(scan.end - at))); at = found + 2) {
        bool is_data = found + 1 < scan.end && !found[1];
        memcpy(end, at, (size_t)(found - at) + is_data);
        end += found - at + is_data;
        if (!is_data) break;
    }
    memset(end, 0, MOST_BLOCK_BYTES);
    return (Span){room, end};
}

ALWAYS_INLINE size_t bit_position(const Trimmer *trimmer, const BitReader *reader) {
    return 8 * (size_t)(reader->next - trimmer->codes.start) - reader->count;
}

ALWAYS_INLINE bool is_within_scan(const Trimmer *trimmer, const BitReader *reader) {
    return bit_position(trimmer, reader) <= 8 * span_size(trimmer->codes);
}

ALWAYS_INLINE bool skip(Trimmer *trimmer, size_t units) {
    BitReader reader = trimmer->reader;
    for (const BlockKind *end = trimmer->blocks + trimmer->num_blocks; units; units--) {
        for (const BlockKind *block = trimmer->blocks; block < end; block++) {
            if (!read_dc(block->dc, &reader, trimmer->dc_read + block->component) || !skip_ac(block->ac, &reader) ||
                !is_within_scan(trimmer, &reader)) {
                return false;
            }
        }
    }
    trimmer->reader = reader;
    return true;
}

#if defined(AVX2)
/* These processors can shift by a variable in one step. */
__attribute__((target("bmi2"))) static bool skip_by_bmi2(Trimmer *trimmer, size_t units) { return skip(trimmer, units); }
#endif

static bool skip_units(Trimmer *trimmer, size_t units) {
#if defined(AVX2)
    if (__builtin_cpu_supports("bmi2")) return skip_by_bmi2(trimmer, units);
#endif
    return skip(trimmer, units);
}

/* `count` is at most 32. */
ALWAYS_INLINE void write_bits(BitWriter *writer, uint64_t bits, unsigned count) {
    writer->bits = writer->bits << count | bits;
    writer->count += count;
    if (writer->count < 32) return;
    uint32_t word = (uint32_t)(writer->bits >> (writer->count -= 32));
    uint8_t bytes[4] = {(uint8_t)(word >> 24), (uint8_t)(word >> 16), (uint8_t)(word >> 8), (uint8_t)word};
    bool has_ff = (~word - 0x01010101) & word & 0x80808080;
    if (LIKELY(!has_ff)) {
        writer->next = (uint8_t *)memcpy(writer->next, bytes, sizeof bytes) + sizeof bytes;
        return;
    }
    for (size_t i = 0; i < sizeof bytes; i++) {
        if ((*writer->next++ = bytes[i]) == 0xFF) *writer->next++ = 0;
    }
}

/* Copies the bits from `start` up to the reader. */
static void copy_bits(Trimmer *trimmer, size_t start) {
    const uint8_t *codes = trimmer->codes.start;
    BitWriter writer = trimmer->writer;
    for (size_t end = bit_position(trimmer, &trimmer->reader); start < end; start += 32) {
        unsigned count = end - start < 32 ? (unsigned)(end - start) : 32;
        write_bits(&writer, load_big_endian(codes + start / 8) << start % 8 >> (64 - count), count);
    }
    trimmer->writer = writer;
}

static bool write_dc(Trimmer *trimmer, int component) {
    int64_t difference = trimmer->dc_read[component] - trimmer->dc_written[component];
    unsigned size = 0, length;
    while (llabs(difference) >> size) size++;
    if (size >= DC_SIZES) return false;
    unsigned code = code_for(trimmer->complete_tables + component, size, &length);
    write_bits(&trimmer->writer, code, length);
    write_bits(&trimmer->writer, (uint64_t)(difference < 0 ? difference + (1 << size) - 1 : difference), size);
    trimmer->dc_written[component] = trimmer->dc_read[component];
    return true;
}

/* The first unit has a new neighbour before it, so its DC differences are written anew. */
static bool keep_units(Trimmer *trimmer, size_t units) {
    BitReader *reader = &trimmer->reader;
    for (const BlockKind *block = trimmer->blocks; block < trimmer->blocks + trimmer->num_blocks; block++) {
        if (!read_dc(block->dc, reader, trimmer->dc_read + block->component)) return false;
        size_t start = bit_position(trimmer, reader);
        if (!skip_ac(block->ac, reader) || !is_within_scan(trimmer, reader) || !write_dc(trimmer, block->component)) {
            return false;
        }
        copy_bits(trimmer, start);
    }
    size_t start = bit_position(trimmer, reader);
    if (!skip_units(trimmer, units - 1)) return false;
    copy_bits(trimmer, start);
    memcpy(trimmer->dc_written, trimmer->dc_read, sizeof trimmer->dc_read);
    return true;
}

static bool write_scan(Trimmer *trimmer) {
    trimmer->reader = (BitReader){.next = trimmer->codes.start};
    refill(&trimmer->reader);
    size_t passed = trimmer->rows.first * trimmer->units_in_row + trimmer->columns.first;
    for (size_t row = 0; row < trimmer->rows.count; row++, passed = trimmer->units_in_row - trimmer->columns.count) {
        if (!skip_units(trimmer, passed) || !keep_units(trimmer, trimmer->columns.count)) return false;
    }
    /* This flushes the writer. libjpeg stops at the last row, and needs no marker after it. */
    write_bits(&trimmer->writer, 0, 31);
    memset(trimmer->writer.next, 0, TRAILING_BYTES);
    trimmer->writer.next += TRAILING_BYTES;
    return true;
}

static void write_side(uint8_t *out, Extent units, size_t unit_side, size_t side) {
    size_t end = (units.first + units.count) * unit_side, kept = (end < side ? end : side) - units.first * unit_side;
    out[0] = (uint8_t)(kept >> 8);
    out[1] = (uint8_t)kept;
}

static bool write_header(Trimmer *trimmer, j_decompress_ptr jpeg, Span header) {
    uint8_t *copy = memcpy(trimmer->writer.next, header.start, span_size(header));
    trimmer->writer.next += span_size(header);
    for (size_t at = 2; at + FRAME_WIDTH_AT + 2 <= span_size(header); at += 2 + 256u * copy[at + 2] + copy[at + 3]) {
        bool has_length = copy[at + 1] >= FIRST_FRAME_MARKER && copy[at + 1] != 0xFF && (copy[at + 1] & ~7) != JPEG_RST0;
        if (copy[at] != 0xFF || !has_length) break;
        if (copy[at + 1] <= LAST_SEQUENTIAL_MARKER) {
            write_side(copy + at + FRAME_HEIGHT_AT, trimmer->rows, trimmer->unit_height, jpeg->image_height);
            write_side(copy + at + FRAME_WIDTH_AT, trimmer->columns, trimmer->unit_width, jpeg->image_width);
            return true;
        }
    }
    return false;
}

static Extent units_around(Extent pixels, size_t side) {
    size_t first = pixels.first / side;
    return (Extent){first, (pixels.first + pixels.count + side - 1) / side - first};
}

Corner trim_jpeg(j_decompress_ptr jpeg, Span file, Extent rows, Extent columns, size_t unit) {
    const Corner unchanged = {0, 0};
    if (jpeg->progressive_mode || jpeg->arith_code || jpeg->restart_interval || jpeg->data_precision != 8 ||
        jpeg->comps_in_scan != jpeg->num_components || jpeg->src->bytes_in_buffer < SHORTEST_SCAN) {
        return unchanged;
    }
    size_t height = DCTSIZE * (size_t)(jpeg->num_components == 1 ? 1 : jpeg->max_v_samp_factor);
    size_t width = DCTSIZE * (size_t)(jpeg->num_components == 1 ? 1 : jpeg->max_h_samp_factor);
    size_t units_in_row = (jpeg->image_width + width - 1) / width;
    rows = units_around(rows, height / unit);
    columns = units_around(columns, width / unit);
    /* The units that are kept are read twice, so they must be few. */
    if (2 * rows.count * columns.count > (rows.first + rows.count) * units_in_row) return unchanged;

    Trimmer trimmer = {.unit_height = height, .unit_width = width, .units_in_row = units_in_row, .rows = rows,
                       .columns = columns};
    if (!choose_tables(&trimmer, jpeg)) return unchanged;
    Span header = {file.start, jpeg->src->next_input_byte}, scan = {header.end, file.end};
    trimmer.codes = without_stuffing(scan, allocate(jpeg, span_size(scan) + MOST_BLOCK_BYTES));
    /* A DC difference that is written anew takes four bytes at most, and every byte may need stuffing. */
    size_t most_codes = span_size(trimmer.codes) + 4 * rows.count * trimmer.num_blocks + 4;
    uint8_t *trimmed = trimmer.writer.next = allocate(jpeg, span_size(header) + 2 * most_codes + TRAILING_BYTES);
    if (!write_header(&trimmer, jpeg, header) || !write_scan(&trimmer)) return unchanged;

    jpeg_abort_decompress(jpeg);
    jpeg_mem_src(jpeg, trimmed, (unsigned long)(trimmer.writer.next - trimmed));
    jpeg_read_header(jpeg, TRUE);
    for (int c = 0; c < jpeg->comps_in_scan; c++) {
        *jpeg->dc_huff_tbl_ptrs[jpeg->cur_comp_info[c]->dc_tbl_no] = trimmer.complete_tables[c];
    }
    return (Corner){rows.first * height / unit, columns.first * width / unit};
}
