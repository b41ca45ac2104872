"""Random arguments for each kernel. Triton reads its mode at import, so each check is a process of its own.

python -m tests.core.kernel_cases compare | compile
"""

import copy
import json
import sys

import numpy as np
import torch

from dspark_plugin.runtime.device.kernels import (
    BEAM,
    CHILDREN,
    PAGE_TOKENS,
    STOP_TOKENS,
    VOCAB_PARTS,
    _on_host,
    _on_host_trees,
)
from dspark_plugin.runtime.planning import FIRST_SHIFT, NoteColumns
from dspark_plugin.scheduler.confidence import MOST_NODES, NODE_NOTES, Kind, NodeCalibration

ROWS, VOCAB, SEEDS = 6, 12, 24


def ints(rng, below, *shape, least=0, dtype=torch.int32):
    return torch.tensor(rng.integers(least, below, shape), dtype=dtype)


def floats(values):
    return torch.tensor(values, dtype=torch.float32)


def some_rows(rng):
    return torch.tensor(rng.permutation(ROWS)[: rng.integers(1, 5)], dtype=[torch.int32, torch.int64][rng.integers(2)])


def search_pages(rng):
    """Texts of up to seven pages. Each has a copy of its end somewhere, at which its cursor may point."""
    rows, pages, (by_row, missing) = some_rows(rng), int(rng.choice([4, 5, 8])), rng.integers(2, size=2).tolist()
    history, cursors = ints(rng, rng.choice([2, 30, 9999]), ROWS, 7 * PAGE_TOKENS), ints(rng, 99, ROWS, 2)
    lengths = rng.choice([1, 2, 16, 17, 300, PAGE_TOKENS + 1, 4 * PAGE_TOKENS + 2, 6500, 7000], ROWS)
    for row, length in enumerate(lengths):
        size = min(rng.choice([0, 9, 20]), length // 2)
        end = rng.integers(size, length - size + 1)
        history[row, end - size : end] = history[row, length - size : length].clone()
        cursors[row, 0] = rng.choice([0, length - end, length - end + 3, rng.integers(9000)])
    stated = torch.tensor((lengths if by_row else lengths[rows.numpy()]) - missing, dtype=torch.int32)
    drafts = history[rows.long(), 3:7].long()[:, : rng.choice([0, 2, 4, 4])]
    return history, rows, stated, bool(by_row), missing, drafts, cursors, torch.zeros(5, 64, dtype=torch.int64), pages


def copy_best_match(rng):
    _on_host.search_pages(*(searched := search_pages(rng)))
    requests, slots = len(searched[1]), int(rng.choice([5, 15, 16]))
    return *searched, ints(rng, 9, 5, ROWS)[:, :requests], ints(rng, 9, 5, ROWS, slots)[:, :requests]


def choose_blocks(rng):
    rows, lookups, (block, slots) = some_rows(rng), int(rng.integers(3)), [(3, 6), (7, 15), (4, 4)][rng.integers(3)]
    requests, (are_logits, chances_by_row) = len(rows), rng.integers(2, size=2).tolist()
    confidences = rng.normal(1, 2, (ROWS, block)) if are_logits else rng.random((ROWS, block))
    odd = rng.choice([np.nan, -np.inf, np.inf] if are_logits else [np.nan, 0, 1], confidences.shape)
    confidences = np.where(rng.random(odd.shape) < 0.1, odd, confidences)
    inputs = rng.normal(size=(requests, FIRST_SHIFT + lookups + 1))
    inputs[:, :FIRST_SHIFT].T[:] = rng.integers(len(Kind), size=requests), rng.random(requests) < 0.8
    stop_tokens = torch.full((ROWS, STOP_TOKENS), -1, dtype=torch.int32)
    stop_tokens[:, :2] = ints(rng, 3 * VOCAB, ROWS, 2)
    lookup_slots = int(rng.choice([0, block, slots, slots]))
    width = lookup_slots or int(rng.choice([0, block]))
    filled = int(rng.choice([block, block, -(-block // 2)]))
    drafts = ints(rng, VOCAB, ROWS, block, dtype=torch.int64)[:, :filled]
    return (
        *(drafts, floats(confidences)[:, :filled], bool(are_logits), bool(rng.random() < 0.8)),
        ints(rng, 17, max(lookups, 1), block + 1, ROWS) * ints(rng, 2, block + 1, ROWS),
        ints(rng, VOCAB + 2, max(lookups, 1), block + 1, ROWS, slots, least=-1),
        *(int(rng.integers(2**lookups, size=2).max()), lookup_slots, stop_tokens, VOCAB),
        *(floats(rng.random((lookups + 1, len(Kind), 2, slots)) + 0.1), floats(inputs), float(rng.choice([0, 0.25]))),
        *(
            rows,
            ints(rng, 9, requests, slots, dtype=torch.int64)[:, :width],
            floats(rng.random((ROWS, slots)))[:, :width],
        ),
        *(bool(chances_by_row), floats(rng.random((ROWS, NoteColumns(block, lookups).width)))),
    )


def write_tokens(rng):
    rows = some_rows(rng)
    tokens = ints(rng, 99, len(rows), 20, dtype=torch.int64)[:, : rng.integers(1, 20)]
    return ints(rng, 9, ROWS, 80), rows, ints(rng, 50, len(rows)), int(rng.integers(2)), tokens


def drawn_slots(rng):
    return ints(rng, 6, ROWS, 3, dtype=torch.float32)[:, 1]


def make_certain(rng):
    rows, vocab_size = some_rows(rng), int(rng.choice([VOCAB, 9000]))
    logits, tokens = floats(rng.random((len(rows), 4, vocab_size))), ints(rng, vocab_size, len(rows), 4).long()
    return logits, tokens, drawn_slots(rng), rows


def rounds(rng, fewest):
    """Each request's anchor and drafts, where each starts, the requests' rows, and each row's temperature."""
    rows = some_rows(rng)
    starts = torch.tensor(np.cumsum([0, *rng.integers(fewest, 17, len(rows))]), dtype=torch.int32)
    return ints(rng, 5, int(starts[-1])), starts, rows, floats(rng.choice([0, 0.7, 1], ROWS))


def hide_matched_drafts(rng):
    inputs, *rest = rounds(rng, 1)
    slots_with_a_law = ints(rng, 2, ROWS) * ints(rng, 8, ROWS)
    return inputs, *rest, slots_with_a_law, drawn_slots(rng), torch.full_like(inputs, 77), floats(rng.random(ROWS))


def accept_matches(rng):
    inputs, starts, rows, temperatures = rounds(rng, 0)
    drawn = inputs.roll(-1).long() + (ints(rng, 8, len(inputs)) == 0)
    slots_with_a_law, tokens = ints(rng, 3, ROWS), ints(rng, 9, len(rows), 16).long()
    for own, start in zip(tokens, starts.tolist(), strict=False):
        own[: len(drawn[start:][:16])] = drawn[start:][:16]
    counts = slots_with_a_law[rows.long()] + ints(rng, 4, len(rows)).bool()
    return inputs, starts, rows, temperatures, slots_with_a_law, drawn, tokens, counts


def best_of_parts(rng, rows=1):
    logits = 3 * rng.normal(size=(rows, rng.choice([VOCAB, 300, 1000])))
    logits = np.where(rng.random(logits.shape) < 0.02, rng.choice([np.nan, np.inf, -np.inf], logits.shape), logits)
    shape = rows, VOCAB_PARTS, CHILDREN + 1
    return floats(logits), torch.zeros(shape), torch.zeros(shape, dtype=torch.int32)


def grow_beam(rng):
    requests, shape = int(rng.integers(1, 3)), (2, 3, BEAM, CHILDREN + 1)
    logits, values, columns = best_of_parts(rng, requests * BEAM)
    _on_host_trees.best_of_parts(logits, values, columns)
    token_ids = torch.tensor(rng.permutation(2000)) if rng.integers(2) else None
    candidates = ints(rng, 9, *shape), floats(rng.random(shape)), ints(rng, 9, *shape)
    paths = floats(rng.random(2 * BEAM)), *ints(rng, 9, 2, 2 * BEAM, dtype=torch.int64)
    return values, columns, token_ids, int(rng.integers(1, 3)), *candidates, *paths


def choose_trees(rng):
    """One request in four has a drafter that gave no belief, so its tree may run out of candidates."""
    rows, block, slots = some_rows(rng)[:2], int(rng.choice([2, 7])), int(rng.choice([7, 15]))
    shape = (requests := len(rows)), block, BEAM, CHILDREN + 1
    children = torch.tensor(rng.random((*shape[:3], VOCAB)).argsort()[..., : CHILDREN + 1], dtype=torch.int32)
    probs = -np.sort(-rng.dirichlet(np.full(CHILDREN + 1, 0.6), shape[:3])) * (rng.random((requests, 1, 1, 1)) < 0.75)
    stop_tokens = torch.full((ROWS, STOP_TOKENS), -1, dtype=torch.int32)
    stop_tokens[:, 0] = ints(rng, 2 * VOCAB, ROWS)
    weights = NodeCalibration().weights
    return (
        *(ints(rng, VOCAB, requests, 2, dtype=torch.int64)[:, 0], children[:, :, 0, 0].long()),
        *(children, floats(probs), ints(rng, BEAM, *shape, least=-1) * ints(rng, 2, *shape), bool(rng.random() < 0.8)),
        ints(rng, 17, block + 1, ROWS) * ints(rng, 2, block + 1, ROWS),
        *(ints(rng, VOCAB + 2, block + 1, ROWS, slots, least=-1), stop_tokens, rows, VOCAB),
        *(floats(weights + 0.2 * rng.normal(size=weights.shape)), ints(rng, len(Kind), ROWS, 4).float()),
        torch.zeros(2, requests, int(rng.choice([16, 32])), dtype=torch.int64),
        floats(rng.random((ROWS, 1 + MOST_NODES, NODE_NOTES))),
    )


def some_trees(rng, most_requests):
    """Siblings hold different tokens, as a chosen tree's do."""
    requests, width = rng.integers(1, most_requests + 1), rng.choice([16, 16, 32])
    parents = np.maximum(np.arange(width) - rng.integers(1, 5, (requests, width)), 0)
    is_elder_sibling = (parents[:, :, None] == parents[:, None]) & np.tri(width, k=-1, dtype=bool)
    is_elder_sibling[..., 0] = False
    return torch.tensor(np.stack([is_elder_sibling.sum(axis=2), parents]))


def lay_out_trees(rng):
    trees = some_trees(rng, 2)
    cached = torch.tensor(rng.choice([0, 5, 1500, 9000], trees.shape[1]))
    mask = torch.zeros(int((cached + trees.shape[2]).sum()) * trees.shape[2] + 9, dtype=torch.bool)
    return trees, cached, torch.zeros_like(trees[0]), torch.zeros_like(trees), mask


def walk_trees(rng):
    _, requests, width = (trees := some_trees(rng, 4)).shape
    drawn, chains = (ints(rng, 2, requests, size).long() * ints(rng, 2, requests, size) for size in (width, 7))
    return (
        *(
            trees,
            drawn.view(-1).to(torch.int32 if rng.random() < 0.5 else torch.int64),  # a sampler's, or an argmax
            chains,
            ints(rng, 99, requests).long(),
            torch.tensor(rng.permutation(requests * width)),
        ),
        *(*ints(rng, 9, 3, requests, width).long(), ints(rng, 9, 3, requests), ints(rng, 9, 2, requests).long()),
        torch.zeros(ROWS, 1 + MOST_NODES, NODE_NOTES),
    )


CHAIN_CASES = (
    search_pages,
    copy_best_match,
    choose_blocks,
    write_tokens,
    make_certain,
    hide_matched_drafts,
    accept_matches,
)
TREE_CASES = best_of_parts, grow_beam, choose_trees, lay_out_trees, walk_trees
CASES = *CHAIN_CASES, *TREE_CASES


def results(module, name, arguments):
    """Every tensor after the call, so that a write outside a kernel's own part shows too."""
    getattr(module, name)(*(arguments := copy.deepcopy(arguments)))
    if name == "search_pages":  # only the highest of a request's entries is defined
        *arguments, best, pages = arguments
        arguments.append(best[:, : len(arguments[1]) * pages].unflatten(1, (-1, pages)).amax(2))
    return [each for each in arguments if isinstance(each, torch.Tensor)]


def agree(ours, theirs):
    return all(
        torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True) if a.is_floating_point() else torch.equal(a, b)
        for a, b in zip(ours, theirs, strict=True)
    )


def compare(kernels, case):
    """The seeds on which the twins differ, and the number on which a kernel that did nothing would have been caught."""
    differing, caught = [], 0
    for seed in range(SEEDS):
        arguments = case(np.random.default_rng(seed))
        wanted = results(_on_host_trees if case in TREE_CASES else _on_host, case.__name__, arguments)
        differing += [seed] * (not agree(results(kernels, case.__name__, arguments), wanted))
        caught += not agree(
            results(type("Idle", (), {case.__name__: lambda *_: None}), case.__name__, arguments), wanted
        )
    return {"differing": differing, "caught": caught}


def compile_for_sm_90(kernels, case):
    """The size of the machine code of each launch."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    sizes = []

    def run(kernel, *arguments, grid, warmup, **options):
        given = list(zip(kernel.params, arguments, strict=True))
        constants = {each.name: value for each, value in given if each.is_constexpr}
        types = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given}
        source = triton.compiler.ASTSource(kernel, types, constants)
        sizes.append(len(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]))

    JITFunction.run = run
    for seed in range(3):
        getattr(kernels, case.__name__)(*case(np.random.default_rng(seed)))
    return sizes


if __name__ == "__main__":
    from dspark_plugin.runtime.device.kernels import _triton, _triton_trees

    check = {"compare": compare, "compile": compile_for_sm_90}[sys.argv[1]]
    print(json.dumps({case.__name__: check(_triton_trees if case in TREE_CASES else _triton, case) for case in CASES}))
