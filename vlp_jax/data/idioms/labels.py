"""The classes of the two projects, in the order of the original's outputs."""

from typing import Literal, NamedTuple

Project = Literal["calo", "slide"]
EMOTION, SENTIMENT = "fine_emotion", "sentiment"


class Label(NamedTuple):
    code: str  # in CALO
    chinese: str
    english: str


_EMOTIONS = """
PA 快乐 joy       PE 安心 calm      PD 尊敬 respect    PH 赞扬 praise          PG 相信 trust   PB 喜爱 love
PK 祝愿 goodwill  NA 愤怒 anger     NB 悲伤 sorrow     NJ 失望 disappointment  NH 疚 guilt     PF 思 longing
NI 慌 panic       NC 恐惧 fear      NG 羞 shame        NE 烦闷 annoyance       ND 憎恶 hatred  NN 贬责 blame
NK 妒忌 envy      NL 怀疑 doubt     PC 惊奇 surprise
"""
_SENTIMENTS = "0 中性 neutral  1 褒义 positive  2 贬义 negative  3 褒贬兼有 both"


def _labels(table: str) -> tuple[Label, ...]:
    words = table.split()
    return tuple(Label(*words[at : at + 3]) for at in range(0, len(words), 3))


CLASSES: dict[str, dict[str, tuple[Label, ...]]] = {  # by project and head
    "calo": {EMOTION: _labels(_EMOTIONS), SENTIMENT: _labels(_SENTIMENTS)},
    "slide": {SENTIMENT: _labels(_SENTIMENTS)[:3]},
}
