"""From annotation files to training and test samples.

A reader per format gives ``Annotations``; ``build`` cleans them into one ``PhraseTable``;
``cache`` stores it; ``dataset`` serves it.
"""
