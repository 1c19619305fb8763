"""How many words the spelling rule corrects, and a random sample to judge in context.

Run as: python benchmarks/spelling.py FOLDER [--seed N], on a folder of Visual Genome phrases.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

from common import print_table, real_phrases

from dbnet_mm.text.normalize import tidy_phrase
from dbnet_mm.text.spelling import find_corrections, open_dictionary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, default=100, help="how many corrections to show")
    args = parser.parse_args()

    phrases = Counter(map(tidy_phrase, real_phrases(args.folder)))
    corrections = find_corrections(list(phrases), list(phrases.values()), open_dictionary())
    print(f"{len(corrections):,} distinct words corrected in {phrases.total():,} phrases\n")

    first_use: dict[str, str] = {}
    for phrase in phrases:
        for word in phrase.lower().split():
            first_use.setdefault(word, phrase)
    count = min(args.sample, len(corrections))
    sample = random.Random(args.seed).sample(sorted(corrections), count)
    rows = ([word, corrections[word], first_use[word]] for word in sample)
    print_table(["Word", "Correction", "First phrase with the word"], rows)


if __name__ == "__main__":
    main()
