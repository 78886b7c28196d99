"""verl's own config, reward loop and teacher manager, on a Ray head that declares GPUs. It needs verl installed."""

import asyncio
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from mindspeed_reward.errors import InputError
from tests.adapters.senders import case_of, verl_row
from tests.chat_templates import policy_tokenizer
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.full
verl = pytest.importorskip("verl")

TEACHER = "distillation.teacher_models.teacher_model"
SEQUENCE = [1, 40, 50, 60, 70, 80, 90, 2]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    from mindspeed_reward.runtime.ray_connection import ray_connection

    with ray_connection(num_cpus=32, num_gpus=4):
        yield


def composed(*overrides):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])


def with_teacher(student, teacher, *overrides):
    return composed(
        f"actor_rollout_ref.model.path={student}",
        "distillation.enabled=true",
        "distillation.nnodes=1",
        f"{TEACHER}.model_path={teacher}",
        f"{TEACHER}._target_=mindspeed_reward.adapters.verl_teacher.TeacherConfig",
        f"+{TEACHER}.policy=${{actor_rollout_ref.model.path}}",
        f"+{TEACHER}.settings={{device:cpu,dtype:float32}}",
        *overrides,
    )


def started_teachers(config):
    from verl.experimental.teacher_loop import MultiTeacherModelManager
    from verl.single_controller.ray import RayResourcePool

    return MultiTeacherModelManager(config, RayResourcePool([config.distillation.n_gpus_per_node]))


def test_verls_client_gets_the_log_probabilities_of_transformers(tiny):
    import ray
    from transformers import AutoModelForCausalLM
    from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager

    from mindspeed_reward.adapters.verl_teacher import _slots_of

    folder = tiny(causal=True)
    loss = "distillation.distillation_loss"
    layout = ("distillation.n_gpus_per_node=2", f"{TEACHER}.inference.tensor_model_parallel_size=1")
    top_k = with_teacher(folder, folder, *layout, f"{loss}.loss_mode=forward_kl_topk", f"{loss}.topk=4")
    sampled = with_teacher(folder, folder, *layout, f"{loss}.loss_mode=k3")
    teachers = started_teachers(top_k)
    with torch.no_grad():
        wanted = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([SEQUENCE])).logits[0, :-1].log_softmax(-1)

    def ask(config, **media):
        client = AsyncTeacherLLMServerManager(config, teachers.get_client())
        return asyncio.run(client.compute_teacher_logprobs_single(SEQUENCE, media))

    ids, logprobs = ask(top_k)
    assert ids.tolist() == [*wanted.topk(4).indices.tolist(), [0] * 4]
    torch.testing.assert_close(logprobs[:-1], wanted.topk(4).values, atol=1e-4, rtol=0)
    ids, logprobs = ask(sampled)
    assert ids[:-1, 0].tolist() == SEQUENCE[1:]
    torch.testing.assert_close(logprobs[:-1], wanted.gather(1, ids[:-1].long()), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="reads only text"):
        ask(sampled, images=["a picture"])

    replicas = teachers.teacher_model_managers["default"].rollout_replicas
    slots = [asyncio.run(_slots_of(replica.resource_pool)) for replica in replicas]
    assert len({slot for own in slots for slot in own}) == len(slots) == 2
    ray.util.remove_placement_group(*teachers.resource_pool.pgs)


def test_a_teacher_with_another_vocabulary_stops_the_job(tiny, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(tmp_path)
    layout = ("distillation.n_gpus_per_node=1", f"{TEACHER}.inference.tensor_model_parallel_size=1")
    with pytest.raises(Exception, match="another vocabulary"):
        started_teachers(with_teacher(tmp_path, tiny(causal=True), *layout))


def test_the_launch_scripts_overrides_give_verls_reward_loop_our_rewards(tmp_path):
    import numpy as np
    from verl.experimental.reward_loop import RewardLoopManager

    policy_tokenizer("qwen3").save_pretrained(save_tiny_model(tmp_path / "policy", causal=True))
    (tmp_path / "rewards.yaml").write_text(json.dumps({"scorers": {"right": {"type": "math"}}}))
    script = Path(__file__).parents[2] / "scripts" / "launch_verl.sh"
    shown = subprocess.check_output([script, "-c", tmp_path / "rewards.yaml", "--dry-run"], text=True)
    overrides = shlex.split(shown.partition("verl.trainer.main_ppo")[2])
    config = composed(*overrides, f"actor_rollout_ref.model.path={tmp_path}/policy", "reward.num_workers=1")
    manager = RewardLoopManager(config)
    rewards = []
    for story in ("cut off", "wrong", "gives up after a tool", "right"):
        tensors, fields = verl_row(case_of("qwen3", story))
        columns = {name: np.array([value], dtype=object) for name, value in fields.items()}
        batch = verl.DataProto.from_dict({name: ids[None] for name, ids in tensors.items()}, columns)
        rewards.append(manager.compute_rm_score(batch).batch["rm_scores"].sum().item())
    assert rewards == [0, 0, 0, 1]


def test_a_reward_model_is_not_offered_the_devices_that_verl_will_give_its_teacher():
    import ray

    from mindspeed_reward.adapters.verl_manager import _later_pools_held
    from tests.scorers.scoring import eventually

    def free():
        return ray.available_resources().get("GPU", 0)

    assert eventually(lambda: free() >= 3, 30)
    before = free()
    pool = ("distillation.enabled=true", "distillation.nnodes=1", "distillation.n_gpus_per_node=2")
    with _later_pools_held(composed(*pool)):
        assert eventually(lambda: free() == before - 2, 30)
    assert eventually(lambda: free() == before, 30)
