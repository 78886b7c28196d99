import csv
import gzip
import json

import pyarrow.parquet as pq
import pytest

from mindspeed_reward.rows.writing import write_rewards
from mindspeed_reward.types import Reward

REWARDS = [
    Reward("行\u2028\ud800", 0, 7, "ok", -1.25, 0.5, {"a": -1.25, "b": None}, {}, {"a": {"x": 1}}),
    Reward(1, 1, None, "failed", None, None, {"a": None, "b": 2.0}, {"a": "broke"}, {"b": {"y": [2]}}),
]


def write(path, rewards=REWARDS):
    write_rewards(path, lambda: rewards, ["a", "b"])
    return path


def test_json_formats(tmp_path):
    expected = [reward.to_dict() for reward in REWARDS]
    lines = write(tmp_path / "out.jsonl").read_bytes()
    assert [json.loads(line) for line in lines.decode().splitlines()] == expected
    assert gzip.decompress(write(tmp_path / "out.jsonl.gz").read_bytes()) == lines
    assert json.loads(write(tmp_path / "out.json").read_bytes()) == expected
    assert json.loads(write(tmp_path / "none.json", []).read_bytes()) == []


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("OUT.TSV", "\t")])
def test_tables(tmp_path, name, separator):
    with write(tmp_path / name).open(encoding="utf-8", newline="") as file:
        header, first, second = csv.reader(file, delimiter=separator)
    assert " ".join(header) == "id index group status reward advantage scores.a scores.b errors extras group_key"
    assert first[1:] == ["0", "7", "ok", "-1.25", "0.5", "-1.25", "", "{}", '{"a": {"x": 1}}', ""]
    assert second[:9] == ["1", "1", "", "failed", "", "", "", "2.0", '{"a": "broke"}']


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t1", "\r=1"])
def test_text_in_a_csv_cannot_become_a_formula(tmp_path, text):
    with write(tmp_path / "out.csv", [Reward(text, 0, text, "ok", -1.0)]).open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["id"], row["group"], row["reward"]) == ("'" + text, "'" + text, "-1.0")


def test_parquet(tmp_path):
    columns = pq.read_table(write(tmp_path / "out.parquet")).to_pydict()
    assert (columns["id"][1], columns["group"], columns["scores.b"]) == ("1", [7, None], [None, 2.0])
    assert [json.loads(text) for text in columns["extras"]] == [reward.extras for reward in REWARDS]
    assert pq.read_table(write(tmp_path / "none.parquet", [])).num_rows == 0


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupted():
        yield REWARDS[0]
        raise KeyboardInterrupt

    path = tmp_path / "out.jsonl"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_rewards(path, interrupted, [])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
