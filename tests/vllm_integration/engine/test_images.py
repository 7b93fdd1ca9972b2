"""Gemma's image tokens attend to each other in both directions: in all layers of Gemma 3, and in 4's sliding ones."""

import pytest
import tokenizers
import torch
import transformers
from engines import CLOSE, distributions, divergences, engine, exact_distributions
from PIL import Image
from safetensors.torch import load, save_file
from twins import FULL, SIZES, SLIDING, VOCABULARY, rescale, text_config

MARKS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>", "audio_token": "<audio>"}
MARKS |= {"video_token": "<|video|>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
WORDS = ["<pad>", "<eos>", "<bos>", *MARKS.values(), *("\n" * count for count in range(1, 5))]
WORDS += [f"w{index}" for index in range(len(WORDS), VOCABULARY)]
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    plain = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return transformers.TokenizersBackend(tokenizer_object=words, extra_special_tokens=MARKS, **plain)


def gemma3():
    text = SIZES | {"layer_types": [SLIDING, FULL], "sliding_window": 100, "query_pre_attn_scalar": 64}
    marks = {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": 5, "mm_tokens_per_image": 64}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION | {"image_size": 32, "vision_use_head": False}, **marks
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer(), image_seq_length=64), "<boi>"


def gemma4():
    text = text_config("gemma4", use_bidirectional_attention="vision", sliding_window=50, tie_word_embeddings=True)
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128, "patch_size": 16}
    marks = {"boi_token_id": 3, "eoi_token_id": 4, "image_token_id": 5, "audio_token_id": 6, "video_token_id": 7}
    vision["default_output_length"] = 70
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, vision_soft_tokens_per_image=70, **marks)
    images = transformers.Gemma4ImageProcessor(max_soft_tokens=70)
    sound, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return config, transformers.Gemma4Processor(sound, images, tokenizer(), video, image_seq_length=70), "<image>"


@pytest.mark.parametrize("family", [pytest.param(gemma3, marks=pytest.mark.slow), gemma4])
def test_an_image_after_a_packed_past_and_a_hit_that_ends_inside_it(tmp_path, family):
    config, processor, mark = family()
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # it starts as zeros, which would make all of an image's tokens alike
            torch.nn.init.normal_(parameter, std=0.2)
    rescale(model)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    if family is gemma3:  # vLLM knows the published checkpoints' names
        weights = load((tmp_path / "model.safetensors").read_bytes())
        weights = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in weights.items()}
        save_file(weights, tmp_path / "model.safetensors")
    image = Image.fromarray(torch.randint(256, (48, 48, 3), dtype=torch.uint8).numpy())
    text = " ".join(WORDS[index] for index in torch.randint(14, VOCABULARY, (250,))) + f" {mark} w20 w21 w22 w23 w24"
    inputs = dict(processor(text=text, images=image, return_tensors="pt", return_mm_token_type_ids=True))
    prompt, kinds = inputs.pop("input_ids")[0].tolist(), next(name for name in inputs if name.endswith("type_ids"))
    inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image_position", kinds))}
    assert inputs[kinds][0, 255:257].all()
    exact = exact_distributions(model, [(prompt, [20])], **inputs)
    causal = exact_distributions(model, [(prompt, [20])], **inputs | {kinds: inputs[kinds] * 0})

    options = {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}, "block_size": 64}
    with engine(tmp_path, "pack8", max_num_batched_tokens=200, **options) as llm:
        for hit in (0, 256):
            rows, hits = distributions(llm, [({"prompt": text, "multi_modal_data": {"image": image}}, [20])])
            error, of_causal = divergences(exact, rows).max(), divergences(exact, causal).max()
            print(f"{family.__name__}: KL {error:.1e}, where causal attention would have {of_causal:.1e}")
            assert hits == [hit] and error < min(CLOSE, of_causal / 20)
