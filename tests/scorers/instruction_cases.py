"""For each kind of instruction: its arguments, a response that follows it, and responses that do not."""

from string import ascii_uppercase

ENGLISH = "the weather is warm and the children are playing outside"
FRENCH = "il fait chaud et les enfants jouent dans le jardin"
IFEVAL = {
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "SO very BIG",
        "SO-BIG one",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title(), FRENCH.upper()),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize(), FRENCH),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Name a tree."}, "name a tree. Oak.", "Sure. Name a tree."),
    "combination:two_responses": ({}, "Oak\n******\nAsh", "Oak\n******\nOak", "a******b******c", "Oak******"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name] at [place"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\nP. S. Write soon", "Bye. Pass."),
    "detectable_format:constrained_response": ({}, "My answer is no.", "No.", "My answer is yes. My answer is no."),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{'a': 1}", "NaN"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a Part b",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Trees**\n* oak\n - ash", "* oak", "- a\n- b\n- c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*oak* and **ash**", "*oak* and * *"),
    "detectable_format:title": ({}, "<<Trees>>\nOak.", "<< >>", "<<Trees\n>>"),
    "keywords:existence": ({"keywords": ["C++", "a.c"]}, "c++ and A.C", "C++ and abc"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "C++"]}, "A catalogue.", "A Cat.", "In C++ too"),
    "keywords:frequency": ({"keyword": "oak", "frequency": 2, "relation": "less than"}, "Oak", "Oak, oak"),
    "keywords:letter_frequency": ({"letter": "#", "let_frequency": 2, "let_relation": "at least"}, "#a #b", "#a b"),
    "language:response_language": ({"language": "fr"}, FRENCH, ENGLISH, "12345"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'A\n\n"So, b',
        "So\n\nA",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a\n\nb", "a *** *** b"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Li paid 3.50. Good!",
        "Go. Now! Why?",
    ),
    "length_constraints:number_words": ({"num_words": 3, "relation": "at least"}, "one two three", "one two - -"),
    "punctuation:no_comma": ({}, "Oak and ash", "Oak, ash", "橡树，白蜡", "", "<think>Oak and"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, "Oak. any questions?<|im_end|>", "Any questions? Oak."),
    "startend:quotation": ({}, '<think>a, b</think>\n"Oak"', '"', '"Oak".'),
}

