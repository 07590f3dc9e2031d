"""How the training captions are written, so that a captioner's words become a sentence that people can use.

An uncased tokeniser forgets capitals and perhaps accents, and some tokenisers make Chinese commas Latin ones.
A *token* here is a word, a punctuation mark, or a character of a script without spaces.
"""

import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from vlp_jax.metrics.words import UNSPACED, combining_marks

_UNSPACED = re.compile(f"[{UNSPACED}]")
_WIDE_STOPS = "\u3002\uff01\uff1f\uff0e"
_STOPS = ".!?\u0964\u06d4\u061f\u0589\u1362\u17d4\u104b" + _WIDE_STOPS  # Those of Hindi, Urdu, Amharic and others too.
_PAUSES = ",;:-\u2013\u2014\u3001\uff0c\uff1b\uff1a\u060c"
_CLOSERS = "\"')]\u00bb\u00ab\u201c\u201d\u2019\u300d\u300f\uff09"
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"

_SPACE_BEFORE_STOP = re.compile(r" ([.,])(?!\d)")
_STRAY_SPACES = [  # What to mend in any caption.
    (_SPACE_BEFORE_STOP, r"\1"),
    (re.compile(r"(?<!\.)[.,]\.(?!\.)"), "."),
    (re.compile(",,+"), ","),
]
_TOKENISED_SPACES = [  # What else to mend if the training captions have a space around every mark, as Flickr's do.
    (re.compile(r" ([!?;:%)\]])"), r"\1"),
    (re.compile(r"([(\[¿¡]) "), r"\1"),
    (re.compile(r'" ?([^"]*?) ?"'), r'"\1"'),
    (re.compile(r"(?i) n ?(['\u2019]) ?t\b"), r"n\1t"),
    (re.compile(r"(?i)(?<=\w) ?(['\u2019]) ?(s|t|d|m|re|ve|ll)\b"), r"\1\2"),
    (re.compile(r"(?i)(?<!['\u2019])\b([cdjlmnst]|qu) ?(['\u2019]) "), r"\1\2"),
]

_FEWEST_STOPS = 0.2  # With a smaller share of captions that end in a stop, none is added.
_FEWEST_ENDINGS = 0.08  # A word can end a caption if this share of its uses do.
_AGREEMENT = 0.9  # A neighbour decides a word's form if this share of their meetings agree.
_LONGEST_ABBREVIATION = 3
_FIRST_WORD_VOTE = 0.001  # A sentence's first word has a capital anyway, so it counts only if there is no other use.


@dataclasses.dataclass(frozen=True)
class Spelling:
    """The capitals, accents and punctuation of some texts. Its keys are tokens as a tokeniser writes them."""

    forms: dict[str, str]  # The usual form of each token that the tokeniser changes.
    before: dict[str, str]  # The form of TOKEN in "TOKEN NEXT", if that is not the usual one: "new york".
    after: dict[str, str]  # Likewise in "PREVIOUS TOKEN".
    endings: tuple[str, ...]  # The words that often end a caption.
    stop: str  # The mark that ends a caption, or "" if they have none.
    tokenised: bool  # The texts have spaces around all their punctuation.

    def sentence(self, text: str, *, cut: bool = False) -> str:
        """Return a tokeniser's text as people write it. One that was `cut` at a length limit loses its loose end."""
        text = " ".join(text.replace("\N{REPLACEMENT CHARACTER}", "").split()).lstrip(_STOPS + _PAUSES + " ")
        endings = frozenset(self.endings)
        stop = self.stop
        if cut and not _has_stop(text):
            whole = _whole_part(text, endings)
            text, stop = (whole, stop) if whole else (text, _ELLIPSIS)

        text = self._respelt(text, endings)
        for pattern, replacement in _STRAY_SPACES + (_TOKENISED_SPACES if self.tokenised else []):
            text = pattern.sub(replacement, text)
        text = unicodedata.normalize("NFC", text.rstrip(_PAUSES + " "))
        return text + stop if text and not _has_stop(text) else text

    def _respelt(self, text: str, endings: Collection[str]) -> str:
        """Give each token its form, and each sentence its capital."""
        matches = list(_token_pattern().finditer(text))
        tokens = [match[0] for match in matches]
        first_words = set(_first_words(matches, tokens, endings))
        forms = []
        for place, token in enumerate(tokens):
            with_next, with_previous = _contexts(tokens, place)
            form = self.before.get(with_next) or self.after.get(with_previous) or self.forms.get(token, token)
            if place in first_words and form.islower():  # "iPhone" stays.
                form = form[0].title() + form[1:]
            forms.append(form)
        remaining = iter(forms)
        return _token_pattern().sub(lambda _: next(remaining), text)


def learn_spelling(texts: Iterable[str], rewrite: Callable[[list[str]], list[str]]) -> Spelling:
    """Learn how texts are written. `rewrite` returns tokens as they come back from the tokeniser."""
    texts = [unicodedata.normalize("NFC", " ".join(text.split())) for text in texts]
    texts = [text.lower() if _is_in_capitals(text) else text for text in texts if text]
    distinct = list({token for text in texts for token in _token_pattern().findall(text)})
    key_of = {token: key or token for token, key in zip(distinct, rewrite(distinct), strict=True)}
    endings = _endings([key_of[token] for token in _token_pattern().findall(text)] for text in texts)

    votes: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for keys, place, form, is_first in _uses(texts, key_of, endings):
        votes[keys[place]][form] += _FIRST_WORD_VOTE if is_first else 1
    # Of forms with equal votes, the one in lower case wins.
    usual = {key: max(by_form, key=lambda form: (by_form[form], form)) for key, by_form in votes.items()}

    before: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    after: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for keys, place, form, is_first in _uses(texts, key_of, endings):
        if len(votes[keys[place]]) > 1 and not is_first:
            with_next, with_previous = _contexts(keys, place)
            before[with_next][form] += 1
            after[with_previous][form] += 1

    stops = collections.Counter(text[-1] for text in texts if text[-1] in _STOPS)
    spaced = sum(len(_SPACE_BEFORE_STOP.findall(text)) for text in texts)
    return Spelling(
        forms={key: form for key, form in usual.items() if form != key},
        before=_exceptions(before, usual, side=0),
        after=_exceptions(after, usual, side=1),
        endings=tuple(sorted(endings)),
        stop=stops.most_common(1)[0][0] if stops and stops.total() >= _FEWEST_STOPS * len(texts) else "",
        tokenised=2 * spaced > sum(text.count(".") + text.count(",") for text in texts),
    )


