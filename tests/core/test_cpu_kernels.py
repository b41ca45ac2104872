import random

import pytest

torch = pytest.importorskip("torch")

from dspark_plugin.cpu import _linear  # noqa: E402
from dspark_plugin.cpu._attention import Span, group_spans  # noqa: E402
from dspark_plugin.cpu._layers import rms_norm, rotate_  # noqa: E402
from dspark_plugin.cpu._linear import PackedLinear  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [1, 3, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_and_norm_match_torch(rows, dtype):
    x, weight, bias = (torch.randn(*shape).to(dtype) for shape in ((rows, 200), (50, 200), (50,)))
    close = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.1, "rtol": 0.02}
    torch.testing.assert_close(PackedLinear(weight)(x, bias), torch.nn.functional.linear(x, weight, bias), **close)
    torch.testing.assert_close(rms_norm(x, weight[0], 1e-5), torch.rms_norm(x, (200,), weight[0], 1e-5), **close)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_is_complex_multiplication(interleaved):
    x, angles = torch.randn(5, 2, 12), torch.randn(5, 1, 4)
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.ones(()), angles)
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    rotate_(x, torch.cat([angles.cos(), angles.sin()], -1), interleaved=interleaved)
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("seed", range(25))
def test_batched_attention_equals_one_query_at_a_time(seed):
    rng = random.Random(seed)
    window, soft_cap = rng.choice([None, 1, 5, 40]), rng.choice([None, 3.0])
    spans, rows = [], 0
    for request in range(rng.randint(1, 9)):
        queries = rng.choice([1, 1, 2, 6, 50])
        spans.append(Span(request, rows, queries, queries + rng.choice([0, 3, 30, 400]), causal=rng.random() < 0.7))
        rows += queries
    query, output = torch.randn(rows, 6, 8), torch.zeros(rows, 6, 8)
    cache = torch.full((len(spans), 450, 2, 16), torch.nan)  # what a request does not own must not be read
    for span in spans:
        cache[span.request, : span.length].normal_()

    for group in group_spans(spans, window=window, heads_per_kv_head=3):
        keys, values = cache[group.requests[:, None], group.key_positions].transpose(1, 2).chunk(2, -1)
        group.attend(query, keys, values, output, scale=0.4, soft_cap=soft_cap)

    for span in spans:
        for offset in range(span.queries):
            here = span.length - span.queries + offset
            seen = [k for k in range(here + 1 if span.causal else span.length) if abs(k - here) < (window or 999)]
            keys, values = cache[span.request, seen].repeat_interleave(3, dim=1).chunk(2, -1)
            scores = torch.einsum("hd,khd->hk", query[span.first_row + offset], keys) * 0.4
            weights = (scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)).softmax(-1)
            torch.testing.assert_close(output[span.first_row + offset], torch.einsum("hk,khd->hd", weights, values))


def test_a_decode_batch_is_one_call_and_a_prefill_another():
    decodes = [Span(i, 3 * i, 3, 90 + i, True) for i in range(8)]
    assert len(group_spans(decodes, window=None, heads_per_kv_head=1)) == 1
    assert len(group_spans([*decodes, Span(8, 24, 500, 500, True)], window=None, heads_per_kv_head=1)) == 2


@pytest.mark.parametrize("plain_wins", [False, True])
def test_a_linear_layer_gives_the_same_whichever_way_is_faster_for_one_row(plain_wins, monkeypatch):
    packed_rows, packed = [], _linear._packed_linear
    monkeypatch.setattr(_linear, "_one_row_is_faster_plain", lambda: plain_wins)
    monkeypatch.setattr(
        _linear, "_packed_linear", lambda x, *rest: (packed_rows.append(x.shape[1]), packed(x, *rest))[1]
    )
    weight, bias = torch.randn(512, 256), torch.randn(512)
    layer = _linear.PackedLinear(weight)
    for x in (torch.randn(1, 1, 256), torch.randn(1, 3, 256)):
        torch.testing.assert_close(layer(x, bias), x @ weight.T + bias, atol=1e-4, rtol=1e-4)
    assert packed_rows == ([3] if plain_wins else [1, 3])
