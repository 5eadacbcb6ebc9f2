#include "decode.h"

#include <setjmp.h>

#include "trim.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "Partial decoding needs libjpeg-turbo 2.1 or later. Feedline works without it, a little more slowly."
#endif

/* Colour is interpolated from the next pixels, and by another method in a very narrow strip. So that the crop is a
   slice of the whole picture, this many more are decoded on each side, and this many at least. */
enum { SPARE_PIXELS = 2, NARROWEST = 16 };
/* libjpeg guesses at these first coefficients where a progressive file lacks them, differently in each version. */
enum { GUESSED_COEFFICIENTS = 10, ROWS_AT_ONCE = 16 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf declined;
    Span file;
    const Rendering *rendering;
} Decoder;

static void decline(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->declined, 1); }

static void decline_if_warning(j_common_ptr jpeg, int level) {
    if (level < 0) decline(jpeg);
}

/* Reads the header, and then runs `work`. libjpeg frees all that they allocated. */
static bool run(Decoder *decoder, bool (*work)(Decoder *)) {
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = decline;
    decoder->errors.emit_message = decline_if_warning;
    if (setjmp(decoder->declined)) {
        jpeg_destroy_decompress(jpeg);
        return false;
    }
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, decoder->file.start, (unsigned long)span_size(decoder->file));
    jpeg_read_header(jpeg, TRUE);
    bool done = (jpeg->num_components == 1 || jpeg->num_components == 3) && work(decoder);
    jpeg_destroy_decompress(jpeg);
    return done;
}

/* The rows below a crop are never read, but a file that was cut short there must still be refused. */
static bool has_end_marker(const uint8_t *from, const uint8_t *end) {
    for (const uint8_t *at = end; at - from >= 2; at--) {
        if (at[-1] == JPEG_EOI && at[-2] == 0xFF) return true;
    }
    return false;
}

static bool lacks_scans(const struct jpeg_decompress_struct *jpeg) {
    for (int c = 0; jpeg->coef_bits && c < jpeg->num_components; c++) {
        for (int k = 0; k < GUESSED_COEFFICIENTS; k++) {
            if (jpeg->coef_bits[c][k]) return true;
        }
    }
    return false;
}

/* libjpeg-turbo 2.1 crops a scaled picture wrongly if its colour is sampled 4 x 2 or 2 x 4. */
static bool crops_wrongly(const struct jpeg_decompress_struct *jpeg, size_t unit) {
    return unit > 1 && jpeg->max_h_samp_factor * jpeg->max_v_samp_factor >= 8;
}

static Extent with_spare(Extent wanted, size_t side) {
    size_t end = wanted.first + wanted.count + SPARE_PIXELS, count = wanted.count + 2 * SPARE_PIXELS;
    if (end < NARROWEST) end = NARROWEST;
    if (count < NARROWEST + SPARE_PIXELS) count = NARROWEST + SPARE_PIXELS;
    size_t first = end > count ? end - count : 0;
    return (Extent){first, (end < side ? end : side) - first};
}

static void choose_output(j_decompress_ptr jpeg, const Rendering *rendering) {
    size_t channels = rendering->channels;
    jpeg->out_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_EXT_RGB : JCS_EXT_RGBA;
    jpeg->scale_num = 1;
    jpeg->scale_denom = (unsigned)rendering->unit;
    jpeg_calc_output_dimensions(jpeg);
}

static bool decode_and_render(Decoder *decoder) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    const Rendering *rendering = decoder->rendering;
    size_t channels = rendering->channels, unit = (size_t)rendering->unit;
    if (channels == 2 || DCTSIZE % unit || crops_wrongly(jpeg, unit)) return false;
    if (!has_end_marker(jpeg->src->next_input_byte, decoder->file.end)) return false;
    choose_output(jpeg, rendering);
    if (!fits(rendering, jpeg->output_height, jpeg->output_width)) return false;

    Extent rows = extent_of(&rendering->down, rendering->unit), columns = extent_of(&rendering->across, rendering->unit);
    Extent strip = with_spare(columns, jpeg->output_width);
    Corner corner = trim_jpeg(jpeg, decoder->file, with_spare(rows, jpeg->output_height), strip, unit);
    rows.first -= corner.top;
    columns.first -= corner.left;
    choose_output(jpeg, rendering);
    jpeg_start_decompress(jpeg);
    if (lacks_scans(jpeg)) return false;

    JDIMENSION left = (JDIMENSION)(strip.first - corner.left), width = (JDIMENSION)strip.count;
    jpeg_crop_scanline(jpeg, &left, &width);
    size_t stride = width * channels;
    uint8_t *pixels = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, rows.count * stride);
    if (jpeg_skip_scanlines(jpeg, (JDIMENSION)rows.first) != rows.first) return false;
    for (size_t y = 0, count; y < rows.count; y += count) {
        JSAMPROW starts[ROWS_AT_ONCE];
        for (count = 0; count < ROWS_AT_ONCE && y + count < rows.count; count++) {
            starts[count] = pixels + (y + count) * stride;
        }
        if (!(count = jpeg_read_scanlines(jpeg, starts, (JDIMENSION)count))) return false;
    }
    return render(rendering, pixels + (columns.first - left) * channels, stride);
}

static bool do_nothing(Decoder *decoder) { return true; }

bool read_jpeg_size(Span file, unsigned *height, unsigned *width) {
    Decoder decoder = {.file = file};
    bool taken = run(&decoder, do_nothing);
    *height = decoder.jpeg.image_height;
    *width = decoder.jpeg.image_width;
    return taken;
}

bool render_jpeg(Span file, const Rendering *rendering) {
    Decoder decoder = {.file = file, .rendering = rendering};
    return run(&decoder, decode_and_render);
}
