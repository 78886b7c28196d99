import ast
from pathlib import Path

import mindspeed_reward.engine

BELOW_THE_ENGINE = ("engine", "errors", "settings", "model_folders", "runtime", "tokens.ids", "rows.drafts")
TEXT_TOOLS = {"AutoTokenizer", "AutoProcessor", "apply_chat_template", "tokenizers", "jinja2"}


def names_in(file):
    """What it imports, wherever in the file, and the attributes that it uses."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, file
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield node.attr


def test_the_engine_imports_nothing_about_samples_messages_or_text():
    allowed = tuple(f"mindspeed_reward.{module}." for module in BELOW_THE_ENGINE)
    files = list(Path(mindspeed_reward.engine.__file__).parent.rglob("*.py"))
    assert len(files) > 50
    for file in files:
        for name in names_in(file):
            assert not name.startswith("mindspeed_reward") or f"{name}.".startswith(allowed), f"{file} imports {name}"
            assert not TEXT_TOOLS & set(name.split(".")), f"{file} uses {name}"
