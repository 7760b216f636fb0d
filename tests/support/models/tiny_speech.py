"""Tiny random Qwen3-TTS and Qwen3-ForcedAligner checkpoints in the released layouts.

`python -m tests.support.models.tiny_speech FOLDER` saves those that `tests/golden/qwen3_tts.py` reads.
"""

import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import (
    Qwen3ASRConfig,
    Qwen3ASRForTokenClassification,
)

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.models import qwen3_aligner, qwen3_tts
from stages.models.qwen3_tts.cloning import CodecEncoder, speaker_net
from stages.models.qwen3_tts.codec import CodecDecoder
from stages.models.qwen3_tts.model_info import CODEC, ModelInfo
from stages.models.qwen3_tts.network import Talker
from tests.support.models.qwen3_tts_cases import CHECKPOINTS

WIDTH = 32  # of a speaker embedding
CODEBOOK, GROUPS = 64, 4
SHIFT = 2048 - CODEBOOK  # from the released ids of control codes, speakers and languages
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>", "<think>"]
LAYERS = {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYERS |= {"head_dim": 16, "rope_theta": 100}


def save_qwen3_tts(folder, variant="CustomVoice", *, endless=False, seed=0):
    """CustomVoice has the nine released voices. It says a text in about a frame a byte, or if `endless`, for ever."""
    folder = Path(folder)
    shutil.copytree(qwen3_tts.OUTLINES[f"Qwen/Qwen3-TTS-12Hz-1.7B-{variant}"], folder, dirs_exist_ok=True)
    _shrink_talker(folder, _save_tokenizer(folder), narrow=variant != "VoiceDesign")
    _shrink_codec(folder / CODEC)
    card = ModelInfo.read(Checkpoint(str(folder)))
    weights = _random(Talker(card.talker), "talker.", seed)
    if card.clones:
        weights |= _random(speaker_net(card), "speaker_encoder.", seed)
    _set_clock(weights, card, endless)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    weights = _random(CodecDecoder(card.decoder), "decoder.", seed) | _random(CodecEncoder(card), "encoder.", seed)
    weights |= {
        f"decoder.quantizer.rvq_{books}.input_proj.weight": torch.zeros(8, 16, 1) for books in ("first", "rest")
    }
    for name, values in weights.items():  # so that few samples clip
        if name.startswith("decoder.decoder.") and name.endswith(("conv2.conv.weight", "6.conv.weight")):
            values *= 0.15
    save_file(weights, folder / CODEC / "model.safetensors", {"format": "pt"})
    return folder


def save_qwen3_aligner(folder, *, seed=0):
    """Its times mean nothing. They lie in the first two seconds, though it takes clips of any released length."""
    folder = Path(folder)
    shutil.copytree(qwen3_aligner.OUTLINES[qwen3_aligner.RELEASED], folder, dirs_exist_ok=True)
    config = _read(folder / "config.json")
    config["audio_config"] |= {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    config["audio_config"] |= {"encoder_ffn_dim": 16, "downsample_hidden_size": 4, "output_dim": WIDTH}
    config["text_config"] |= LAYERS | {"hidden_size": WIDTH, "vocab_size": 264}
    _write(folder / "config.json", config)
    weights = _random(Qwen3ASRForTokenClassification(Qwen3ASRConfig.from_pretrained(folder)), "", seed)
    for name, values in weights.items():  # sharp attention that outweighs the token itself, so that times vary
        values *= 4 if name.endswith(("q_norm.weight", "o_proj.weight")) else 1
    weights["score.weight"][25:] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _read(path):
    return json.loads(path.read_bytes())


def _write(path, content):
    path.write_text(json.dumps(content))


def _random(module, prefix, seed):
    """Each weight from its own name, biases and norms too, so that none depends on a library's initialisation."""
    weights = {}
    for name, like in module.state_dict().items():
        values = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(like.shape)
        if like.ndim == 1:
            values = 0.1 * values + name.endswith(("weight", "usage", "scale", "gamma", "initialized"))
        elif "embed" not in name:
            values *= like.shape[1:].numel() ** -0.5
        weights[prefix + name] = torch.tensor(values, dtype=torch.float32)
    return weights


def _save_tokenizer(folder):
    """Bytes, and the one word that the authors' code counts on being a token. Returns the control tokens' ids."""
    merges = [("assistant"[:size], "assistant"[size]) for size in range(1, 9)]
    names = [*_read(folder / "vocab.json"), *map("".join, merges)]
    _write(folder / "vocab.json", {name: index for index, name in enumerate(names)})
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges))
    added = {len(names) + i: {"content": name, "special": name != "<think>"} for i, name in enumerate(CONTROLS)}
    _write(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added})
    return list(added)


