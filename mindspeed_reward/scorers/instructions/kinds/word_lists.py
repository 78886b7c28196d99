"""The words that IFBench's kinds look for."""


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


CONJUNCTIONS = _listed("for and nor but or yet so")
_PERSONAL_PRONOUNS = _listed("""
    i me my myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers herself
    it its itself they them their theirs themselves
""")
_POINTING_AND_ASKING = _listed("this that these those what which who whom")
_QUANTIFIERS = _listed("all any both each some")
PRONOUNS = (
    _PERSONAL_PRONOUNS
    | _POINTING_AND_ASKING
    | _QUANTIFIERS
    | _listed("mine whose whoever whomever whatever whichever either neither none nobody nothing")
    | {start + end for start in ("any", "every", "some") for end in ("body", "one", "thing")}
)
_AUXILIARIES = _listed("am is are was were be been being have has had having do does did doing can will should")
_PREPOSITIONS = _listed("""
    about above after against at before below between by down during for from in into of off on out over through to
    under until up with
""")
_OTHER_FUNCTION_WORDS = _listed("""
    a an the and but if or nor so as because while than no not only too very just now then once again further here
    there when where why how few more most other own same such
""")
# Words are split at an apostrophe before they are looked up.
_HALVES_OF_CONTRACTIONS = _listed("""
    s t d ll m o re ve y ain aren couldn didn doesn don hadn hasn haven isn ma mightn mustn needn shan shouldn wasn
    weren won wouldn
""")
STOP_WORDS = (
    (_PERSONAL_PRONOUNS - {"us"})
    | _POINTING_AND_ASKING
    | _QUANTIFIERS
    | _AUXILIARIES
    | _PREPOSITIONS
    | _OTHER_FUNCTION_WORDS
    | _HALVES_OF_CONTRACTIONS
)
# The prompt of `count:person_names` lists them.
FIRST_NAMES = _listed("""
    Abigail Alexander Amelia Andrew Aria Audrey Ava Benjamin Charlotte Chloe Christopher Claire Daniel David Elijah Ella
    Emma Ethan Gabriel Grace Hannah Harper Isabella Jackson Jacob Jonathan Joseph Layla Leo Liam Lily Lucas Mason
    Matthew Mia Nathan Nicholas Noah Nora Olivia Owen Penelope Ryan Samuel Scarlett Sophia Stella Thomas Victoria Zoe
""")
# Europe's capitals above 45 degrees, from north to south, as IFBench counts them.
NORTHERN_CAPITALS = """
    Reykjavik Helsinki Oslo Tallinn Stockholm Riga Moscow Copenhagen Vilnius Minsk Dublin Berlin Amsterdam Warsaw London
    Brussels Prague Luxembourg Paris Vienna Bratislava Budapest Vaduz Chisinau Bern Ljubljana Zagreb
""".split()  # noqa: SIM905
