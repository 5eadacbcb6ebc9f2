/* Cutting a JPEG down to the blocks around a crop, before libjpeg sees them.

   Blocks have no fixed size, so libjpeg decodes all those above and beside a crop only to find the next. Passing over
   their codes is about twice as quick. The codes that are kept are copied, so the pixels stay as they were. */
#ifndef FEEDLINE_JPEG_TRIM_H
#define FEEDLINE_JPEG_TRIM_H

#include "../render.h"
#include "huffman.h"

typedef struct {
    size_t top, left;
} Corner;

/* `jpeg` has read the header of `file`, and is to give these rows and columns, at 1 / `unit` of its size.

   If it can and if that pays, this has `jpeg` read the header of a smaller picture instead, and returns the row and
   the column at which that starts. Otherwise, as with any damage, it changes nothing and returns zeros. */
INTERNAL Corner trim_jpeg(j_decompress_ptr jpeg, Span file, Extent rows, Extent columns, size_t unit);

#endif
