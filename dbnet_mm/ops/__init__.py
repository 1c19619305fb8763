"""Plain tensor functions.

Shapes, here and in ``dbnet_mm.models``:

    B: images in a batch            T: phrases
    R: regions of an image          D: channels of a region's feature
    G: annotated boxes of an image  C, H, W: channels, height and width of a picture or map

Boxes are float32 (x1, y1, x2, y2), 0-based and half-open. Lists of different lengths are padded,
and a mask named ``valid`` is False at the padding.
"""
