"""The writing systems that put no spaces between words, as ranges for a regular expression's character class."""

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3005\u3006\u3041-\u30ff\u31f0-\u31ff\uff66-\uff9f"
_THAI, _LAO, _TIBETAN, _BURMESE, _KHMER = (
    "\u0e00-\u0e7f",
    "\u0e80-\u0eff",
    "\u0f00-\u0fff",
    "\u1000-\u109f",
    "\u1780-\u17ff",
)
UNSPACED = HAN + _KANA + _THAI + _LAO + _TIBETAN + _BURMESE + _KHMER
