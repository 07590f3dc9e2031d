"""The words of a caption, as the caption metrics count them.

English is split as COCO's scorer splits it, with the Penn Treebank tokeniser of Stanford's CoreNLP. In a script that
puts no spaces between words, each character counts as one.
"""

import functools
import re
import unicodedata

# The scripts without spaces, as ranges for a regular expression's character class.
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3005\u3006\u3041-\u30ff\u31f0-\u31ff\uff66-\uff9f"
_THAI = "\u0e00-\u0e7f"
_LAO = "\u0e80-\u0eff"
_TIBETAN = "\u0f00-\u0fff"
_BURMESE = "\u1000-\u109f"
_KHMER = "\u1780-\u17ff"
UNSPACED = HAN + _KANA + _THAI + _LAO + _TIBETAN + _BURMESE + _KHMER

# The Penn Treebank's rules for English.
_ABBREVIATIONS = (
    "mr|mrs|ms|dr|prof|jr|sr|rev|sgt|lt|col|capt|gen|gov|sen|st|ave|blvd|rd|mt|ft|sq|bldg|dept|univ|inc|co|corp|ltd"
    "|bros|etc|vs|jan|feb|mar|apr|jun|jul|aug|sep|sept|oct|nov|dec|mon|tue|tues|wed|thu|thurs|fri"
)
_SENTENCE_OPENERS = "A|An|The|This|That|These|There|It|He|She|We|They|One|Some|Many|In|At|But"
_FRACTIONS = {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
# The space inside a token ("1 1/2") is unbreakable, so that ROUGE-L counts one word there.
_SPELLING = str.maketrans(_FRACTIONS | _BRACKETS | {"£": "#", "€": "$", "¢": "cents", " ": "\xa0", "\n": " "})
_PLAIN = {
    **dict.fromkeys("\u2018\u2019\u201b", "'"),
    **dict.fromkeys("“”„‟«»\u201a\u2039\u203a", '"'),
    **dict.fromkeys("\u2010\u2011", "-"),
    **dict.fromkeys("\u2012\u2013\u2014\u2015…\ufe0e\ufe0f", " "),  # Dashes, the ellipsis, emoji style selectors.
    "\xad": "",
}

_COMBINING = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")  # `\w` lacks them.
_ALNUM = rf"[^\W_{''.join(_FRACTIONS)}]"
_LETTER = rf"[^\W\d_{''.join(_FRACTIONS)}]"
_END = rf"(?!{_ALNUM})"
_NOT = rf"(?i:n't){_END}"
_PIECE = rf"(?:(?i:[dlo])'(?={_LETTER}{{2}}))?(?:(?!{_NOT}){_ALNUM}[{_COMBINING}]*+)++"
_JOINT = "|".join(
    [
        r"[-/_]",
        rf"(?<={_LETTER})\.(?={_LETTER})",
        r"(?<=\d)[.,:](?=\d)",
        r"(?<=[A-Z])&(?=[A-Z])",
        r"(?i:(?<=[a-z][aeiouy])'(?=[aeiou]))",  # ma'am
    ]
)
# The first rule to match wins, and what none matches is deleted. Time is linear because a rule that fails has read
# either a bounded stretch or one that a later rule consumes.
_RULES = [
    rf"(?i:can(?=not{_END})|(?:gon|wan)(?=na{_END})|got(?=ta{_END})|(?:gim|lem)(?=me{_END}))(?!\w++[-/]\w)",
    r"[A-Za-z]++(?!\S)",  # Only for speed: nearly every token ends here.
    r"(?i:https?)://[\w./~%?=&#:+@-]*[\w/]",
    r"\w[\w.+-]{0,63}+@\w++(?:[.-]\w++)*+",
    r"</?[A-Za-z][\w-]*+>",
    rf"[:;=]-?[()]{_END}",
    r"(?i:-[lr][rsc]b-)",
    rf"\d{{1,4}} \d{{1,4}}/\d{{1,4}}{_END}",
    rf"[A-Za-z](?=\.\s++(?:{_SENTENCE_OPENERS})\s)",  # This full stop ends a sentence, not an initial.
    rf"(?:[A-Za-z]\.)++(?!{_LETTER})",
    rf"(?i:{_ABBREVIATIONS})\.(?!{_LETTER})",
    r"(?i:no)\.(?=\s?\d)",
    _NOT,
    rf"(?i:'n'|'(?:s|m|d|re|ve|ll|n|em|till?|cause|[2-9]0s){_END})",
    rf"(?i:'t(?=(?:is|was){_END})|y'(?=all{_END}))",
    rf"{_PIECE}(?:(?:{_JOINT}){_PIECE})*+",
    r"[!?]{2,}",
    r"""[^.?!,:;'"`-]""",
]
_TOKEN = rf" ?(?=\S)({'|'.join(_RULES)})"  # It is slow to compile, so `re` does that on first use.

# Text in other languages is first brought into a form that those rules can read.
_BASIC_PLANE = range(0x10000)  # Reading it takes a while, so the tables that need it are made on first use.
_JOINER = re.compile("(?<=[\u0600-\u0dff])[\u200c\u200d]")  # Arabic and Indic scripts have them inside words.


@functools.cache
def combining_marks() -> str:
    """Return all accents, vowel signs and tone marks that join the character before them."""
    return "".join(char for char in map(chr, _BASIC_PLANE) if unicodedata.category(char).startswith("M"))


@functools.cache
def _punctuation_to_spaces() -> dict[int, str]:
    """Return a translation of other languages' punctuation, such as a Chinese comma or a Hindi full stop."""
    foreign = (
        char for char in map(chr, _BASIC_PLANE) if char in "¡¿" or "\u0370" <= char < "\u2000" or char >= "\u3000"
    )
    return {ord(char): " " for char in foreign if unicodedata.category(char).startswith("P")}


def scored_words(text: str) -> str:
    """Return a caption's lower-cased words without punctuation, joined by spaces. English gets COCO's tokenisation."""
    if text.isascii():
        return tokenize(text)
    text = _JOINER.sub("", unicodedata.normalize("NFC", text))
    return tokenize(split_unspaced(text.translate(_punctuation_to_spaces())))


def split_unspaced(text: str) -> str:
    """Make a word of each character of a script without spaces, together with its vowel and tone marks."""
    spaced, count = re.subn(f"[{UNSPACED}][{combining_marks()}]*", r" \g<0> ", text)
    return " ".join(spaced.split()) if count else text


def tokenize(text: str) -> str:
    """Return the lower-cased Penn Treebank tokens joined by spaces, less the punctuation that COCO's scorer deletes."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(map(_plain, text))
    return "\n".join(re.findall(_TOKEN, text)).lower().translate(_SPELLING)


def _plain(char: str) -> str:
    """Replace a typographic character by its plain form, and one that is dropped by a space."""
    if char in _PLAIN:
        return _PLAIN[char]
    # CoreNLP drops what it has no rule for, which includes the emoji beyond the basic plane.
    return char if char.isprintable() and (char <= "\uffff" or char.isalnum()) else " "
