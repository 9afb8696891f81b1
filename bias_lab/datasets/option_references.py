"""Patterns for options that refer to other options, and so restrict permutations."""

# ruff: noqa: RUF001 (the patterns are multilingual)

import re

_LABEL = r"(?:\(?[A-H]\)?|\([a-h]\))"
_CONJUNCTION = r"(?:und|oder|noch|et|ou|ni|y|e|o|nem|en|i|ve|dan|và|и|или|ни|और|و|和|与|與|及|或|と|와|과)"
_QUANTIFIER = (
    r"(?:tod[oa]s|ningun[oa]|amb[oa]s|nenhuma?|tou(?:te)?s|aucune?|tutt[ei]|nessun[oa]|alle|alles|"
    r"keine[rs]?|keins|beide|geen|все|всё|ни один|ни одно|ничего|нет|wszystkie|żadn[ae]|żaden|semua)"
)
_PRECEDING = (
    r"(?:anterior(?:es)?|acima|ci-dessus|précédent|ces (?:réponses|propositions)|precedent[ei]|sopra\b|"
    r"oben|obige|genannten|vorherigen|bovenstaande|(?:выше)?перечисленн|вышеуказанн|powyższ|di atas|"
    r"(?:las|as) (?:opciones|respuestas|alternativas)|les réponses|le risposte|antworten|ответ|вариант|"
    r"son correctas|es correcta|estão corretas)"
)
# "All of the above": its meaning is unchanged if it keeps its position while the others are permuted.
COLLECTIVE_REFERENCE = re.compile(
    r"(?i)\b(?:all|none|both|n?e?ither|any|each|some|one|two) (?:of )?(?:the )?"
    r"(?:above|below|preceding|foregoing)\b"
    r"|\bthe (?:above|foregoing)\b|\b(?:listed|mentioned|given) (?:above|below)\b"
    r"|^(?:all|none|both|n?either|any|each) of (?:these|them|those)\b"
    r"|\b(?:all|none|both|n?either|any) (?:of )?(?:the|these) (?:\w+ )?(?:options|answers|choices)\b"
    r"|^(?:both|neither|beides?|amb[oa]s|les deux|entramb[ei]|hepsi|hiçbiri)\W*$"
    rf"|^{_QUANTIFIER} (?:\S+ ){{0,3}}{_PRECEDING}"
    r"|^(?:以上|上述|上記|前述).{0,6}(?:都|均|皆|全|すべて|いずれ|どれ)|^(?:都不?[是对對]|均不?正确)\W*$"
    r"|^(?:위|상기)의? ?.{0,8}(?:모두|모든|없)|^(?:उपरोक्त|उपर्युक्त|इनमें से) "
    r"|(?:جميع|كل|لا شيء) (?:ما|مما) (?:سبق|ذكر)|^yukarıdakilerin |^tất cả .{0,20}trên"
)
# "Both A and B": any permutation may change its meaning.
LABEL_REFERENCE = re.compile(
    r"(?i:^(?:both|n?either|only|options?) \(?[a-h]\)?(?:,| and| n?or| &) \(?[a-h]\b"
    r"|^\(?[a-h]\)?(?:,? \(?[a-h]\)?)*,? (?:and|n?or|&) \(?[a-h]\)?(?: only| both)?\W*$"
    r"|^both [1-9] and [1-9]\W*$)"
    rf"|^{_LABEL}(?:, {_LABEL})*,? (?:and|n?or|&) {_LABEL} (?:both|are)\b"
    rf"|\b(?:[Oo]ption|[Cc]hoice|[Aa]nswer)s? {_LABEL}(?!\w)"
    rf"|^(?i:(?:sowohl|weder|nur|beide|tanto|amb[oa]s|solo|sólo|ni|sia|и|ни|только) )?{_LABEL}"
    rf"(?:[,、] ?{_LABEL})*(?: (?:{_CONJUNCTION}|als auch|como|che) "
    rf"| ?[和与與及或と와과、] ?){_LABEL}(?![A-Za-z])"
    r"(?:\W*$|都|均|皆|の両方| 모두| दोनों| (?:sind|sont|son|são|sono)\b)"
)
