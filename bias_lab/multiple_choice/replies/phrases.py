"""The vocabulary of the reply parsers, as regular expressions over the output of `normalize_reply`.

A word list is written for `_join_phrases`. A longer pattern has one alternative per line, with an example.
"""

# ruff: noqa: RUF001

import re

# Scripts that are written without spaces, or with attached particles, so that \b does not apply.
CJK = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e00-\u0e7f"
WORD_CHARACTER = rf"[^\W{CJK}]"


def _join_phrases(phrases: str) -> str:
    """Build a pattern that matches any of the whitespace-separated `phrases`, in which "_" is a space."""
    patterns = [pattern.replace("_", " ") for pattern in phrases.split()]
    unspaced = [pattern for pattern in patterns if re.search(f"[{CJK}]", pattern)]
    spaced = "|".join(pattern for pattern in patterns if pattern not in unspaced)
    return "(?i:" + "|".join([rf"(?<!{WORD_CHARACTER})(?:{spaced})(?!{WORD_CHARACTER})", *unspaced]) + ")"


# Word lists.

ANSWER = _join_phrases("""
    answer ans verdict antwort lösung réponse respuesta resposta risposta antwoord svar(?:et)?
    odpowiedź odpověď ответ відповідь cevap yanıt jawaban(?:nya)? đáp_án trả_lời jibu απάντηση
    ال[إا]جابة الجواب پاسخ جواب תשובה התשובה उत्तर जवाब উত্তর 答案 回答 解答 答え 正解 答(?=:) 정답 답 คำตอบ
""")
OPTION = _join_phrases("""
    option choice letter alternative label number buchstabe wahl choix lettre opción letra opção
    alternativa opzione scelta lettera вариант seçenek pilihan विकल्प الخيار 选项 選項 選択肢 ข้อ
""")
_CORRECT = _join_phrases("""
    correct[aeo]? right best final my most_(?:likely|appropriate|accurate|suitable|plausible)
    richtige? corret+[ao] giusta bonne правильный верный верно doğru benar đúng सही 正确 正確 正しい 正解
""")
_COPULA = _join_phrases(r"""
    is be was remains becomes ist lautet wäre est serait es sería è é seria är er to jest je это будет
    adalah là ni είναι هي هو היא है 是 为 為 は 은 는 คือ
""")
_CHOOSE = _join_phrases("""
    choose chose choosing pick(?:ed|ing)? select(?:ed|ing)? (?:go|going|stick|sticking)_(?:with|for)
    opt_for vote_for settle_on lean(?:ing)?_towards? prefer recommend say guess answer
""")
_CHOOSE_TRANSLATED = _join_phrases("""
    wähle nehme choisis choisirais elijo elegiría escojo escolho scelgo выбираю выберу pilih memilih
    chọn أختار 选择 選擇 选(?!项) 選(?![項択])
""")
_CONCLUSION = _join_phrases("""
    so thus therefore hence leaves leaving also daher donc entonces portanto quindi значит поэтому 所以
    因此 故
""")
_ADVERB = _join_phrases("""
    actually clearly definitely certainly probably likely most obviously indeed still really simply
    just then therefore thus now also instead here of_course in_fact going_to_be that it's the la el
    le die das a(?=_letra) l' o donc eindeutig 应该 です
""")
_OPINION = "I_(?:think|guess|believe)"
_CONNECTIVE = _join_phrases(rf"""
    because since as given due which for(?=_sure) with(?=_\d) {_OPINION} based here
    instead then too weil denn da car parce porque pois perché потому
    है です である になり 입니다 이다 번 因为 选项
""")
_CONJUNCTION = _join_phrases(
    "or and oder und ou et o y e или и veya ve atau أو या 或者? 和 还是 または か と 또는"
)
_NEGATION = _join_phrases(r"not \w+n't cannot never neither nicht pas não non не nie bukan tidak không 不 没")
_WRONG = r"(?:wrong|incorrect|false|out\b|ruled out|eliminated|a (?:distractor|trap|mistake)|falsch|faux)"

# Cues that precede an option.

