/* Decoding only the rows and columns of a JPEG that a rendering reads.

   Only sound, ordinary files are taken. At libjpeg's first warning or error a file is declined, and the caller gives
   it to the general decoder, which reads it or says what is wrong with it. */
#ifndef FEEDLINE_JPEG_DECODE_H
#define FEEDLINE_JPEG_DECODE_H

#include "../render.h"

/* Both return false for a file that they decline. */
INTERNAL bool read_jpeg_size(Span file, unsigned *height, unsigned *width);
INTERNAL bool render_jpeg(Span file, const Rendering *rendering);

#endif
