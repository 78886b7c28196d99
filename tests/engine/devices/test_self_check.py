from dataclasses import replace

import numpy as np
import pytest
import torch

from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.devices.self_check import verified
from mindspeed_reward.engine.packing.spans import NO_STATE, Segment
from mindspeed_reward.errors import RankError
from tests.engine.devices.kernel_models import modelled_npu
from tests.engine.devices.recurrences import assert_recurs_rightly, delta_net
from tests.engine.devices.trees import assert_attends_rightly, group

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture
def torch_npu():
    with modelled_npu() as module:
        yield module


def test_a_sound_device_is_kept_and_the_hosts_generator_is_untouched(torch_npu, dtype, caplog):
    device, state = NpuDevice(for_megatron=False), torch.get_rng_state()
    assert verified(device, dtype, 16) is device
    assert not caplog.records and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "fault",
    [{"atten_mask": None}, {"scale": 1.0}, {"sparse_mode": 2}, {"sparse_mode": 3}, {"scale": torch.nan}, {"typo": 1}],
    ids=["not causal", "unscaled", "aligned at the start", "no window", "NaN", "raises"],
)
def test_wrong_attention_is_reported_and_replaced(torch_npu, dtype, fault, caplog):
    sound = torch_npu.npu_fusion_attention
    torch_npu.npu_fusion_attention = lambda *arguments, **options: sound(*arguments, **(options | fault))
    device = verified(NpuDevice(for_megatron=False), dtype, 16)
    (warning,) = caplog.messages
    assert "The attention kernel" in warning and "reference path" in warning
    assert_attends_rightly(device, group(9, 3, 4, window=5), dtype)
    assert (device.name, device.backend) == ("npu", "hccl")


@pytest.mark.parametrize("error", [-1, 1])
def test_a_window_that_is_off_by_one_is_found(torch_npu, dtype, error, caplog):
    class OffByOne(NpuDevice):
        def prepare_attention(self, spans, dtype, head_size):
            spans = replace(spans, window=spans.window and spans.window + error)
            return super().prepare_attention(spans, dtype, head_size)

    verified(OffByOne(for_megatron=False), dtype, 128)
    assert "The attention kernel" in caplog.text


def test_softmax_sums_in_another_order_turn_off_attention_in_two_parts(torch_npu, dtype, caplog):
    sound = torch_npu.npu_fusion_attention

    def token_by_token(*arguments, actual_seq_qlen, **options):
        output, *statistics = sound(*arguments, actual_seq_qlen=actual_seq_qlen, **options)[:3]
        lengths = np.diff([0, *actual_seq_qlen]).tolist()
        by_head = ([part.reshape(-1, len(part), 8) for part in each.split(lengths)] for each in statistics)
        return output, *(torch.cat(parts, dim=1).transpose(0, 1) for parts in by_head)

    torch_npu.npu_fusion_attention = token_by_token
    device = verified(NpuDevice(for_megatron=False), dtype, 16)
    (warning,) = caplog.messages
    assert "copied for each response" in warning
    torch_npu.calls.clear()
    assert_attends_rightly(device, group(300, 40, 2), dtype)
    assert len(torch_npu.calls) == 1


@pytest.mark.parametrize("fault", ["starts from zeros", "keeps no state"])
def test_a_wrong_delta_rule_is_replaced(torch_npu, dtype, fault, caplog):
    class Faulty(NpuDevice):
        def prepare_delta_rule(self, segments, dtype, head_size):
            if fault == "starts from zeros":
                segments = [segment._replace(source=NO_STATE) for segment in segments]
            rule = super().prepare_delta_rule(segments, dtype, head_size)
            return rule if fault == "starts from zeros" else lambda *inputs: rule(*inputs[:-1], inputs[-1].clone())

    device = verified(Faulty(for_megatron=False), dtype, 16, delta_net(128, 128))
    assert [message.split()[1] for message in caplog.messages] == ["delta-rule"]
    assert_recurs_rightly(device, [Segment(0, 5, 0, 2), Segment(5, 9, 2)], dtype)


def test_only_the_wrong_kernel_is_replaced(torch_npu, dtype, caplog):
    torch_npu.npu_swiglu = lambda states, dim: states.chunk(2, dim)[0]
    device = verified(NpuDevice(for_megatron=False), dtype, 16)
    assert [message.split()[1] for message in caplog.messages] == ["SwiGLU"]
    assert device.swiglu(torch.tensor([[100.0, 2.0]])).item() == 200
    torch_npu.calls.clear()
    assert_attends_rightly(device, group(9, 3, 4), dtype)
    assert len(torch_npu.calls) == 1


def test_a_fused_norm_that_forgets_the_sum_is_replaced(torch_npu, dtype, caplog):
    sound = torch_npu.npu_add_rms_norm
    torch_npu.npu_add_rms_norm = lambda states, *others: (*sound(states, *others)[:2], states)
    device = verified(NpuDevice(for_megatron=False), dtype, 16)
    assert [message.split()[1] for message in caplog.messages] == ["add+norm"]
    assert device.add_rms_norm(torch.ones(1, 1), torch.ones(1, 1), torch.ones(1), 0)[1].item() == 2


def test_a_kernel_that_ends_the_task_queue_stops_the_start(torch_npu, dtype):
    """The reference path would run on the same device, and its operators be dropped too."""
    torch_npu.fail_in_queue("The current working operator name is aclnnFlashAttentionVarLenScore.")
    with pytest.raises(RankError, match=r"attention kernel raised .*aclnnFlashAttention.* NPU 0 no longer computes"):
        verified(NpuDevice(for_megatron=False), dtype, 16)
