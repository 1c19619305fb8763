"""Plain tensor functions.

Shapes: B images, R regions, G annotated boxes, T phrases, D feature channels.
Boxes are float32 (x1, y1, x2, y2), 0-based and half-open.
"""
