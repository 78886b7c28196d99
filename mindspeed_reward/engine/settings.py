"""Which network to run, where, and how."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from mindspeed_reward.settings import Settings

# transformers would take these for its own arguments, or they come from each row.
_NOT_TEMPLATE_VARIABLES = {
    *("conversation", "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_dict", "return_tensors", "return_assistant_tokens_mask"),
}


class Layout(Settings):
    """Tensor, pipeline, context, data and expert parallel sizes."""

    # The devices that split each layer.
    tp: int = Field(default=1, ge=1)
    # The stages that split the layers between them.
    pp: int = Field(default=1, ge=1)
    # The devices that split a micro-batch's tokens.
    cp: int = Field(default=1, ge=1)
    # The replicas. Each is a copy of the model, on tp x pp x cp devices.
    dp: int = Field(default=1, ge=1)
    # The replicas, out of dp, that split the experts between them.
    ep: int = Field(default=1, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _dp_defaults_to_ep(cls, sizes: Any) -> Any:
        return {"dp": sizes["ep"]} | sizes if isinstance(sizes, dict) and "ep" in sizes else sizes

    @model_validator(mode="after")
    def _check_ep(self) -> "Layout":
        if self.dp % self.ep:
            raise ValueError(f"ep {self.ep} must divide dp {self.dp}: that many replicas split the experts")
        return self

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def world_size(self) -> int:
        return self.replica_size * self.dp

    @property
    def copies(self) -> int:
        """Of the whole model, experts and all. Each works, and dies, apart from the others."""
        return self.dp // self.ep

    @property
    def expert_ranks(self) -> int:
        """Those that hold one layer's experts between them."""
        return self.tp * self.cp * self.ep


class EngineSettings(Settings):
    # A hub name or a folder. None is the network of the RewardWorker that runs this pipeline.
    model: str | None = None
    # A branch, a tag or a commit on the hub.
    revision: str | None = Field(default=None, min_length=1)
    # Whether the code in the model's folder may run.
    trust_remote_code: bool = False
    # Variables for the chat template, such as enable_thinking.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # `auto` is the checkpoint's own on an accelerator, and float32 on a CPU.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    # `auto` is an NPU or a GPU if there is one, and else the CPU.
    device: Literal["auto", "cpu", "npu", "cuda"] = "auto"
    # Whose layers run the model. `auto` is Megatron for the families that we have tuned.
    engine: Literal["auto", "megatron", "transformers"] = "auto"
    # {tp, pp, cp, dp, ep}, each 1 unless given.
    parallel: Layout = Layout()
    # The most tokens in a row; None is the model's context.
    max_length: int | None = Field(default=None, ge=1)
    # A truncated row keeps its end, and has `truncated_tokens` in its extras.
    overlong: Literal["fail", "truncate"] = "fail"
    # Tokens in one micro-batch; None suits the device.
    token_budget: int | None = Field(default=None, ge=1)
    # Megabytes of keys and values that each rank keeps for hot prefixes; 0 is off, and None suits the device.
    cache_mb: float | None = Field(default=None, ge=0)
    # CPU threads for each rank; None shares the cores among the ranks.
    threads: int | None = Field(default=None, ge=1)
    # Seconds that a rank waits for another before it raises.
    rank_timeout: float = Field(default=600, gt=0)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(variables.keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"{', '.join(taken)} cannot be set: give only variables that the template reads")
        return variables
