"""Whisper's languages, in the order of their tokens. Only large-v3 and later have the last."""

from collections.abc import Mapping

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

_LISTED = """
en english, zh chinese, de german, es spanish, ru russian, ko korean, fr french, ja japanese, pt portuguese,
tr turkish, pl polish, ca catalan, nl dutch, ar arabic, sv swedish, it italian, id indonesian, hi hindi,
fi finnish, vi vietnamese, he hebrew, uk ukrainian, el greek, ms malay, cs czech, ro romanian, da danish,
hu hungarian, ta tamil, no norwegian, th thai, ur urdu, hr croatian, bg bulgarian, lt lithuanian, la latin,
mi maori, ml malayalam, cy welsh, sk slovak, te telugu, fa persian, lv latvian, bn bengali, sr serbian,
az azerbaijani, sl slovenian, kn kannada, et estonian, mk macedonian, br breton, eu basque, is icelandic,
hy armenian, ne nepali, mn mongolian, bs bosnian, kk kazakh, sq albanian, sw swahili, gl galician, mr marathi,
pa punjabi, si sinhala, km khmer, sn shona, yo yoruba, so somali, af afrikaans, oc occitan, ka georgian,
be belarusian, tg tajik, sd sindhi, gu gujarati, am amharic, yi yiddish, lo lao, uz uzbek, fo faroese,
ht haitian creole, ps pashto, tk turkmen, nn nynorsk, mt maltese, sa sanskrit, lb luxembourgish, my myanmar,
bo tibetan, tl tagalog, mg malagasy, as assamese, tt tatar, haw hawaiian, ln lingala, ha hausa, ba bashkir,
jw javanese, su sundanese, yue cantonese
"""
LANGUAGES = dict(entry.strip().split(" ", 1) for entry in _LISTED.split(","))
_STANDARD_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}


def language_code(value: object, known: Mapping[str, str]) -> str | None:
    """From `en`, `en-US` or `English`. None asks for it to be detected."""
    asked = checks.text("language", "" if value is None else value, 100).strip().lower()
    if asked in ("", "auto"):
        return None
    tag = asked.replace("_", "-").split("-")[0]
    for code, name in known.items():
        if asked == name or _STANDARD_CODES.get(tag, tag) == code:
            return code
    raise InvalidRequest(
        f"unknown language {checks.shown(value)}; this model has: {', '.join(sorted(known))}"
    )
