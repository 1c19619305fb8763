"""Input past these limits is refused before memory is spent on it."""

MAX_PIXELS = 250_000_000
MAX_PHRASES_PER_CALL = 200_000
MAX_PHRASE_LENGTH = 2_000  # characters, in an annotation file
MAX_REGIONS_PER_IMAGE = 5_000
MAX_TILES = 8  # across a photo
MAX_COORDINATE = 1_000_000  # pixels
