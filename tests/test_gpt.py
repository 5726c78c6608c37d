"""The trainable module, its config and its cache."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from inkstream import GPT, GptConfig, KvCache
from inkstream.functional import activate
from inkstream.gpt import Block, CausalSelfAttention
from inkstream.spec import layer_spec_of
from tests.support.models import VARIANTS, random_gpt

SMALL = GptConfig(
    vocab_size=13, max_positions=12, layers=2, heads=2, dimension=8, dtype=torch.float64
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def some_ids(*shape):
    return torch.randint(SMALL.vocab_size, shape)


def stream(*shape):
    return torch.randn(shape, dtype=torch.float64)


def next_token_loss(model, ids):
    return cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"dimension": 9}, "must divide by heads"),
        ({"heads": 0}, "heads must be a positive"),
        ({"layers": 0}, "layers must be a positive"),
        ({"layers": True}, "layers must be a positive"),
        ({"vocab_size": 2.5}, "vocab_size must be a positive"),
        ({"kv_heads": 3}, "must divide by kv_heads"),
        ({"dropout": 1.0}, "dropout"),
        ({"positions": "alibi"}, "positions must be one of"),
        ({"positions": "rotary", "head_dimension": 3}, "even head size"),
        ({"head_bias": True}, "tied_head"),
        ({"attention_projection": False, "head_dimension": 6}, "must equal dimension"),
    ],
)
def test_an_impossible_config_is_refused(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        replace(SMALL, **fields)


def test_attention_is_a_masked_softmax_over_fused_queries_keys_and_values():
    attention, x = CausalSelfAttention(SMALL).double(), stream(3, 5, 8)
    queries, keys, values = attention.qkv(x).view(3, 5, 3, 2, 4).unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", queries, keys) / math.sqrt(4)
    weights = (scores + torch.full((5, 5), -math.inf).triu(1)).softmax(-1)
    mixed = torch.einsum("bhqk,bkhd->bqhd", weights, values).flatten(2)
    torch.testing.assert_close(attention(x), attention.proj(mixed), atol=1e-12, rtol=0)


@pytest.mark.parametrize("shape", [(5, 8), (1, 5, 7), (1, 1, 5, 8), (1, 13, 8)])
def test_attention_refuses_a_wrong_shape_or_too_many_positions(shape):
    with pytest.raises(ValueError, match=r"attention needs|do not fit"):
        CausalSelfAttention(SMALL).double()(stream(*shape))


def test_no_position_sees_a_later_one_however_large_it_is():
    attention, x = CausalSelfAttention(SMALL).double(), stream(1, 7, 8)
    changed = x.clone()
    changed[:, 4] += 1e9
    before, after = attention(x), attention(changed)
    assert torch.equal(before[:, :4], after[:, :4])
    assert not torch.allclose(before[:, 4], after[:, 4])
    assert after.isfinite().all()


@pytest.mark.parametrize("kind", [CausalSelfAttention, Block])
def test_gradients_match_finite_differences(kind):
    module = kind(SMALL).double()
    names, parameters = zip(*module.named_parameters(), strict=True)

    def run(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(
        run, (stream(2, 3, 8).requires_grad_(), *parameters), fast_mode=True
    )


def test_both_gelus_follow_their_formulas_and_the_default_is_tanh():
    x = torch.linspace(-6, 6, SMALL.mlp_width, dtype=torch.float64)
    exact = x / 2 * (1 + torch.erf(x / math.sqrt(2)))
    tanh = x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    torch.testing.assert_close(activate(x, layer_spec_of(SMALL).mlp), tanh)
    mlp = layer_spec_of(replace(SMALL, tanh_gelu=False)).mlp
    torch.testing.assert_close(activate(x, mlp), exact)


def test_logits_come_for_every_position_or_only_the_last():
    model, ids = random_gpt(SMALL), some_ids(3, 12)
    logits = model(ids)
    assert (logits.shape, logits.dtype) == ((3, 12, 13), torch.float64)
    assert logits.is_contiguous()
    torch.testing.assert_close(model(ids, last_only=True), logits[:, -1:])


@pytest.mark.parametrize(
    ("ids", "error", "complaint"),
    [
        (torch.tensor([1, 2]), ValueError, r"\[B, T\]"),
        (torch.tensor([[1.0]]), TypeError, "int64"),
        (torch.tensor([[1]], dtype=torch.int32), TypeError, "int64"),
        (torch.tensor([[13]]), IndexError, "out of range"),
        (torch.tensor([[-1]]), IndexError, "out of range"),
        (torch.tensor([[0] * 13]), ValueError, "13 positions do not fit a context of 12"),
    ],
)
def test_bad_ids_are_refused(ids, error, complaint):
    with pytest.raises(error, match=complaint):
        GPT(SMALL)(ids)


def test_parameters_have_their_documented_names_and_shapes():
    matrices = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    block = matrices | {"ln1": (8,), "ln2": (8,)}
    modules = {f"blocks.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    expected = {"token_embedding.weight": (13, 8), "position_embedding.weight": (12, 8)}
    for name, shape in (modules | {"ln_final": (8,)}).items():
        expected |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    assert {name: value.shape for name, value in GPT(SMALL).state_dict().items()} == expected


def test_the_head_is_the_token_embedding():
    model = random_gpt(SMALL)
    model(torch.tensor([[0]]))[0, 0, 5].backward()
    touched = model.token_embedding.weight.grad.any(dim=1).nonzero().flatten()
    assert touched.tolist() == [0, 5]  # the row that was read, and the row that was scored


@pytest.mark.parametrize(
    ("config", "count"),
    [(SMALL, 13 * 8 + 12 * 8 + 2 * (12 * 8**2 + 13 * 8) + 2 * 8), (GptConfig(), 124_439_808)],
)
def test_parameter_count(config, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in GPT(config).parameters()) == count


def test_a_new_model_has_small_weights_and_predicts_evenly():
    model = GPT(GptConfig(vocab_size=90, max_positions=64, layers=8, heads=2, dimension=64))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            assert (parameter == (1 if name.endswith("weight") else 0)).all(), name
        else:
            writes_residual = ".proj." in name or ".fc2." in name
            spread = 0.02 / math.sqrt(2 * 8) if writes_residual else 0.02
            assert parameter.std().item() == pytest.approx(spread, rel=0.05), name
    loss = next_token_loss(model, torch.randint(90, (4, 64)))
    assert loss.item() == pytest.approx(math.log(90), abs=0.1)


def test_a_model_can_learn_one_sequence_by_heart():
    model, ids = GPT(SMALL), torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3]])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        (loss := next_token_loss(model, ids)).backward()
        optimizer.step()
    assert loss < 0.05


def test_dropout_acts_only_in_training_mode():
    model, ids = random_gpt(replace(SMALL, dropout=0.5)), some_ids(1, 6)
    assert torch.equal(model(ids), random_gpt(SMALL)(ids))
    model.train()
    assert not torch.equal(model(ids), model(ids))


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_a_cache_gives_the_logits_of_the_whole_sequence(variant):
    model = random_gpt(replace(VARIANTS[variant], dtype=torch.float64))
    ids, cache = some_ids(2, 14), KvCache()
    for _ in range(2):
        pieces = [model(piece, cache) for piece in ids.split([5, 1, 1, 4, 2, 1], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids), atol=1e-10, rtol=0)
        assert [layer.length for layer in cache.layers] == [14, 14]
        cache.clear()
        ids = some_ids(2, 14)  # a cleared cache leaves no trace of the first prompt


def test_a_cache_grows_in_place_and_keeps_no_view_of_its_input():
    (layer,) = KvCache().bind(layers=1, context=4)
    new = torch.ones(1, 2, 1, 3)
    first, _ = layer.extend(new, new)
    new += 1
    second, _ = layer.extend(new, new)
    assert second.data_ptr() == first.data_ptr()
    assert second[0, 0, :, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("capacity", "other", "shape", "complaint"),
    [
        (None, {}, (1, 3), "13 positions do not fit a context of 12"),
        (11, {}, (1, 2), "12 positions do not fit a cache of 11"),
        (None, {"layers": 3}, (1, 1), "has 2 layers but the model has 3"),
        (None, {"heads": 4}, (1, 1), "another model"),
        (None, {}, (2, 1), "another batch size"),
    ],
)
@torch.no_grad()
def test_a_misused_cache_is_refused_and_stays_usable(capacity, other, shape, complaint):
    model, ids, cache = random_gpt(SMALL), some_ids(1, 11), KvCache(capacity)
    model(ids[:, :10], cache)
    with pytest.raises(ValueError, match=complaint):
        GPT(replace(SMALL, **other))(some_ids(*shape), cache)
    torch.testing.assert_close(model(ids[:, 10:], cache), model(ids)[:, 10:])
