import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows import source
from mindspeed_reward.rows.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from mindspeed_reward.rows.reading import read_samples

ROWS = [
    {"id": "a", "prompt": 'Say "café", twice; no | more', "response": "café\tcafé", "answer": "007"},
    {"id": "b", "prompt": "两行", "response": "one\n\ntwo ", "answer": "[0, 1]"},
    {"id": "c", "prompt": "Nothing", "response": "", "answer": "NA"},
    {"id": "d", "prompt": "JSON", "response": '{"a":1.50}', "answer": "x"},
]
EXPECTED = [tuple(row.values()) for row in ROWS]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(data):
    file = io.BytesIO()
    pq.write_table(data, file)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows", columns=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [sample for samples in read_samples(path, columns) for sample in samples]

    return read


def essentials(samples):
    return [(sample.id, sample.prompt, sample.response, sample.columns["answer"]) for sample in samples]


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXTS = {
    "jsonl": LINES,
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "joined files": LINES.replace("\n{", "\n\ufeff{"),
    "pasted": "```json\n// from step 3\n" + LINES + "# the end\n```",
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "envelope": json.dumps({"rows": ROWS}),
    "split table": json.dumps({"columns": list(ROWS[0]), "data": EXPECTED}),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": "sep=;\n" + table(delimiter=";"),
    "bars": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "title": '[Draft] "Rollouts, step 3\nprompt,,\n,,,\n' + table() + ",,,\n\n",
    "pasted table": "```csv\n" + table() + "```\n",
    "header case": table().replace("id,prompt,response,answer", "ID, Prompt ,RESPONSE,Answer ,"),
    "repeated header": table(ROWS[:2]) + table(ROWS[2:]),
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("kind", TEXTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, kind, line_end):
    text = TEXTS[kind].replace("\n", line_end)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert essentials(read(text.encode(encoding))) == EXPECTED, encoding


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_content_decides_the_format_whatever_the_name(read, compress):
    for content in (LINES.encode(), table().encode(), parquet(pa.Table.from_pylist(ROWS))):
        for name in ("rows.jsonl", "rows.csv", "rows.parquet.gz"):
            assert essentials(read(compress(content), name)) == EXPECTED


LEGACY_TEXTS = {
    "cp1252": [
        "Café – “naïve”",
        "It’s 5 €",
        "Où est la bibliothèque ? Très près de l'hôtel.",
        "Não sei a solução. Você sabe?",
        "Hvor mange æbler på øen?",
        "Wie groß ist die Fläche? Über zwölf.",
    ],
    "gbk": ["请计算三加五的和。", "中国的首都是哪里？北京是中国的首都。"],
    "cp1251": ["Привет как дела", "Столица России — Москва. Почему небо голубое?"],
    "cp1250": ["Zażółć gęślą jaźń", "Kolik je dvě a dvě? Odpověď je čtyři.", "Kettő meg kettő? Örülök: négy."],
    "euc_kr": ["안녕하세요", "대한민국의 수도는 어디입니까? 서울입니다."],
    "euc_jp": ["こんにちは", "日本の首都はどこですか。東京です。"],
    "shift_jis": ["日本の首都はどこですか。東京です。"],
    "cp1253": ["Ποια είναι η πρωτεύουσα της Ελλάδας;"],
    "cp1254": ["Türkiye'nin başkenti neresidir? Doğru cevap Ankara'dır."],
    "big5": ["請計算三加五的和。台灣的首都在哪裡？"],
}


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize(("text", "encoding"), [(text, name) for name in LEGACY_TEXTS for text in LEGACY_TEXTS[name]])
def test_legacy_encodings_are_read_and_their_text_in_utf8_is_never_taken_for_one(read, caplog, text, encoding, copies):
    content = "prompt,response\n" + f"{text},ok\n" * copies
    assert read(content.encode())[0].prompt == text
    assert "is not UTF-8" not in caplog.text
    assert read(content.encode(encoding))[0].prompt == text
    assert "is not UTF-8" in caplog.text
    with pytest.raises(InputError, match="not UTF-8"):
        read(content.encode() + b"\xe9,ok\n")


def test_a_semicolon_table_has_decimal_commas(read):
    cells = {"2,5": "2.5", "-0,125": "-0.125", "1.234,5": "1234.5", "1,000": "1,000", "1, 2": "1, 2", "1,2,3": "1,2,3"}
    samples = read("prompt;response;answer\n" + "".join(f"?;2,5;{cell}\n" for cell in cells))
    assert [sample.columns["answer"] for sample in samples] == list(cells.values())
    assert samples[0].response == "2,5"
    assert read('prompt,response,answer\n?,a,"2,5"\n')[0].columns["answer"] == "2,5"
    with pytest.raises(InputError, match=r"line 2: .* decimal comma or a thousands separator.* 3\.142 or as 3142"):
        read("prompt;response;answer\n?;a;3,142\n")


def test_a_carriage_return_that_belongs_to_a_response_stays(read):
    samples = read('prompt,response\r\np,"a\r\nb"\r\np,"a\nb"\r\n')
    assert [sample.response for sample in samples] == ["a\r\nb", "a\nb"]


def test_a_row_of_totals_is_left_out_with_a_warning(read, caplog):
    assert essentials(read(table() + "Total,,,12\n")) == EXPECTED
    assert "line 8 has neither a prompt nor a response" in caplog.text


def test_tsv_with_no_quoting(read):
    samples = read('prompt\tresponse\np\t"Hi," she said\nq\t"open\nr\tlast\n')
    assert [sample.response for sample in samples] == ['"Hi," she said', '"open', "last"]


CHAT = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": 'a "b"'}]
MIXED = [
    {"prompt": CHAT[:1], "response": "r", "tests": ["assert f()"]},
    {"prompt": "p", "responses": ["a b", "c"], "correct": [True, False]},
    {"messages": CHAT},
    {"prompt_ids": [1, 2], "response_ids": [3]},
    {"prompt": "p", "chosen": "a", "rejected": ""},
]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda items: str(np.array(items))], ids=["json", "repr", "numpy"])
def test_a_table_may_mix_forms_with_lists_in_its_cells(read, spell):
    rows = [{name: spell(value) if isinstance(value, list) else value for name, value in row.items()} for row in MIXED]
    for sample, clean in zip(read(table(rows)), read(json.dumps(MIXED)), strict=True):
        assert {**vars(sample), "columns": None} == {**vars(clean), "columns": None}
        assert {name: value for name, value in sample.columns.items() if value is not None} == clean.columns