def _shrink_talker(folder, controls, narrow):
    config = _read(folder / "config.json")
    names = ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")
    config |= {f"{name}_token_id": token for name, token in zip(names, controls[1:], strict=False)}
    talker = config["talker_config"]
    talker |= {name: code - SHIFT for name, code in talker.items() if name.startswith("codec_") and type(code) is int}
    for table in ("spk_id", "codec_language_id"):
        talker[table] = {name: code - SHIFT for name, code in talker[table].items()}
    talker |= LAYERS | {"hidden_size": WIDTH, "num_code_groups": GROUPS, "vocab_size": talker["vocab_size"] - SHIFT}
    talker |= {"text_hidden_size": 24, "text_vocab_size": controls[-1] + 1}
    talker["rope_scaling"]["mrope_section"] = [4, 2, 2]
    talker["code_predictor_config"] |= LAYERS | {"num_code_groups": GROUPS, "vocab_size": CODEBOOK, "rope_theta": 20}
    talker["code_predictor_config"]["hidden_size"] = 16 if narrow else WIDTH  # as in the 1.7B models, or the 0.6B
    if "speaker_encoder_config" in config:
        config["speaker_encoder_config"] |= {"enc_dim": WIDTH, "enc_channels": [16, 16, 16, 16, 48]}
    _write(folder / "config.json", config)
    _write(folder / "generation_config.json", {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.05})


def _shrink_codec(folder):
    config = _read(folder / "config.json")
    shared = LAYERS | {"hidden_size": 16, "codebook_size": CODEBOOK, "sliding_window": 5}
    config["decoder_config"] |= shared | {"latent_dim": 24, "codebook_dim": 16, "decoder_dim": 32}
    config["decoder_config"]["num_quantizers"] = config["encoder_valid_num_quantizers"] = GROUPS
    config["encoder_config"] = shared | {"_frame_rate": 12.5, "num_filters": 2, "upsample_groups": 16}
    config["encoder_config"] |= {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 6}
    _write(folder / "config.json", config)
    features = {"feature_extractor_type": "EncodecFeatureExtractor", "feature_size": 1, "sampling_rate": 24000}
    _write(folder / "preprocessor_config.json", features)


def _set_clock(weights, card, endless):
    """Makes the end code win once text padding fills about a third of the sequence.

    Channel 0 marks that padding. One head averages it into channel 1, which the end code's logit reads.
    """
    talker = {name.removeprefix("talker."): values for name, values in weights.items()}
    for name, values in talker.items():
        if "codec_embedding" in name or name == "codec_head.weight":
            values[:, :2] = 0
        elif re.match(r"text_projection|speaker_encoder\.fc|model\..*(o|down)_proj", name):
            values[:2] = 0
    talker["model.text_embedding.weight"][:, 0] = 0
    talker["model.text_embedding.weight"][card.config["tts_pad_token_id"], 0] = 3
    tags = [code for name, code in card.talker.items() if "think" in name]
    talker["model.codec_embedding.weight"][tags, 0] = -3  # the padding over these does not count
    talker["text_projection.linear_fc1.weight"][0, 0] = talker["text_projection.linear_fc2.weight"][0, 0] = 1
    talker["text_projection.linear_fc2.bias"][1] = -4 if endless else -1.1
    attention = {kind: talker[f"model.layers.0.self_attn.{kind}_proj.weight"] for kind in "qvo"}
    attention["q"][: LAYERS["head_dim"]] = attention["v"][0] = 0
    attention["v"][0, 0], attention["o"][1, 0] = 1, 2
    talker["codec_head.weight"][card.talker["codec_eos_token_id"]] = 100 * torch.eye(WIDTH)[1]


if __name__ == "__main__":
    for label, (kind, never_ends) in CHECKPOINTS.items():
        save_qwen3_tts(Path(sys.argv[1], label), kind, endless=never_ends)


def load_aligner(folder, **options):
    model = qwen3_aligner.describe(Checkpoint(str(folder)))
    return load_stage(model.stages[0], StageOptions(model.checkpoint, **options))
