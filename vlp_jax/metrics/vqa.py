"""The official accuracy of VQA, which compares an answer with the votes of ten people.

The rules are those of the benchmark's evaluation code (GT-Vision-Lab/VQA, `vqaEval.py`).
"""

import collections
import functools
import re
from collections.abc import Sequence

VOTERS = 10  # A question with so many answers, or more, has votes.
_ENOUGH_VOTES = 3

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_GROUPED_DIGITS = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# The benchmark mends these if they lack one apostrophe. It leaves out others, such as it's and we'll.
_CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't
    could've might've must've not've should've they've we've what've where've who've would've you've
    he'd how'd it'd somebody'd someone'd something'd there'd they'd where'd who'd you'd
    how'll it'll somebody'll someone'll something'll they'll what'll who'll why'll you'll
    he's how's somebody's someone's that's there's what's when's where's who's why's
    there're they're what're why're you're
    couldn't've hadn't've mightn't've shouldn't've wouldn't've
    he'd've it'd've she'd've somebody'd've someone'd've something'd've there'd've they'd've we'd've who'd've you'd've
    ma'am o'clock 'ow's'at 'twas y'all y'all'll y'all'd've
""".split()  # noqa: SIM905
_REPLACEMENTS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    **{
        word[:place] + word[place + 1 :]: word
        for word in _CONTRACTIONS
        for place, character in enumerate(word)
        if character == "'"
    },
}


@functools.lru_cache(2**16)
def normalise(answer: str) -> str:
    """Return an answer in lower case, without punctuation and articles, and with digits for the numbers up to ten."""
    drops_all_marks = bool(_GROUPED_DIGITS.search(answer))
    text = answer
    for mark in _MARKS:
        is_dropped = drops_all_marks or f"{mark} " in answer or f" {mark}" in answer
        text = text.replace(mark, "" if is_dropped else " ")
    words = _FULL_STOP.sub("", text).lower().split()
    return " ".join(_REPLACEMENTS.get(word, word) for word in words if word not in _ARTICLES)


def accuracy(agreeing: int, voters: int) -> float:
    """Return the accuracy of an answer that so many of the voters gave.

    It is the mean, over each way to leave one voter out, of a third for each agreeing vote, up to 1.
    """
    without_a_supporter = min(agreeing - 1, _ENOUGH_VOTES)
    without_another = min(agreeing, _ENOUGH_VOTES)
    return (agreeing * without_a_supporter + (voters - agreeing) * without_another) / (_ENOUGH_VOTES * voters)


def vote_scores(questions: Sequence[Sequence[str]]) -> list[dict[str, float]]:
    """Return the accuracy of each right answer to each question, which is given as its votes.

    The benchmark normalises nothing if the votes are unanimous. So an answer such as "t-shirt" may be the only right
    spelling for one question, and count as "t shirt" for others. Those others then list both.
    """
    unusual_spellings = collections.defaultdict(list)  # by their normal form
    for answer in dict.fromkeys(votes[0] for votes in questions if _is_unanimous(votes)):
        if normalise(answer) != answer.lower():
            unusual_spellings[normalise(answer)].append(answer)

    def scores(votes: Sequence[str]) -> dict[str, float]:
        if _is_unanimous(votes):
            return {votes[0]: 1.0}
        counts = collections.Counter(map(normalise, votes))
        return {
            spelling: accuracy(count, len(votes))
            for answer, count in counts.most_common()
            for spelling in (answer or _ARTICLES[0], *unusual_spellings.get(answer, ()))  # Nothing is left of "a".
        }

    return [scores(votes) for votes in questions]


def _is_unanimous(votes: Sequence[str]) -> bool:
    return len(set(votes)) == 1
