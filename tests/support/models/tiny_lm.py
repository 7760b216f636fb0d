"""A tiny random causal LM, its stage in this process, and what transformers generates from it."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.messages import Sampling
from stages.text_messages import ChatMessage, TextRequest
from tests.support.models import tiny_glm

TEMPLATE = (
    "{% if messages[-1].role == 'system' %}{{ raise_exception('a system turn may not come last') }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
PROMPTS = ["hi", "What is the capital of France?", "五折 🙂 " * 9]
CONTEXT = 4096


def save_lm(folder, kind="llama", **changes):
    """Its tokens are single bytes and some words, so its answers split characters across tokens."""
    torch.manual_seed(0)
    spelled = [f"Ġ{first}{second}" for first in "bdfgklmnprstvz" for second in ("a", "e", "in", "om", "ut", "ar")]
    names = ["<|turn|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *spelled]
    words = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token=names[0], eos_token=names[1], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": len(names), "max_position_embeddings": CONTEXT}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes, eos_token_id=1))
    tiny_glm.randomize_weights(model)
    with torch.no_grad():
        model.model.norm.weight.normal_()  # or a tied head would repeat its input for ever
        model.lm_head.weight[1] = 0  # greedy answers never end by themselves
    model.save_pretrained(folder)
    return folder


def first_stage(folder, *, dummy=False, **options):
    model = open_model(str(folder), dummy=dummy)
    return load_stage(model.stages[0], StageOptions(model.checkpoint, **options))


def request(prompt, count=24, *, seed=0, stop=(), temperature=0, **sampling):
    return TextRequest((ChatMessage("user", prompt),), seed, Sampling(temperature, **sampling), count, stop)


def run_batched(stage, messages):
    """Each message's outputs. They join one step apart, and leave as they finish."""
    jobs = [stage.open(message) for message in messages]
    waiting, running = list(jobs), []
    while waiting or running:
        if waiting and len(running) < stage.max_batch and stage.has_room(waiting[0]):
            running.append(waiting.pop(0))
            stage.start(running[-1])
        stage.step(running)
        for job in [job for job in running if job.done >= job.total]:
            running.remove(job)
            stage.release(job)
    return [job.outputs for job in jobs]


def tokens(deltas):
    return [token for delta in deltas for token in delta.tokens]


def greedy(folder, messages, count):
    """transformers' prompt, tokens and text."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    written = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()
    return prompt, written, tokenizer.decode(written, skip_special_tokens=True)


def user(content):
    return [{"role": "user", "content": content}]
