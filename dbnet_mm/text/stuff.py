"""Phrases that name "stuff" rather than things, which detection queries leave out."""

from dbnet_mm.text.normalize import words_of

STUFF = frozenset(
    """air background ceiling cloud clouds dirt floor fog grass gravel ground ice land mud ocean
    pavement sand sea skies sky snow soil water""".split()
)
QUALIFIERS = frozenset(
    """a an the this that some is are of in on and with very area patch part
    black blue brown gray green grey white bright dark light pale
    calm clear cloudy deep dry overcast shallow wet""".split()
)


def is_stuff(phrase: str) -> bool:
    """True for 'the sky is blue' and 'white clouds in the sky', not for 'a kite in the sky'."""
    rest = set(words_of(phrase)) - QUALIFIERS
    return bool(rest) and rest <= STUFF