def test_a_table_with_the_users_own_names(read):
    (sample,) = read("Run 3,today\nTask,Text\np,r\n", columns={"prompt": "task", "response": "text"})
    assert (sample.prompt, sample.response) == ("p", "r")


def test_long_cells(read):
    rows = [{"prompt": "p", "response": 'é"\n' * 200_000}] * 2
    for content in (table(rows), json.dumps(rows)):
        assert [sample.response for sample in read(content)] == [rows[0]["response"]] * 2


def test_an_alpaca_input_is_a_part_of_the_prompt(read):
    rows = [{"instruction": "Add.", "input": given, "output": "3"} for given in ("1, 2", "")]
    assert [sample.prompt for sample in read(json.dumps(rows))] == ["Add.\n\n1, 2", "Add."]


def test_a_verl_dump(read):
    (sample,) = read(json.dumps({"input": "user\n1+1?\nassistant\n", "output": "2", "gts": "2", "score": 1, "step": 3}))
    assert (sample.prompt, sample.response) == ("user\n1+1?\nassistant\n", "2")
    assert sample.columns == {"gts": "2", "answer": "2", "score": 1, "step": 3}


def test_a_trl_completions_log(read):
    datasets = pytest.importorskip("datasets")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    log = {
        "step": [1, 1],
        "prompt": [CHAT[:1], [{"role": "user", "content": [{"type": "text", "text": "it's"}]}]],
        "completion": [CHAT[1:], [{"role": "assistant", "content": "", "tool_calls": [call]}, *CHAT[1:]]],
        "advantage": [0.5, -0.5],
    }
    first, second = read(parquet(datasets.Dataset.from_dict(log, on_mixed_types="use_json").data.table))
    assert first.prompt == second.prompt == CHAT[:1]
    assert [first.response, second.response] == log["completion"]
    assert second.columns == {"step": 1, "advantage": -0.5}


GOOD = '{"prompt": "é", "response": "r"}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '{"prompt": "p", "response": "cut', "line 2: the file ends in the middle"),
        (GOOD + '{"prompt": "p", "response": "cut\n' + GOOD, "line 2: the line ends in the middle of a string"),
        (GOOD + "\n{'prompt': 'p'}\n", "line 3: this is not valid JSON"),
        (GOOD.replace("\n", "\r\n") * 20_000 + "oops", "line 20001: this is not valid JSON"),
        (GOOD + "7\n", "line 2: a row must be an object"),
        (GOOD + '{"prompt": "p"}', "line 2: the row has no response"),
        (GOOD + '{"prompt": "p", "prompt": "q"}', "line 2: the key 'prompt' appears twice"),
        ("[" + GOOD + "," + GOOD, "never closed"),
        (GOOD.encode() * 2 + b'{"prompt": "\xff"}', "line 3: the bytes here are not UTF-8"),
        ('prompt,response\np,"a\nb"\np,r,extra\n', "line 4: the row has 3 cells"),
        ('prompt,response\np,"open\np,r\n', "line 2: a quoted cell is not closed"),
        ("prompt,response,response\n", "line 1: two columns are named 'response'"),
        ("prompt,responses\np,['a' ... 'b']\n", "line 2: `responses` must be a list"),
        ("a,b\n1,2\n", "line 2: the row has no response. Its columns are: 'a', 'b'"),
        ("just some words\n", "neither JSON nor a table"),
        (gzip.compress(GOOD.encode() * 100)[:-10], "damaged or cut short"),
        (parquet(pa.Table.from_pylist(ROWS))[:-10], "damaged or cut short"),
        (b"PK\x03\x04", "Excel workbook"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_file_the_line_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"rows.*{message}"):
        read(content)


def test_a_wrong_path_suggests_the_right_one(tmp_path):
    (tmp_path / "rollouts.jsonl").touch()
    with pytest.raises(InputError, match=r"no such file. Did you mean .*rollouts\.jsonl"):
        list(read_samples(tmp_path / "rollout.jsonl"))


def test_nesting_limit(read):
    def row(levels):
        return '{"prompt": "p", "response": "r", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert len(read(row(MAX_NESTING))) == 1
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(InputError, match=r"line 1: .* nested deeper than the limit"):
            read(row(levels))


@pytest.mark.parametrize(("start", "filler"), [(b'{"prompt": "', b"a"), (b"prompt,response\n", b"a"), (b"[{", b" ")])
def test_an_endless_row_is_refused_in_bounded_memory(read, start, filler):
    bomb = gzip.compress(start) + gzip.compress(filler * 2**20) * 2048
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="longer than the limit"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


def test_decompressed_size_limit(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 500)
    for content in (GOOD.encode() * 100, parquet(pa.Table.from_pylist(ROWS))):
        assert read(content)
        with pytest.raises(InputError, match="decompresses to more than the limit"):
            read(gzip.compress(content))
