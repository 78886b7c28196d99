"""Whether a MindSpeed-RL folder is one that we know how to run.

Its version number has not changed across releases that differ, and users edit their copies. So we read the calls that
we rely on from its source, without importing it.
"""

import ast
from pathlib import Path

from mindspeed_reward.errors import RefusedError

_KNOWN = "The launcher knows cli/train_grpo.py, train_dapo.py and train_ppo.py of MindSpeed-RL's master at 05a90d7."
_SCRIPT_NAMES = ("main", "train", "parse_training_config", "RuleReward", "RewardWorker")
_DOCKS = "td mm_td sampling_transfer_dock mm_sampling_transfer_dock"
# The classes that we replace: every public method, and its parameters.
_REPLACED = {
    ("workers/rule_reward.py", "RuleReward"): {
        "initialize": "megatron_config rl_config tokenizer trust_remote_code dp_rank",
        "init_transfer_dock": _DOCKS,
        "compute_rm_score": "",
    },
    ("workers/reward_worker.py", "RewardWorkerBase"): {
        "initialize": "",
        "init_transfer_dock": _DOCKS,
        "compute_rm_score": "",
    },
}
# The classes that we call: the parameters that we pass by name.
_CALLED = {
    ("workers/scheduler/launcher.py", "RayActorGroup"): {
        "__init__": "worker generate_config profiler_config msprobe_config",
        "compute_log_prob": "",
        "wait_all_ref_objs_run_over": "",
    },
    ("trainer/utils/transfer_dock.py", "GRPOTransferDock"): {
        "get_experience": "consumer experience_columns experience_count indexes get_n_samples",
        "put_experience": "data_dict indexes",
        "all_consumed": "consumer",
        "update_metrics": "key value cumulate",
    },
}


def job_folder(script: Path) -> Path:
    """The checkout that holds this script in its cli folder."""
    return script.parent.parent


def check_version(script: Path) -> None:
    """Raise RefusedError, with every difference, unless the script's checkout has the calls that we rely on."""
    package = job_folder(script) / "mindspeed_rl"
    if not script.is_file():
        raise RefusedError(f"There is no script {script}. {_KNOWN}")
    if not package.is_dir():
        raise RefusedError(f"{script} is not in the cli folder of a MindSpeed-RL checkout: {package} is missing.")
    defined = _top_level_names(_parse(script))
    differences = [f"{script.name} has no {name}" for name in _SCRIPT_NAMES if name not in defined]
    for (file, name), expected in (_REPLACED | _CALLED).items():
        found = _methods(_parse(package / file), name)
        is_replaced = (file, name) in _REPLACED
        for method, parameters in expected.items():
            if method not in found:
                differences.append(f"{file} has no {name}.{method}")
                continue
            needed = parameters.split()
            fits = found[method] == needed if is_replaced else set(needed) <= set(found[method])
            if not fits:
                differences.append(f"{name}.{method} takes ({', '.join(found[method])})")
        if is_replaced:
            added = [method for method in found if method not in expected and not method.startswith("_")]
            differences += [f"{name} has a method {method}, which ours lacks" for method in added]
    if differences:
        raise RefusedError(f"{job_folder(script)} is not a version that we know: {'; '.join(differences)}. {_KNOWN}")


def _parse(file: Path) -> list[ast.stmt]:
    try:
        return ast.parse(file.read_bytes(), file).body if file.is_file() else []
    except (SyntaxError, ValueError) as error:
        raise RefusedError(f"{file} is not valid Python: {error}.") from None


def _top_level_names(body: list[ast.stmt]) -> set[str]:
    functions = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    imports = [alias for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]
    return functions | {alias.asname or alias.name for alias in imports}


def _methods(body: list[ast.stmt], name: str) -> dict[str, list[str]]:
    members = next((node.body for node in body if isinstance(node, ast.ClassDef) and node.name == name), [])
    return {
        node.name: [parameter.arg for parameter in (*node.args.args[1:], *node.args.kwonlyargs)]
        for node in members
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
