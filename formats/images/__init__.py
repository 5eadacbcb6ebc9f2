"""Decoding pictures, and the steps that prepare them for a model.

`picture` opens one of any format, with help from `jpeg`, `png` and `exif`. `decode` is `decode_image`. `steps` act on
the canvases of `canvases`, and `rendering` carries out what they have planned, for many pictures at once.
"""
