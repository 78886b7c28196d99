"""A scratch copy of a MindSpeed-RL checkout that runs on a CPU and talks to this machine alone.

Its scripts, configs, validation, preprocessor, data loader, actor groups, trainers and docks stay as they are.
"""

import ast
import shutil
from pathlib import Path
from unittest.mock import MagicMock

# These need an NPU, or serve only code that the check never reaches. Each import of them gets a mock.
_MOCKED = (
    *("acl", "torch_npu", "mindspeed", "megatron", "vllm", "vllm_ascend", "torch.utils.tensorboard", "zmq"),
    *("av", "qwen_vl_utils", "torchvision", "mathruler", "latex2sympy2", "word2number"),
)
# Their modules that hold a policy, a reference or a critic, and the class that takes each one's place.
_STAND_INS = {
    "actor_hybrid_worker": "ActorHybridWorker",
    "integrated_worker": "IntegratedWorker",
    "reference_worker": "ReferenceWorker",
    "critic_worker": "CriticWorker",
    "vit_worker": "VitWorker",
}
_ADDRESS_LOOKUP = "get_current_node_ip"


class AbsentModule(MagicMock):
    """A mock that can be pickled, as Ray sends a remote function with the globals that it names."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return AbsentModule, ()


def copy_for_cpu(checkout: Path, copy: Path) -> None:
    """Exits if their look-up of the node's address, which opens a socket towards a public server, is not found."""
    for folder in ("cli", "configs", "mindspeed_rl"):
        shutil.copytree(checkout / folder, copy / folder)
    package = copy / "mindspeed_rl"
    editor = _Editor()
    for file in package.rglob("*.py"):
        edited = editor.visit(ast.parse(file.read_bytes()))
        file.write_text(ast.unparse(edited), encoding="utf-8")
    if not editor.replaced_lookup:
        raise SystemExit(f"{checkout} has no {_ADDRESS_LOOKUP} to replace with loopback, so nothing was run.")
    for module, name in _STAND_INS.items():
        (package / "workers" / f"{module}.py").write_text(f"from {__package__}.stand_ins import {name}\n")


class _Editor(ast.NodeTransformer):
    replaced_lookup = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if node.name == _ADDRESS_LOOKUP:
            node.body = ast.parse("return '127.0.0.1'").body
            self.replaced_lookup = True
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST | list[ast.stmt]:
        return _mocks(node) if _is_mocked(node.names[0].name) else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | list[ast.stmt]:
        return _mocks(node) if not node.level and _is_mocked(node.module or "") else node


def _is_mocked(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in _MOCKED)


def _mocks(node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
    """Only their names are bound. A mock in `sys.modules` would make our workers believe in an NPU."""
    names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    lines = [f"from {__name__} import AbsentModule", *(f"{name} = AbsentModule()" for name in names)]
    return ast.parse("\n".join(lines)).body
