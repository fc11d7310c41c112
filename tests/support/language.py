"""A lexicon and a language model of four words."""

LEXICON = "TO T UW\nTWO T UW\nTOOT T UW T\nA AH\nA(2) EY\n"


ARPA = """a comment
\\data\\
ngram 1=7
ngram 2=3

\\1-grams:
-99 <s> -0.5
-0.7 </s>
-0.6 TO -0.2
-0.8 TWO -0.3
-0.9 TOOT
-0.5 A -0.1
-2 ABSENT

\\2-grams:
-0.2 <s> A
-0.1 A TWO
-0.3 TWO </s>
\\end\\
"""


def lang_command(folder, lexicon=LEXICON, arpa=ARPA):
    """Write the two files in `folder`, and return the command that makes `folder/lang` of them."""
    (folder / "lexicon.txt").write_text(lexicon)
    (folder / "lm.arpa").write_text(arpa)
    return (
        "lang",
        f"--lexicon={folder}/lexicon.txt",
        f"--lm={folder}/lm.arpa",
        f"--dir={folder}/lang",
    )