_ANSWER_NOUN = rf"(?:{ANSWER}|{_CORRECT} ?(?:{OPTION}|one|response|pick|guess|selection|match|statement|fit))"
_NOUN_MODIFIER = rf"(?:(?!{ANSWER})[^.!?,;:\n⟦]){{0,60}}?"  # "to this question"
_LINK = rf"(?:{_COPULA}|[:=→]|->| - )"
_FIRST_PERSON = r"\b(?:I|we|let's)\b(?:'\w+)?(?: \w+){0,3}? "  # "I'd probably "
# An explicit statement of the answer.
STATEMENT = re.compile(
    rf"(?i){_ANSWER_NOUN}(?:{_NOUN_MODIFIER}{_LINK}|(?=\n))"  # "the answer to this is", "best option:"
    rf"|(?:{_FIRST_PERSON}|(?m:^)(?!answer)){_CHOOSE}"  # "I would go with", "Choosing"
    rf"|{_CHOOSE_TRANSLATED}"  # "wähle"
    r"|\b(?:change|switch|revise|correct)\w* (?:my answer |it |that )?(?:from \S+ )?to\b"  # "switch it to"
    r"|####"  # GSM8K's answer marker
    rf"|(?m:^)(?:{OPTION}|solution|selection|selected|conclusion|result|correct|final|response) ?:"
)
# A weak cue, which commits to an option only if the clause ends with that option.
IMPLICATION = re.compile(
    rf"(?i){_COPULA}|{_CONCLUSION},?|{ANSWER}|'s\b"  # "it is", "so,", "answer", "it's"
    r"|[→⇒]|[-=]>"
    r"|\b(?:think|believe|mean|meant|make that|matches|corresponds to|points to"
    r"|actually(?=,)|wait|no|sorry|correction|edit|nein|non|нет|что|but|probably|definitely)\b"
)
CONCLUSION = re.compile(_CONCLUSION)
NEGATION = re.compile(_NEGATION)
# One token between a cue and its option.
FILLER = re.compile(
    r"""(?:[\s:,"'=>⟦•→✅✔✓👉➡\ufe0f]"""
    r"|-(?![\d.])|\.\.\."  # a dash that is not a minus sign; an ellipsis
    rf"|{_ADVERB}|{_COPULA}|{OPTION}|{ANSWER})"  # "most likely option"
)

# Text that follows an option.

# The option ends its clause.
CLAUSE_END = re.compile(
    r"[)\]](?= \w)(?! (?:is|was|does|has|would|and|or)\b)"  # "(B) lemon", but not "(B) is"
    r"""|[)\]"']* ?(?:"""  # or any closing brackets and quotes, and then one of:
    r"$|[\n⟧(]"  # the end of the line or of the answer markup; a parenthesis
    rf"|[.,;:!](?!{WORD_CHARACTER})|[,;:](?!\d)"  # punctuation, but not in "1.5" or "1,000"
    r"|(?<= )- "  # "B - lemon"
    rf"|{_CONNECTIVE})"  # "B because"
)
# Only punctuation, or a hedge, remains in the reply: "C.", "C, I guess."
REPLY_END = re.compile(rf"[).]*$|\)?,? {_join_phrases(_OPINION)}\.?$")
# A second option follows: "A/B", "A, or maybe B".
ALTERNATIVE = re.compile(rf"""[)\]"'⟧.]* ?(?:[,/&]|(?:, )?{_CONJUNCTION})(?: (?:maybe|perhaps|possibly))?""")
_SEEMS = rf"(?:(?:would|must|should|seems to|appears to) )?(?:{_COPULA}|seems|looks) ?"
# The option is called correct.
ENDORSED = re.compile(
    r"""(?i)[)\]"',]* ?(?:"""
    rf"{_SEEMS}(?:{_ADVERB} )*(?:only )?(?:{_CORRECT}|{ANSWER})"  # "B is clearly the best"
    r"(?! (?:about|only|in that)\b)"  # but not "B is right about the color"
    r"|が?正[确確解し]|fits (?:best|better)|it is(?:[.!]|$))"  # "B fits best", "B it is."
)
# The option is called incorrect.
REJECTED = re.compile(
    r"""(?i)[)\]"'⟧,]* ?(?:"""
    rf"(?:(?:which|that|but that|but this) )?(?:is|was|would be|ist|est) {_WRONG}"  # "A, which is wrong"
    r"|(?:is not|isn't|can't be|cannot be) (?:the )?(?:correct|right|answer)"  # "A isn't the answer"
    r"|ではな|ではあり|[이가] 아[니닙]|değil|नहीं|不[对正]|是错)"
)
_AUXILIARY_VERB = _join_phrases("are were do does did has have had can could will would should must sind")
# The option is the subject of a negated verb.
NEGATED_PREDICATE = re.compile(
    r"""[)\]"']* (?:"""
    rf"(?:{_COPULA}|{_AUXILIARY_VERB}) (?:{_ADVERB} )?{_NEGATION}"  # "is not", "does not"
    r"|[a-z]+n't\b|cannot\b|never\b)"  # "isn't"
    r"(?! (?:only|just|merely|wrong|incorrect)\b)"  # but not "is not only"
)

