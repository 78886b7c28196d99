"""`select`, and TRL's own trainers on what it writes."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mindspeed_reward import Pipeline
from mindspeed_reward.cli import app
from tests.episodes import assistant, calling, result, user
from tests.jobs.score.running import read_lines, write_rows

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ROWS = [
    {"prompt": "wide", "responses": ["a b", "a b c d", "a"]},
    {"prompt": "narrow", "responses": ["a", "a b"]},
    {"prompt": "equal", "responses": ["a b c", "d e f"]},
    {"prompt": "cut", "responses": ["a b c d e", "a b", "a"], "finish_reason": ["length", "stop", "stop"]},
]


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("scorers: {words: {type: length, target: 10}}")


def select(source, *arguments):
    if isinstance(source, list):
        source = f"{write_rows(Path('rows.jsonl'), source)} -c c.yaml"
    return CliRunner().invoke(app, ["select", *source.split(), *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("best", [("wide", "a b c d"), ("narrow", "a b"), ("equal", "a b c"), ("cut", "a b")]),
        ("best --min-reward 0.3", [("wide", "a b c d"), ("equal", "a b c")]),
        ("pairs", [("wide", "a b c d", "a"), ("narrow", "a b", "a"), ("cut", "a b", "a")]),
        ("pairs --min-margin 0.3", [("wide", "a b c d", "a")]),
    ],
)
def test_each_group_gives_its_best_or_its_widest_pair(flags, expected):
    rows = read_lines(select(ROWS, "--keep", *flags.split()).stdout)
    names = ("prompt", "completion") if "best" in flags else ("prompt", "chosen", "rejected")
    assert rows == [dict(zip(names, values, strict=True)) for values in expected]


def test_a_pair_shares_its_prompt():
    texts = [("p", "a b c"), ("q", "a"), ("p", "a b")]
    rows = [{"group": "g", "prompt": prompt, "response": response} for prompt, response in texts]
    assert json.loads(select(rows, "--keep", "pairs").stdout) == {"prompt": "p", "chosen": "a b c", "rejected": "a b"}


def test_a_record_needs_no_config_and_can_be_scored_again():
    with Pipeline.from_config(
        {"scorers": {"few": {"type": "length", "target": 9, "weight": -1}}, "record": "r"}
    ) as run:
        run.score(ROWS[:1])
        run.score(ROWS[:1])
    assert [row["completion"] for row in read_lines(select("r", "--keep", "best").stdout)] == ["a"] * 2
    assert [row["completion"] for row in read_lines(select("r -c c.yaml", "--keep", "best").stdout)] == ["a b c d"] * 2


@pytest.mark.parametrize(
    ("rows", "output", "cause"),
    [
        (ROWS, "rows.jsonl", "is the input"),
        (ROWS, "out.csv", "End the name in .jsonl"),
        ([{"prompt_ids": [1], "response_ids": [2]}], "out.jsonl", "Set `policy`"),
    ],
)
def test_what_cannot_be_done_is_refused(rows, output, cause):
    outcome = select(rows, "--keep", "best", "-o", output)
    assert (outcome.exit_code, cause in outcome.stderr) == (2, True), outcome.stderr
    assert read_lines(Path("rows.jsonl").read_text()) == rows


def episodes():
    """Text beside chat messages, and tools whose arguments differ."""
    rows = [ROWS[0]]
    for name, arguments in (("add", {"terms": [2, 3]}), ("look", {"word": "sun"})):
        tools = [{"type": "function", "function": {"name": name, "parameters": {"required": list(arguments)}}}]
        used = [calling(name, **arguments), result("5"), assistant("It is five, I have checked.")]
        rows.append({"prompt": [user(f"Please {name}.")], "responses": [used, "No."], "tools": tools})
    return rows


@pytest.mark.parametrize("keep", ["best", "pairs"])
@pytest.mark.parametrize("source", ["examples", "episodes"])
def test_trls_trainers_train_on_the_output_as_it_is(keep, source, tiny):
    import datasets
    import transformers
    import trl

    rows = episodes() if source == "episodes" else f"{EXAMPLES / 'sums.jsonl'} -c c.yaml"
    assert select(rows, "--keep", keep, "-o", "out.jsonl").exit_code == 0
    dataset = datasets.load_dataset("json", data_files="out.jsonl", split="train", cache_dir="cache")
    model = str(tiny(causal=True, max_position_embeddings=2048))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    trainer_class, settings = (trl.SFTTrainer, trl.SFTConfig) if keep == "best" else (trl.DPOTrainer, trl.DPOConfig)
    arguments = settings("run", max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trainer = trainer_class(model, args=arguments, train_dataset=dataset, processing_class=tokenizer)
    assert trainer.train().training_loss > 0
    assert len(trainer.train_dataset) == (3 if source == "episodes" else 24)
    seen = tokenizer.decode(trainer.train_dataset[1]["input_ids" if keep == "best" else "chosen_ids"])
    assert ('"arguments": {"terms": [2, 3]}}' if source == "episodes" else "Add the tens") in seen
