"""Tiny random checkpoints, written by transformers."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
# As in Phi-4-mini, which rotates three quarters of each head.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}
ARCHITECTURES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("Mistral", {"head_dim": 24, "num_key_value_heads": 4}),
    "phi3": ("Phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1024, "pad_token_id": None}),
    "qwen2": ("Qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "smollm3": ("SmolLM3", {"rope_parameters": YARN, "no_rope_layer_interval": 2, "pad_token_id": None}),
}


def byte_tokenizer():
    """One id for each byte, then 256 <|im_start|>, 257 <|im_end|>, 258 <|endoftext|> and 259 <|begin_of_text|>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|begin_of_text|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|begin_of_text|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def write_tiny_model(folder, architecture="llama", tokenizer="bytes", chat_template=None, seed=0, **config_overrides):
    tokens = byte_tokenizer() if tokenizer == "bytes" else transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    if chat_template is not None:
        tokens.chat_template = chat_template
    family, particulars = ARCHITECTURES[architecture]
    settings = {
        "vocab_size": len(tokens),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": tokens.bos_token_id,
        "eos_token_id": tokens.eos_token_id,
    }
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(settings | particulars | config_overrides))
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # they start as all ones or zeros, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter) * (1 if "norm" in name else 0.5)
    transformers.logging.disable_progress_bar()
    model.to(config.dtype).save_pretrained(folder)
    tokens.save_pretrained(folder)
    return folder


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_log_probs(model, prompt, generated, temperature=1.0, kept_ids=None):
    """What transformers gives for each generated token, from one plain sequence."""
    logits = model(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1] / temperature
    if kept_ids:
        mask = torch.full_like(logits, -torch.inf)
        for row, ids in enumerate(kept_ids):
            mask[row, ids] = 0
        logits = logits + mask
    return logits.log_softmax(-1)[range(len(generated)), generated]
