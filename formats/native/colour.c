/* Brightness, contrast, saturation and hue, rounded at the places where Pillow rounds them.

   The loops are plain, and the compiler makes vectors of them: once for any processor, and once for AVX2. */
#include "render.h"

ALWAYS_INLINE int smaller(int a, int b) { return a < b ? a : b; }
ALWAYS_INLINE int larger(int a, int b) { return a > b ? a : b; }

ALWAYS_INLINE int grey_of(int red, int green, int blue) {
    return (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16;
}

/* `value`, moved to `factor` times its distance from `anchor`. */
ALWAYS_INLINE uint8_t stretched(int value, int anchor, float factor) {
    return (uint8_t)smaller(larger((int)((float)anchor + factor * (float)(value - anchor)), 0), 255);
}

ALWAYS_INLINE void stretch(uint8_t *values, size_t size, int anchor, float factor) {
    for (size_t i = 0; i < size; i++) values[i] = stretched(values[i], anchor, factor);
}

ALWAYS_INLINE int mean_grey(const uint8_t *red, const uint8_t *green, const uint8_t *blue, size_t size) {
    enum { PIECE = 1 << 16 }; /* short enough for sums of 32 bits, of which a vector holds more */
    uint64_t total = 0;
    for (size_t start = 0; start < size; start += PIECE) {
        int sum = 0;
        for (size_t i = start, end = size - start < PIECE ? size : start + PIECE; i < end; i++) {
            sum += grey_of(red[i], green[i], blue[i]);
        }
        total += (uint64_t)sum;
    }
    return (int)((2 * total + size) / (2 * size));
}

ALWAYS_INLINE void saturate(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, size_t size,
                            float factor) {
    for (size_t i = 0; i < size; i++) {
        int grey = grey_of(red[i], green[i], blue[i]);
        red[i] = stretched(red[i], grey, factor);
        green[i] = stretched(green[i], grey, factor);
        blue[i] = stretched(blue[i], grey, factor);
    }
}

/* One channel of a colour. `angle` counts from where that channel starts to fade, in 255ths of a sixth of a turn. */
ALWAYS_INLINE uint8_t channel_at(float angle, float saturation, float value) {
    angle = angle >= 6 * 255 ? angle - 6 * 255 : angle;
    float faded = angle < 4 * 255 - angle ? angle : 4 * 255 - angle;
    faded = faded < 0 ? 0 : faded;
    faded = faded > 255 ? 255 : faded;
    return (uint8_t)(int)(value * (255 * 255 - saturation * faded) * (1.0f / (255 * 255)) + 0.5f);
}

/* Hue and saturation are cut to 8 bits on the way. The mix of float and double decides which way their ties fall. */
ALWAYS_INLINE void turn_hue(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, size_t size,
                            int steps) {
    for (size_t i = 0; i < size; i++) {
        int r = red[i], g = green[i], b = blue[i];
        int top = larger(r, larger(g, b)), range = top - smaller(r, smaller(g, b));
        /* The hue lies within a sixth of a turn of the strongest channel's, towards the stronger of the other two. */
        int ahead = r == top ? g : g == top ? b : r, behind = r == top ? b : g == top ? r : g;
        int sixth = r == top ? 0 : g == top ? 2 : 4;
        float lag = (float)(top - larger(ahead, behind)) / (float)larger(range, 1);
        float sixths = ahead >= behind ? (float)(sixth + 1) - lag : (float)(sixth - 1) + lag;
        float turns = (float)((double)sixths * (1.0 / 6) + (double)(sixths < 0 ? 1.0f : 0.0f));
        float angle = (float)(6 * (((int)((double)turns * 255) + steps) & 255));
        float saturation = (float)(int)((float)(255 * range) / (float)larger(top, 1));
        red[i] = channel_at(angle + 5 * 255, saturation, (float)top);
        green[i] = channel_at(angle + 3 * 255, saturation, (float)top);
        blue[i] = channel_at(angle + 1 * 255, saturation, (float)top);
    }
}

ALWAYS_INLINE void adjust(const Rendering *rendering, uint8_t *planes, size_t size) {
    /* Alpha comes last, and is left alone. */
    size_t colours = rendering->channels < 3 ? 1 : 3;
    uint8_t *red = planes, *green = colours == 3 ? red + size : red, *blue = colours == 3 ? green + size : red;
    for (size_t i = 0; i < rendering->num_adjustments; i++) {
        Adjustment next = rendering->adjustments[i];
        if (next.kind == BRIGHTNESS || next.kind == CONTRAST) {
            stretch(planes, colours * size, next.kind == CONTRAST ? mean_grey(red, green, blue, size) : 0, next.amount);
        } else if (colours == 3 && next.kind == SATURATION) {
            saturate(red, green, blue, size, next.amount);
        } else if (colours == 3) {
            turn_hue(red, green, blue, size, (int)next.amount);
        }
    }
}

#if defined(AVX2)
AVX2 static void adjust_by_avx2(const Rendering *rendering, uint8_t *planes, size_t size) {
    adjust(rendering, planes, size);
}
#endif

void adjust_colours(const Rendering *rendering, uint8_t *planes, size_t size) {
#if defined(AVX2)
    if (rendering->use_vectors) {
        adjust_by_avx2(rendering, planes, size);
        return;
    }
#endif
    adjust(rendering, planes, size);
}
