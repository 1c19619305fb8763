"""Annotation formats, one module each.

``source`` recognizes a format and calls its ``READER``, which fills an ``Annotations``.
``export`` writes datasets through the ``write`` function of the formats that have one.
"""