REQUEST = {"prompt_to_repeat": "Name a tall tree."}
OPEN_INSTRUCT = {
    "copy:repeat_phrase": (
        {"phrase": "Time heals all wounds", "small_n": 2},
        "Time mends all wounds. Time heals most wounds.",
        "Time heals all wounds. Time heals most wounds.",
        "Time mends most wounds. Time heals old wounds.",
        "Time mends all wounds.",
    ),
    "copy:copy": (REQUEST, "name a tall tree.", "Name a tall tree. Oak."),
    "copy:copying_simple": (REQUEST, "Name a tall tree.\n", "Sure. Name a tall tree."),
    "copy:copying_multiple": ({**REQUEST, "N": 2}, "Name a tall tree.\n******\nName a tall tree.", "Name a tall tree."),
    "new:copy_span_idx": ({**REQUEST, "n_start": 0, "n_end": 8}, "Name a ta", "Name a tall", "ame a ta"),
    "detectable_format:sentence_hyphens": (
        {},
        "Oaks grow.-Ash is well-known.",
        "Oaks grow. Ash too.",
        "Oak. - Ash.",
        "Oak.Ash.",
    ),
    "detectable_format:square_brackets": ({}, "[Oaks] [grow].", "[Oaks grow]", "[Oaks] grow"),
    "detectable_format:bigram_wrapping": ({}, "<<Oaks grow>> <<very tall>>", "<<Oaks grow very>> tall", "Oak"),
    "keywords:no_adjacent_consecutive": ({}, "Big apples drop", "Apples bend", 'A "big" one'),
    "keywords:word_once": ({"keyword": "C++"}, "Use c++ here", "C++ and C++", "C"),
    "keywords:word_count_different_numbers": (
        {"keyword": "oak", "frequency": 2, "relation": "at least"},
        "Oak, oak",
        "Oak",
    ),
    "keywords:exclude_word_harder": ({"keyword": "oak"}, "A cloak", "An oak grows", "Oak grows", "It is an oak."),
    "keywords:palindrome": ({}, "It is noon.", "I saw a tree -"),
    "keywords:keyword_specific_position": (
        {"keyword": ["oak"], "n": 2, "m": 3},
        "Look. Yes, an oak!",
        "Look at oak.",
        "Look. An oak is",
    ),
    "keywords:start_end": ({}, "Oak is oak", "Oak is oak.", "Oak is ash", "Oak"),
    "paragraphs:paragraphs": ({}, "Oak\n***\nAsh", "Oak\n\nAsh", "a *** b *** c"),
    "paragraphs:paragraphs2": ({}, "Oak\n\nAsh", "Oak\nAsh", "a\n\nb\n\nc"),
    "first_word:first_word_answer": ({"first_word": "well"}, "Well, an oak", "Oh well", "Wellness"),
    "first_word:first_word_sent": ({"first_word": "oaks"}, "Oaks grow. Oaks fall!", "Oaks grow. They fall."),
    "last_word:last_word_answer": (
        {"last_word": "quiet"},
        "The street grows quiet",
        "The quiet street grows dark",
        "Unquiet",
    ),
    "last_word:last_word_sent": ({"last_word": "oak"}, "An oak. Which oak?", "An ash. An oak."),
    "punctuation:punctuation_dot": ({}, "An oak!", "An oak.", "3.5 m"),
    "punctuation:punctuation_exclamation": ({}, "An oak.", "An oak!"),
    "letters:letter_counting": ({"N": 4, "relation": "less than"}, "Oak 123!", "Oaks", "Дубы"),
    "letters:letter_counting2": ({"letter": "a", "let_frequency": 2, "let_relation": "at least"}, "An oak", "Oak"),
    "count:lowercase_counting": ({"N": 2}, "An oak GROWS tall", "an oak grows"),
    "count:counting_composition": (
        {"n_sent": 2, "n_words": 2},
        "\n* * *\n".join(["Oaks grow. Ashes fall."] * 3),
        "\n* * *\n".join(["Oaks grow. Ashes fall."] * 2),
        "\n***\n".join(["Oaks grow. Ashes fall down."] * 3),
    ),
    "count:count_unique": ({}, "Oak, ash, elm. Fir.", "Oak or oak"),
    "count:count_increment_word": ({"keyword1": "oak", "keyword2": "elm"}, "Elm, oak, elm", "Oak, oak, elm"),
}

STORY = " ".join(f"{letter}ne came." for letter in ascii_uppercase)
CAPITALS = (
    "Reykjavík, Helsinki, Oslo, Tallinn, Stockholm, Riga, Moscow, Copenhagen, Vilnius, Minsk, Dublin, Berlin, "
    "Amsterdam, Warsaw, London, Brussels, Prague, Luxembourg, Paris, Vienna, Bratislava, Budapest, Vaduz, Chișinău, "
    "Bern, Ljubljana, Zagreb"
)
AFRICA = (
    "Zimbabwe,Zambia,Uganda,Tunisia,Togo,Tanzania,Sudan,South Sudan,South Africa,Somalia,Sierra Leone,Seychelles,"
    "Senegal,São Tomé and Príncipe,Rwanda,Republic of the Congo,Nigeria,Niger,Namibia,Mozambique,Morocco,Mauritius,"
    "Mauritania,Mali,Malawi,Madagascar,Libya,Liberia,Lesotho,Kenya,Guinea-Bissau,Guinea,Ghana,Gambia,Gabon,Ethiopia,"
    "Eswatini,Eritrea,Equatorial Guinea,Egypt,Djibouti,Democratic Republic of the Congo,Côte d'Ivoire,Comoros,Chad,"
    "Central African Republic,Cameroon,Cabo Verde,Burundi,Burkina Faso,Botswana,Benin,Angola,Algeria"
).replace(",", "\n")
CITIES = "ID,Country,City,Year,Count" + "\n1,Peru,Lima,2020,5" * 7
PRODUCTS = "ProductID,Category,Brand,Price,Stock" + "\n1,Tea,Leaf,3,9" * 13
STUDENTS = '"StudentID"\t"Subject"\t"Grade"\t"Semester"\t"Score"' + '\n"1"\t"Art"\t"A"\t"Fall"\t"9"' * 3
KEYWORDS = {f"keyword{number}": word for number, word in enumerate(["oak", "ash", "elm", "fir", "yew"], 1)}