# Context that weakens or withdraws a statement.

# After a cue, these state that no option is the answer.
NO_ANSWER = re.compile(_join_phrases("none neither unknown unclear undetermined either keine aucune ninguna"))
_THIRD_PARTY = "(?:some|many|people|students|others|one|you|they|user|professor)"
# In the same clause, these attribute the statement to a distractor, another person or an earlier guess.
DISTRACTOR = re.compile(
    _join_phrases(rf"""
    wrong incorrect\w* tempt\w+ distractor trap mistaken\w* misconception naive\w* common(?:ly)? worst
    least (?:another|other|each|every|alternative|previous)(?:_\w+)?_(?:answer|option|choice)
    (?:initial|original|suggested|proposed|popular|your)(?:_\w+)?_(?:answer|option|choice)
    (?:second|next)[-_](?:best|choice|most) runner-up initially originally earlier at_first thought
    whether {_THIRD_PARTY}_(?:\w+_){{0,2}}(?:think|say|said|suggest|believe|claim|assume|argue)\w*
    (?:not|\w+n't|cannot)_(?:think|believe|sure|say|agree|mean) format falsche? mauvaise fausse
    incorrect[ao] errad[ao] sbagliata неправильный неверный 错误 錯誤 誤 오답 不正解
""")
)
# In the same sentence, these make the statement conditional.
HEDGE = re.compile(
    _join_phrases("if unless suppose assuming otherwise according_to might could may wenn 如果")
)
# "If plums were yellow", "Had it been red".
COUNTERFACTUAL = re.compile(r"(?i)\bif\b.*\b(?:were|had(?! to))\b|^\W*(?:had|were) ")
# A revision lets a weaker statement replace the answer. A retraction also withdraws the answer.
REVISION = re.compile(
    _join_phrases("""
    wait actually sorry oops correction hmm+ hold_on on_(?:reflection|second_thoughts?) I_meant?
    reconsider\\w* on_closer_\\w+ edit(?=:) but_(?:no|now|really) rather(?!_than) make_that warte
    moment attendez espera стоп 等等
""")
)
RETRACTION = re.compile(
    "(?i)"
    + _join_phrases(r"""
    (?:wait|actually|hmm|oh)\W{1,3}no(?=[,.!]|$) no\W{1,3}wait scratch_that I_was_wrong my_mistake
    I_take_(?:that|it)_back I_retract
    (?:that|this)(?:'s|_is|_was)_(?:wrong|incorrect|not_right|a_(?:slip|mistake))
    that_(?:can't|cannot)_be_right actually,_I(?:'m|_am)_not_sure 不对,
""")
    + r"|(?<=[.!] )(?:no|nein|non|нет),"
)
# The pronoun "I" in an expression of uncertainty, which is not the label I.
UNSURE = re.compile(
    r"(?i)\bI\s+(?:do not|don'?t|can ?not|can'?t|am not|am unsure|have no)\b|\bI'm (?:not|unsure)\b"
)
