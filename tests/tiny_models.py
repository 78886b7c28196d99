"""Tiny random models with an offline tokenizer, and plain transformers as the reference for their scores."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, BOS, EOS, TURN = 0, 1, 2, 3
SPECIAL_TOKENS = ["<pad>", "<bos>", "<eos>", "<turn>"]
# Like Llama's, it writes its own BOS, and ends every turn with the end token.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<turn>{{ message['role'] }}\n{{ message['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_COMMON = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "vocab_size": 288,  # padded past the tokenizer's 260, as real vocabularies are
    "max_position_embeddings": 2048,
    "pad_token_id": PAD,
}
_DECODER = _COMMON | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}
# Recurrent layers on both sides of attention, so that each stage of a pipeline gets another mix.
_HYBRID = _DECODER | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED_EXPERT),
    "llama": ("llama", _DECODER),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", _DECODER),
    "mistral": ("mistral", _DECODER | {"sliding_window": 24}),
    "qwen3_moe": ("qwen3_moe", _DECODER | _QWEN_EXPERTS),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4}),
    "gemma": ("gemma", _DECODER | {"tie_word_embeddings": True}),
    "deberta": ("deberta-v2", _COMMON | {"pooler_hidden_size": 64, "type_vocab_size": 2, "relative_attention": True}),
}


def tiny_tokenizer(*, encoder=False, chat_template=CHAT_TEMPLATE):
    """One token a byte. A decoder's adds a BOS to plain text; an encoder's frames a text pair, and has no template."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A <eos>" if encoder else "<bos> $A",
        pair="<bos> $A <eos> $B:1 <eos>:1" if encoder else "<bos> $A $B",
        special_tokens=[("<bos>", BOS), ("<eos>", EOS)],
    )
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    if encoder:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            model_input_names=["input_ids", "token_type_ids", "attention_mask"],
            cls_token="<bos>",
            sep_token="<eos>",
            **special,
        )
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, chat_template=chat_template, **special
    )


def save_tiny_model(
    folder, family="llama", *, causal=False, num_labels=1, seed=0, chat_template=CHAT_TEMPLATE, **config
):
    """Save a sequence classifier, or a causal language model. `config` overrides transformers' config fields."""
    model_type, defaults = FAMILIES[family]
    model_config = transformers.AutoConfig.for_model(model_type, **(defaults | config), num_labels=num_labels)
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    model = auto.from_config(model_config)
    _randomise(model, seed)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tiny_tokenizer(encoder=family == "deberta", chat_template=chat_template).save_pretrained(folder)
    return Path(folder)


def _randomise(model, seed):
    """Every weight matters: activations stay near unit size, and attention is far from uniform."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.data = 0.3 * noise
        elif name.endswith("A_log"):  # recurrent heads remember from a few tokens to hundreds
            weight.data = torch.linspace(-5, 0, len(weight))
        elif weight.dim() == 1:
            weight.data = 1 + 0.3 * noise
        else:
            inputs = weight.shape[-1 if "conv1d" in name else 1]
            weight.data = noise if "embed" in name else noise / inputs**0.5


def _load(auto, folder, dtype=torch.float32):
    transformers.logging.disable_progress_bar()
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def _batch_of_one(tokens):
    return torch.tensor([[int(token) for token in tokens]])


@torch.no_grad()
def reference_scores(folder, token_lists, dtype=torch.float32):
    """[rows, outputs], one row at a time, read at the true last token."""
    model = _load(transformers.AutoModelForSequenceClassification, folder, dtype)
    model.config.pad_token_id = None  # with no pad id, transformers reads the last position
    return np.stack([model(_batch_of_one(tokens)).logits[0].float().numpy() for tokens in token_lists])


@torch.no_grad()
def reference_features(folder, token_lists):
    """[rows, hidden]: the last token's state, after the final norm."""
    model = _load(transformers.AutoModel, folder)
    return np.stack([model(_batch_of_one(tokens)).last_hidden_state[0, -1].numpy() for tokens in token_lists])


@torch.no_grad()
def reference_log_likelihoods(folder, token_lists, response_starts):
    """[rows, 1]: the summed log-probability of each row's tokens from its response's start."""
    model = _load(transformers.AutoModelForCausalLM, folder)
    sums = []
    for tokens, start in zip(token_lists, response_starts, strict=True):
        ids = _batch_of_one(tokens)
        log_probabilities = model(ids).logits[0, start - 1 : -1].log_softmax(-1)
        sums.append([log_probabilities.gather(1, ids[0, start:, None]).sum().item()])
    return np.array(sums, dtype=np.float32)


@lru_cache
def _tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def chat_tokens(folder, prompt, response):
    """A row's tokens, made as model cards make them. `prompt` and `response` are text or chat messages."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    messages += [{"role": "assistant", "content": response}] if isinstance(response, str) else response
    tokenizer = _tokenizer_in(str(folder))
    return tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)["input_ids"]
