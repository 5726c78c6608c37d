"""Models as their publishers lay them out: real shapes, older spellings and multimodal wrappers."""

import json
from inspect import signature

import peft
import pytest
import torch
import transformers
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from inkstream.checkpoints.checkpoint import FAMILIES
from inkstream.checkpoints.shapes import parameter_shapes
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.positions import rotations
from tests.checkpoints.test_families import ONLY_SPECS, assert_same_logits
from tests.support import families
from tests.support.checkpoints import REMOVED, edit_json, edit_weights, save_random
from tests.support.families import FULL, PUBLISHED, SLIDING, published_spec


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_tensors_and_angles_of_transformers(name):
    settings, spec = json.loads(json.dumps(PUBLISHED[name])), published_spec(name)
    family = FAMILIES[settings["model_type"]]
    config = transformers.AutoConfig.for_model(**settings).get_text_config()
    assert spec.context == config.max_position_embeddings
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    theirs = {key.removeprefix("model."): each for key, each in model.state_dict().items()}
    readers = family.rearrange({key: each.clone for key, each in theirs.items()}, vars(config))
    theirs = {key: read() for key, read in readers.items()}
    for parameter, shape in parameter_shapes(spec).items():
        assert torch.cat([theirs.pop(key) for key in family.sources(parameter)]).shape == shape
    assert list(theirs) == ["lm_head.weight"] * config.tie_word_embeddings

    positions, rotary = torch.tensor([0, 7, 1000]), type(model.model.rotary_emb)(config)
    kinds = getattr(config, "layer_types", None)
    for index, layer in enumerate(spec.layers):
        if (kinds and kinds[index] not in (FULL, SLIDING)) or not layer.mixer.rope:
            continue
        own = [kinds[index]] if "layer_type" in signature(rotary.forward).parameters else []
        cos, sin = rotary(torch.zeros(1), positions[None], *own)
        expected = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
        torch.testing.assert_close(
            rotations(positions, layer.mixer.rope), expected, atol=2e-4, rtol=0
        )
        window = None if kinds and kinds[index] == FULL else config.sliding_window
        assert min(layer.mixer.window or spec.context, spec.context) == min(
            window or spec.context, spec.context
        )


def test_phi_4_minis_long_frequencies_are_those_of_transformers():
    spec, positions = published_spec("phi-4-mini"), torch.tensor([0, 7, 4096])
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(PUBLISHED["phi-4-mini"])))
    cos, sin = Phi3RotaryEmbedding(config)(torch.zeros(1), positions[None])
    ours = rotations(spec.rope_switch + positions, spec.attentions[0].rope)
    expected = torch.cat([cos[0, :, :48], sin[0, :, :48]], -1)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def save_multimodal(folder, kind, text):
    """The whole model, and its text model alone."""
    oracle = save_random(folder, text, **ONLY_SPECS[text], tie_word_embeddings=True)
    config = transformers.AutoConfig.for_model(
        kind, text_config=oracle.config.to_dict(), vision_config=dict(VISION)
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(oracle.model.state_dict())
    whole.save_pretrained(folder)
    return whole.eval(), oracle


@pytest.mark.parametrize("trained", ["whole", "text"])
def test_an_adapter_of_a_multimodal_model_changes_its_text_model(tmp_path, trained):
    whole, text = save_multimodal(tmp_path, "gemma3", "gemma3_text")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(whole if trained == "whole" else text, config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_same_logits(tmp_path, adapted.requires_grad_(False))


@pytest.mark.parametrize(
    ("kind", "text"),
    [("gemma3", "gemma3_text"), ("gemma4", "gemma4_text"), ("mistral3", "ministral3")],
)
def test_a_multimodal_checkpoint_serves_its_text_model_and_reads_nothing_else(tmp_path, kind, text):
    _, oracle = save_multimodal(tmp_path, kind, text)

    def spoil(tensors):  # reading an integer tensor is an error
        assert any("vision" in name for name in tensors)
        return {n: each if "language_model" in n else each.int() for n, each in tensors.items()}

    edit_weights(tmp_path, spoil)
    assert_same_logits(tmp_path, oracle)


def test_qwen3_5_reads_neither_its_vision_tower_nor_its_head_for_further_tokens(tmp_path):
    oracle = save_random(tmp_path, "qwen3_5_text", **ONLY_SPECS["qwen3_5_text"])
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": text})
    )
    tensors = {
        name.replace("model.", "model.language_model."): each
        for name, each in oracle.state_dict().items()
    }
    spare = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], torch.ones(1).int())
    edit_weights(tmp_path, lambda _: tensors | spare)
    assert_same_logits(tmp_path, oracle)


def test_a_multimodal_config_may_name_its_end_token_only_for_the_text_model(tmp_path):
    save_random(tmp_path, "qwen3_5_text", **ONLY_SPECS["qwen3_5_text"])
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": text})
    )
    (tmp_path / "generation_config.json").unlink()
    assert read_tokenizer(tmp_path).end_tokens == (text["eos_token_id"],)


def test_gemma_4_may_keep_matrices_for_the_keys_that_it_shares(tmp_path):
    oracle = save_random(tmp_path, "gemma4_text", **families.FAMILIES["gemma4_text"])
    spare = [f"model.layers.3.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")]
    edit_weights(tmp_path, lambda tensors: tensors | dict.fromkeys(spare, torch.ones(1)))
    edit_json(tmp_path / "config.json", per_layer_config=REMOVED, global_head_dim=40)
    assert_same_logits(tmp_path, oracle)