def _is_in_capitals(text: str) -> bool:
    """Say whether a text is all in capitals. A Chinese one with a Latin capital or two is not."""
    return text.isupper() and 2 * sum(map(str.isupper, text)) > sum(map(str.isalpha, text))


def _uses(
    texts: Iterable[str], key_of: Mapping[str, str], endings: Collection[str]
) -> Iterator[tuple[list[str], int, str, bool]]:
    """Yield for each token its text's keys, its place, its form in mid-sentence, and whether it begins a sentence."""
    for text in texts:
        matches = list(_token_pattern().finditer(text))
        keys = [key_of[match[0]] for match in matches]
        first_words = set(_first_words(matches, keys, endings))
        for place, match in enumerate(matches):
            form, is_first = match[0], place in first_words
            if is_first and form.istitle() and not keys[place].istitle():  # A cased model's own capital is kept.
                form = form.lower()
            yield keys, place, form, is_first


def _contexts(tokens: Sequence[str], place: int) -> tuple[str, str]:
    """Return a token with the next one, and with the previous one. Beyond the text's ends, that is ""."""
    previous = tokens[place - 1] if place else ""
    following = tokens[place + 1] if place + 1 < len(tokens) else ""
    return f"{tokens[place]} {following}", f"{previous} {tokens[place]}"


def _exceptions(votes: Mapping[str, collections.Counter[str]], usual: Mapping[str, str], side: int) -> dict[str, str]:
    """Return the pairs of tokens in which the one at `side` has another form than its usual one."""
    exceptions = {}
    for pair, by_form in votes.items():
        keys = pair.split(" ")
        if len(keys) != 2:
            continue
        form, count = by_form.most_common(1)[0]
        # A single use may be a slip, unless it is beside a name.
        is_attested = count > 1 or usual.get(keys[1 - side], "").istitle()
        if form != usual[keys[side]] and is_attested and count >= _AGREEMENT * by_form.total():
            exceptions[pair] = form
    return exceptions


def _first_words(matches: Sequence[re.Match[str]], keys: Sequence[str], endings: Collection[str]) -> Iterator[int]:
    """Yield the places of the words that begin sentences."""
    is_due = True
    for place, key in enumerate(keys):
        if is_due and key[0].isalnum():
            is_due = False
            yield place
        is_due = is_due or _ends_sentence(matches, keys, place, endings)


def _ends_sentence(matches: Sequence[re.Match[str]], keys: Sequence[str], place: int, endings: Collection[str]) -> bool:
    """Say whether a token is a stop, and not the point of "3.5" or "St. Louis"."""
    if keys[place] not in _STOPS or not place:
        return False
    if keys[place] != ".":
        return True
    is_spaced = matches[place].string.startswith(" ", matches[place].end())
    return is_spaced and (len(keys[place - 1]) > _LONGEST_ABBREVIATION or keys[place - 1] in endings)


def _has_stop(text: str) -> bool:
    return text.rstrip(_CLOSERS + " ").endswith((*_STOPS, _ELLIPSIS))


def _word_at(tokens: Sequence[str], place: int) -> str:
    """Return the word that ends at a token. Without spaces, two characters stand in for it."""
    return "".join(tokens[max(place - 1, 0) : place + 1]) if _UNSPACED.match(tokens[place]) else tokens[place]


def _endings(texts: Iterable[Sequence[str]]) -> frozenset[str]:
    """Return the words that often end a text, given the tokens of each."""
    uses: collections.Counter[str] = collections.Counter()
    last: collections.Counter[str] = collections.Counter()
    for tokens in texts:
        words = [_word_at(tokens, place) for place, token in enumerate(tokens) if token[0].isalnum()]
        uses.update(words)
        last.update(words[-1:])
    return frozenset(word for word, count in last.items() if count >= _FEWEST_ENDINGS * uses[word])


def _whole_part(text: str, endings: Collection[str]) -> str:
    """Return a cut text's whole sentences, or else its longest start that could be a caption, or else ""."""
    matches = list(_token_pattern().finditer(text))
    tokens = [match[0] for match in matches]
    places = range(len(tokens) - 1, len(tokens) // 3 - 1, -1)  # To keep less would lose what the caption says.
    stops = (place for place in places if _ends_sentence(matches, tokens, place, endings))
    last_words = (place for place in places if _word_at(tokens, place) in endings)
    for place in itertools.chain(stops, last_words):
        start = text[: matches[place].end()]
        if start.count('"') % 2 == 0 and start.count("(") <= start.count(")"):
            return start
    return ""


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    marks = combining_marks()
    return re.compile(rf"[{UNSPACED}][{marks}]*|(?:(?![{UNSPACED}])[\w{marks}\u200c\u200d])+|\S")