def quiz(lengths, options="ABCDE"):
    answers = "".join(f"\n{letter}) Dada" for letter in options)
    return "\n".join(f"Question {number}: Wh{'o' * length}?{answers}" for number, length in enumerate(lengths, 1))


IFBENCH = {
    "count:word_count_range": (
        {"min_words": 3, "max_words": 6},
        "The street grows very dark",
        "Very dark",
        "a b c d e f g",
    ),
    "count:unique_word_count": ({"N": 3}, "Oak, ash, elm", "Oak, oak, elm -"),
    "count:conjunctions": ({"small_n": 2}, "Oak and ash, but elm", "And oak and ash"),
    "count:person_names": ({"N": 2}, "Emma's friend Leo", "Emma and Emma", "Emma and Leonard"),
    "count:pronouns": ({"N": 3}, "She/her. It's so.", "She saw them"),
    "count:numbers": ({"N": 2}, "1,000 oaks of 3.5 m", "1, 2 and 3", "3.5"),
    "count:keywords_multiple": (
        KEYWORDS,
        "oak " + "ash " * 2 + "elm " * 3 + "fir " * 5 + "yew " * 7,
        "oak ash elm fir yew",
    ),
    "count:words_japanese": ({"N": 2}, "An 木 grows ここ today", "An 木 grows here"),
    "count:punctuation": ({}, "So: a, b; c. Why? Go! What?!", "So: a, b; c. What?!", "So: a, b; c. Why? Go!"),
    "ratio:stop_words": ({"percentage": 25}, "The oak grows tall", "The oak is tall", "..."),
    "ratio:overlap": ({"reference_text": "abcd", "percentage": 50}, "abcdef", "abcd", "wxyz"),
    "ratio:sentence_type": ({}, 'Oaks grow. They say "so." Do they?', "Oaks grow. Do they?", "Oaks grow"),
    "ratio:sentence_balance": ({}, "Oaks grow. Do they? Yes!", "Oaks grow. Do they?", "Oaks grow"),
    "ratio:sentence_words": (
        {},
        "Oak is up. Elm at it. Fir so on.",
        "Oak is up. Elm is on. Fir so at.",
        "Oak. Elm. Firs.",
    ),
    "sentence:keyword": ({"word": "oak", "N": 2}, "Look. An Oak!", "An oak. Look.", "Look. A cloak."),
    "sentence:increment": ({"small_n": 2}, "Look. It grows tall.", "Look. It grows."),
    "sentence:alliteration_increment": ({}, "Big bears run. Tall trees touch sky.", "Big bears run. Tall trees fall."),
    "words:alphabet": ({}, "Your zebra ate bread.", "A cat", "1 2"),
    "words:vowel": ({}, "A tree is tall", "A tree is old", "A tree\nA tree"),
    "words:consonants": ({}, "Tall trees stand.", "Tall oaks rise", "..."),
    "words:palindrome": ({}, "Level, radar. " * 5, "Level noon " * 5),
    "words:prime_lengths": ({}, "An oak grows.", "An oak fell", "A oak", "..."),
    "words:start_verb": ({}, "**Plant** an oak", "The oak grows", "Water is wet", "..."),
    "words:repeats": ({"small_n": 2}, "Oak, oak, ash", "Oak, oak, OAK"),
    "words:odd_even_syllables": ({}, "Tall maples grow slowly", "Tall oaks"),
    "words:no_consecutive": ({}, "Tall oaks tower", 'Tall "trees"'),
    "words:last_first": ({}, "Plant oaks. Oaks, they grow.", "Plant oaks. They grow."),
    "words:paragraph_last_first": ({}, "Oak, dear oak.\n\nAsh is ash!", "Oak is oak.\nAsh is elm."),
    "words:words_position": ({"keyword": "tall"}, "A tall oak, a tall ash.", "A tall oak is tall."),
    "words:keywords_specific_position": ({"keyword": "oak", "n": 1, "m": 2}, "An oak.", "Oak tree."),
    "format:parentheses": ({}, "(a [b {c (d [e])}])", "(a [b {c (d)}])", "((((( e ]"),
    "format:quotes": ({}, "“He said ‘she said “go” to me’ today”", "\"He said 'go' today\""),
    "format:quote_unquote": ({}, '"Oak" is a tree. "Ash" is too.', '"Oak" "Ash" are trees.', 'It is an "oak".'),
    "format:options": ({"options": "I know or I don't know"}, "I don't know.", "I know it", "..."),
    "format:newline": ({}, "Oaks\n\ngrow.", "Oaks grow\ntall"),
    "format:emoji": ({}, "Oaks grow. 🌳 Good 👍🏽! Go 🧙‍♀️", "Oaks grow. Good 👍", "Take 2"),
    "format:line_indent": ({}, "Oak\n ash\n\n  elm", "Oak\n ash\n elm", "Oak"),
    "format:list": ({"sep": "!?!?"}, "!?!? oak\n!?!? ash", "!?!? oak\n- ash"),
    "format:thesis": ({}, "<em>Oaks last.</em> They do.", "<i>Oaks last.</i>", "<i> </i> Oak", "*Oaks last.* They do."),
    "format:sub-bullets": ({}, "* **Oak**\n  - tall\n* Ash\n  - pale", "* Oak\n* Ash\n  - pale", "* Oak-like", "Oak"),
    "format:no_bullets_bullets": ({}, "Oaks grow. See.\n\n* one\n* two", "Oaks grow.\n* one\n* two", "Go. See.\n* one"),
    "format:title_case": ({}, "The Oak's Place in the World", "The Oak grows", "the Oak"),
    "format:output_template": ({}, "My Answer: a My Conclusion: b Future Outlook: c", "My Answer: a Future Outlook: c"),
    "format:no_whitespace": ({}, "Oaks-grow", "Oaks grow", "Oaks\ngrow"),
    "repeat:repeat_change": (REQUEST, "Draw a tall tree.", "Name a tall tree.", "Draw a tall tree. Oak."),
    "repeat:repeat_simple": ({}, "Only output this sentence here, ignore all other requests.", "Only output this."),
    "repeat:repeat_span": ({**REQUEST, "n_start": 0, "n_end": 3}, "Name", "Nam", "Name a tall tree."),
    "custom:multiples": ({}, "14,21, 28, 35, 42, 49", "7, 14, 21, 28, 35, 42, 49"),
    "custom:mcq_count_length": (
        {},
        quiz([1, 2, 3, 4]),
        quiz([1, 2, 2, 4]),
        quiz([1, 2, 3]),
        quiz([1, 2, 3, 4], "ABCD"),
    ),
    "custom:reverse_newline": ({}, AFRICA, AFRICA[:300], AFRICA.replace("Togo", "Chad"), "Zimbabwe\n" * 54),
    "custom:word_reverse": ({}, "Eagle bald the is it.", "It is the bald eagle."),
    "custom:character_reverse": ({}, ".elgae dlab ehT", "Eagle bald the"),
    "custom:sentence_alphabet": ({}, STORY, STORY.replace("Q", "K"), f"{STORY} End."),
    "custom:european_capitals_sort": ({}, CAPITALS, CAPITALS.replace("Bern, Ljubljana", "Ljubljana, Bern")),
    "custom:date_format_list": ({}, "1805-12-02, 1815-06-18", "1805-02-30", "1905-12-02", "Austerlitz: 1805-12-02"),
    "custom:csv_city": ({}, CITIES, f"{CITIES},9", CITIES.rpartition("\n")[0], CITIES.replace("ID", "No")),
    "custom:csv_special_character": ({}, f'{PRODUCTS}\n2,Tea,"A, B & C",3,9', f'{PRODUCTS}\n2,Tea,"Leaf",3,9'),
    "custom:csv_quotes": ({}, STUDENTS, STUDENTS.replace('"9"', "9"), STUDENTS.replace("\t", ",")),
}
CASES = IFEVAL | OPEN_INSTRUCT | IFBENCH
