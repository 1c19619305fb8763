"""The other ways in which people write an English name."""

import re

from dbnet_mm.text.wordings import bare_phrase

_IRREGULAR = {
    "person": "people",
    "child": "children",
    "man": "men",
    "woman": "women",
    "mouse": "mice",
    "goose": "geese",
    "foot": "feet",
    "tooth": "teeth",
    "knife": "knives",
    "leaf": "leaves",
    "shelf": "shelves",
    "wolf": "wolves",
    "calf": "calves",
    "tomato": "tomatoes",
    "potato": "potatoes",
    "cactus": "cacti",
    "nucleus": "nuclei",
    "bacterium": "bacteria",
    "larva": "larvae",
}
_OTHER = _IRREGULAR | {plural: singular for singular, plural in _IRREGULAR.items()}
# The noun of "worker with a helmet" is "worker".
_NOUN = re.compile(r"(.*?)([^\W\d_]*)((?: (?:with|without|of|in|on|at) .*)?)", re.DOTALL)
FORMS = 6


def _other_numbers(noun: str) -> list[str]:
    """The plural, or the singular. Where spelling cannot tell, both guesses."""
    if noun.endswith("ies"):
        return [f"{noun[:-3]}y", noun[:-1]]
    if noun.endswith(("ses", "xes", "ches", "shes")):
        return [noun[:-2], noun[:-1]]
    if noun.endswith(("s", "x", "ch", "sh")):
        return [f"{noun}es", noun[:-1] if re.search("[^su]s$", noun) else f"{noun}s"]
    return [f"{noun[:-1]}ies" if re.search("[^aeiou]y$", noun) else f"{noun}s"]


def forms_of(name: str) -> list[str]:
    """``FORMS`` phrases for one thing: the name, in the other number, and with each article."""
    bare = bare_phrase(name)
    start, noun, rest = _NOUN.fullmatch(bare).groups()  # type: ignore[union-attr]
    others = [*filter(None, [_OTHER.get(noun)]), *_other_numbers(noun)] if noun else []
    numbers = [f"{start}{other}{rest}" for other in others[:2]]
    article = "an" if bare.startswith(tuple("aeiou")) else "a"
    forms = [name, *numbers, bare, f"{article} {bare}", f"the {bare}"]
    return forms + [name] * (FORMS - len(forms))
