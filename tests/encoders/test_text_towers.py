"""Text towers other than the default, as tiny random models, against transformers' documented usage."""

import types

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline.encoders import pretrained, siglip
from pipeline.encoders.settings import EncoderSettings
from pipeline.stages.train.prompts import open_prompt_cache
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Output

TOKENS = ["<unk>", "<pad>", "</s>", "<s>", "a", "dog", "Dog", "runs"]
TEXTS = ["Dog", "a dog runs"]
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 256}
VISION = SMALL | {"image_size": 32, "patch_size": 16}


def save_model(directory, config, pad_token, **tokenizer_options):
    """Return the model and its tokenizer."""
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("</s>", 2), ("<s>", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad_token, **tokenizer_options)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(directory)
    return model, tokenizer


@pytest.mark.parametrize("config_type", ["ChineseCLIPConfig", "AltCLIPConfig", "CLIPConfig"])
def test_padding_does_not_change_a_text_embedding(tmp_path, config_type):
    text_config = SMALL | {"vocab_size": len(TOKENS), "max_position_embeddings": 18, "initializer_range": 0.5}
    config = getattr(transformers, config_type)(text_config=text_config | {"eos_token_id": 2}, vision_config=VISION)
    model, tokenizer = save_model(tmp_path, config, "<pad>", model_max_length=16)
    texts = [*TEXTS, "a dog " * 20]
    expected = [model.get_text_features(**tokenizer(text, truncation=True, return_tensors="pt")) for text in texts]
    vectors = pretrained._embed_texts(str(tmp_path), None, texts)
    torch.testing.assert_close(vectors, torch.cat([output.pooler_output for output in expected]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pad_token", ["<pad>", "</s>"])
def test_siglip_is_padded_with_its_own_token_and_not_masked(tmp_path, pad_token):
    text_config = SMALL | {"vocab_size": len(TOKENS), "max_position_embeddings": 16}
    config = transformers.SiglipConfig(text_config=text_config, vision_config=VISION)
    model, tokenizer = save_model(tmp_path, config, pad_token)
    tokens = tokenizer([text.lower() for text in TEXTS], padding="max_length", max_length=16, return_tensors="pt")
    expected = model.get_text_features(tokens["input_ids"]).pooler_output
    built_in = siglip.load_text_tower(EncoderSettings(encoder="siglip2", weights=str(tmp_path)))(TEXTS)
    for vectors in (built_in, pretrained._embed_texts(str(tmp_path), None, TEXTS)):
        assert torch.cosine_similarity(vectors, expected).min() > 0.999


@pytest.mark.parametrize(
    ("settings", "is_reused"),
    [
        (EncoderSettings(encoder="siglip2"), True),
        (EncoderSettings(encoder="xclip"), True),
        (EncoderSettings(encoder="siglip2", weights="/models/siglip1"), False),
        (EncoderSettings(encoder="BAAI/AltCLIP"), False),
    ],
)
def test_prompt_vectors_of_earlier_releases_are_reused_only_where_they_were_correct(tmp_path, settings, is_reused):
    context = types.SimpleNamespace(
        job=types.SimpleNamespace(features={"rgb": settings}),
        feature_store=types.SimpleNamespace(features={"rgb": types.SimpleNamespace(key="key")}),
        output=Output(str(tmp_path)),
    )
    assert open_prompt_cache(context, "rgb").directory.endswith(hash_to_key("prompts", "key")) == is_reused
