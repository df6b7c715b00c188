"""The tuned kernels against plain Paddle, at every vector width."""

from dataclasses import replace
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastdeploy_dp.checkpoint.architectures import ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import LayerAttention, ModelSpec
from fastdeploy_dp.checkpoint.rope import read_rope
from fastdeploy_dp.checkpoint.tensor_file import to_bfloat16, to_float32
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.kernels.cpu.attention import AttentionGeometry, attention_code, store_code
from fastdeploy_dp.engine.kernels.cpu.experts import ExpertShape, projection_code, sort_code
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget, host_target, optimise
from fastdeploy_dp.engine.kernels.cpu.products import Products, round_code
from fastdeploy_dp.engine.kernels.cpu.program import Buffer
from fastdeploy_dp.engine.kernels.cpu.rowwise import add_code, combine_code, rms_norm_code, route_code
from fastdeploy_dp.engine.kernels.cpu.team import team_code
from fastdeploy_dp.engine.kernels.cpu.tiles import PanelPacking, PanelShape, linear_code
from fastdeploy_dp.engine.kernels.cpu.tuned import TunedKernels
from fastdeploy_dp.engine.kernels.interface import Batch, BatchEntry
from fastdeploy_dp.engine.kernels.plain.kernels import Float32Packing, PlainKernels, load_on_gpu
from fastdeploy_dp.engine.kernels.plain.runtime import paddle
from fastdeploy_dp.engine.weights import EXPERT_PARTS, Matrix, alternating, expert_matrix, to_int8
from fastdeploy_dp.errors import StartupError

SPEC = ModelSpec(
    "llama", 1, 1, 1, 2, 1, 1, 2, 1e-5, 1024, (read_rope(None, 2),), (LayerAttention(0),) * 2, True, ()
)
DTYPES = [np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.int8)]
BLOCKS = 128
# LLVM splits or pads vectors to fit the host, so any host can run the code of every width.
TARGETS = {
    "avx512": replace(host_target(), lanes=16, accumulators=24, int8_group=4),
    "avx2": replace(host_target(), lanes=8, accumulators=12, int8_group=2),
    "neon": replace(host_target(), lanes=4, accumulators=24, int8_group=1),
    "sse": replace(host_target(), lanes=4, accumulators=12, widens_float16=False, int8_group=1),
}
# Compiling takes most of the time, so the quick run has only the width that this host serves with.
_OWN = next(name for name, target in TARGETS.items() if target.lanes == host_target().lanes)
every_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(each, id=name, marks=[pytest.mark.slow] * (name != _OWN))
        for name, each in TARGETS.items()
    ],
)
few = settings(derandomize=True, deadline=None, database=None, max_examples=4)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Makes the tuned kernels for a target, and the plain ones."""
    folder = tmp_path_factory.mktemp("kernels")

    def make(target, spec=SPEC, *, int8=False, dtype="float32", **matrices):
        packing = PanelPacking.choose(target, dtype, int8, DTYPES[0])
        packed = {name: packing.pack(matrix) for name, matrix in matrices.items()}
        outputs = {name: matrix.shape[0] for name, matrix in matrices.items()}
        widened = {
            name: paddle.to_tensor(Float32Packing(int8).pack(matrix)) for name, matrix in matrices.items()
        }
        return (
            TunedKernels(spec, packed, outputs, packing, threads=2, kv_blocks=BLOCKS, code_folder=folder),
            PlainKernels(spec, widened, BLOCKS),
        )

    return make


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_matrix(outputs, inputs, dtype, seed=0):
    """For int8 it is float32, which the packing rounds."""
    values = noise(seed + 1, outputs, inputs)[seed] / np.float32(inputs**0.5)
    if dtype != np.int8:
        values = (values.view(np.uint32) >> 16 if dtype == np.uint16 else values).astype(dtype)
    return Matrix((values,))


def apply(kernels, operation, x):
    tensor = paddle.to_tensor(x) if isinstance(kernels, PlainKernels) else x.copy()
    return kernels.to_numpy(kernels.chain([operation], x.shape[1], lambda: None)(tensor))


def assert_close(tuned, plain, tolerance=1e-5):
    np.testing.assert_allclose(tuned, plain, rtol=tolerance, atol=tolerance, equal_nan=False)


@every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=["bfloat16", "float16", "float32", "int8"])
@settings(few, max_examples=3)
@given(inputs=st.integers(1, 100), outputs=st.integers(1, 200), biased=st.booleans())
@example(inputs=2051, outputs=67, biased=True)  # so wide that the rows take several blocks
def test_linear_and_embedding(both, target, dtype, inputs, outputs, biased):
    matrix = random_matrix(outputs, inputs, dtype)
    tuned, plain = both(target, replace(SPEC, hidden_size=inputs), int8=dtype == np.int8, m=matrix)
    x, bias = noise(101, inputs), noise(outputs) if biased else None
    whole = apply(tuned, tuned.linear("m", bias), x)
    assert_close(whole, apply(plain, plain.linear("m", bias), x), 1e-4)
    for rows in range(1, 27):
        assert np.array_equal(apply(tuned, tuned.linear("m", bias), x[:rows]), whole[:rows])
    ids = np.arange(outputs)[::-1].copy()
    assert_close(tuned.embed("m", ids), plain.to_numpy(plain.embed("m", ids)), 0)


# Each runs on the host's own instructions if it has them, and otherwise in its portable form.
DOT_PRODUCTS = {
    "bfloat16": (TARGETS["avx512"], False),
    "int8 by four": (TARGETS["avx512"], True),
    "int8 by two": (TARGETS["avx2"], True),
}
RARER_DOT_PRODUCTS = {
    "narrow bfloat16": (TARGETS["neon"], False),
    "narrow int8 by four": (replace(TARGETS["avx2"], int8_group=4), True),
    "wide int8 by two": (replace(TARGETS["avx512"], int8_group=2), True),
}


def rounded_product(x, matrix, int8):
    """x times the matrix, with both rounded as the docs say, and summed in float64."""
    weights = matrix.read(np.dtype(np.float32))
    if not int8:
        return to_float32(to_bfloat16(x)).astype(np.float64) @ to_float32(to_bfloat16(weights)).T
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % 64)]).reshape(len(x), -1, 64)
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    rounded = np.rint(blocks.astype(np.float64) * (np.float32(127) / largest)) * largest / 127
    return rounded.reshape(len(x), -1)[:, : x.shape[1]] @ np.multiply(*to_int8(weights)).T


@pytest.mark.parametrize(
    ("target", "int8"),
    [
        pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in RARER_DOT_PRODUCTS))
        for name, case in (DOT_PRODUCTS | RARER_DOT_PRODUCTS).items()
    ],
)
def test_dot_products_sum_the_rounded_operands(both, target, int8):
    inputs, outputs = 331, 67
    matrix, x = random_matrix(outputs, inputs, DTYPES[2]), noise(101, inputs)
    x[:, 5] *= 50
    tuned, _ = both(target, replace(SPEC, hidden_size=inputs), int8=int8, dtype="bfloat16", m=matrix)
    whole = apply(tuned, tuned.linear("m", None), x)
    assert_close(whole, rounded_product(x, matrix, int8), 1e-4)
    for rows in range(1, 27):
        assert np.array_equal(apply(tuned, tuned.linear("m", None), x[:rows]), whole[:rows])
    weights = matrix.read(DTYPES[2])
    rounded = np.multiply(*to_int8(weights)) if int8 else to_float32(to_bfloat16(weights))
    assert np.array_equal(tuned.embed("m", np.arange(outputs)), rounded)
    x[0, 70] = np.nan
    assert np.isnan(apply(tuned, tuned.linear("m", None), x[:1])).all()


@pytest.mark.parametrize("name", DOT_PRODUCTS)
def test_experts_round_their_inputs_for_dot_products(both, name):
    (target, int8), hidden, width = DOT_PRODUCTS[name], 130, 67
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    gate, up, down = (random_matrix(*shape, DTYPES[0], seed) for seed, shape in enumerate(shapes))
    parts = Matrix(gate.parts + up.parts, alternating(width)), down
    matrices = {expert_matrix(0, 0, part): each for part, each in zip(EXPERT_PARTS, parts, strict=True)}
    spec, x = replace(SPEC, hidden_size=hidden, experts=ExpertSpec((0,), 1, 1, width)), noise(9, hidden)
    tuned, _ = both(target, spec, int8=int8, dtype="bfloat16", **matrices)
    gated = rounded_product(x, gate, int8)
    inner = (gated / (1 + np.exp(-gated)) * rounded_product(x, up, int8)).astype(np.float32)
    outputs = tuned.expert_outputs(0, x, np.arange(9), np.zeros(9, int))
    assert_close(outputs, rounded_product(inner, down, int8), 2e-3)
    assert np.array_equal(tuned.expert_outputs(0, x, np.array([4]), np.array([0])), outputs[4:5])


@pytest.mark.parametrize(
    ("features", "dtype", "checkpoint", "expected"),
    [
        ("+sse4a,+avx512bf16", "auto", DTYPES[0], True),
        ("+sse4a,+avx512bf16", "auto", DTYPES[1], False),
        ("+sse4a,+avx512bf16", "float32", DTYPES[0], False),
        ("-sse4a,+avx512bf16", "auto", DTYPES[0], False),
        ("+sse4a,-avx512bf16", "auto", DTYPES[0], False),
        ("+sse4a,-avx512bf16", "bfloat16", DTYPES[2], True),
    ],
)
def test_auto_is_bfloat16_only_where_that_is_faster_and_rounds_no_weight(
    features, dtype, checkpoint, expected
):
    packing = PanelPacking.choose(replace(TARGETS["avx512"], features=features), dtype, True, checkpoint)
    assert (packing.bfloat16, packing.int8_products) == (expected, dtype != "float32")


@every_target
@pytest.mark.parametrize(
    ("glu", "width", "dtype"), [("silu", 67, DTYPES[3]), ("gelu_pytorch_tanh", 3, DTYPES[0])]
)
def test_gated_linear(both, target, glu, width, dtype):
    kernels = both(target, int8=dtype == np.int8, m=random_matrix(2 * width, 9, dtype))
    for x in noise(1, 9) * 5, noise(30, 9) * 5:
        assert_close(*(apply(k, k.linear("m", noise(2 * width), glu), x) for k in kernels))


@every_target
@few
@given(rows=st.integers(1, 70), size=st.integers(1, 70), runs=st.integers(1, 3), kept=st.integers(0, 20))
def test_rms_norm_and_add(both, target, rows, size, runs, kept):
    kernels, x = both(target), noise(rows, runs * size + kept)
    assert_close(*(apply(k, k.rms_norm(noise(runs, size), 1e-5), x) for k in kernels))
    assert_close(*(apply(k, lambda x, k=k: k.add(x, k.add(x, x)), x) for k in kernels), 0)


@every_target
@pytest.mark.parametrize(
    ("dtype", "hidden", "width"), [*zip(DTYPES, (2051, 33, 7, 130), (70, 129, 1, 67), strict=True)], ids=str
)
def test_an_experts_output_does_not_depend_on_the_other_pairs(both, target, dtype, hidden, width):
    shapes = dict(zip(EXPERT_PARTS, [(2 * width, hidden), (hidden, width)], strict=True))
    matrices = {
        expert_matrix(0, expert, part): random_matrix(*shape, dtype, seed=3 * expert + n)
        for expert in range(3)
        for n, (part, shape) in enumerate(shapes.items())
    }
    spec = replace(SPEC, hidden_size=hidden, experts=ExpertSpec((0,), 4, 2, width))
    tuned, plain = both(target, spec, int8=dtype == np.int8, **matrices)
    random, x = np.random.default_rng(0), noise(50, hidden)
    # Expert 2 gets so many pairs that they take several groups.
    rows, experts = random.integers(50, size=500), random.choice(3, 500, p=[0.05, 0.1, 0.85])
    whole = tuned.expert_outputs(0, x, rows, experts)
    assert_close(whole, plain.expert_outputs(0, x, rows, experts), 1e-4)
    for pairs in range(32):
        assert np.array_equal(tuned.expert_outputs(0, x, rows[:pairs], experts[:pairs]), whole[:pairs])


def routed(kernels, logits, experts, bias=None):
    """Each row's experts and their weights."""
    chosen, weights = (
        apply(kernels, lambda x, n=n: kernels.route(x, experts, bias)[n], logits) for n in (0, 1)
    )
    return chosen if isinstance(kernels, PlainKernels) else chosen.view(np.int32), weights


@every_target
@few
@given(
    count=st.integers(1, 140), per_token=st.integers(1, 9), renormalize=st.booleans(), biased=st.booleans()
)
@example(count=70, per_token=6, renormalize=True, biased=True)
def test_routing_and_combining(both, target, count, per_token, renormalize, biased):
    experts = ExpertSpec((0,), count, min(per_token, count), 1, renormalize, min_weight_sum=0.2)
    kernels, logits, bias = both(target), noise(20, count), noise(count) / 10 if biased else None
    (chosen, weights), reference = (routed(k, logits, experts, bias) for k in kernels)
    assert np.array_equal(chosen, reference[0])
    assert_close(weights, reference[1])

    def combined(k, x):  # the logits double as the outputs of `count` experts with one feature each
        return k.combine(x, k.route(x, replace(experts, per_token=count), bias)[1])

    assert_close(*(apply(k, partial(combined, k), logits) for k in kernels))


def test_routing_breaks_ties_by_number_and_never_names_an_expert_that_does_not_exist(both):
    logits = np.array([[1, 2, 1, 2, 1], [np.nan] * 5, [np.inf, 0, np.nan, -np.inf, 0]], np.float32)
    chosen, _ = routed(both(host_target())[0], logits, ExpertSpec((0,), 5, 3, 1))
    assert chosen[0].tolist() == [1, 3, 0]
    assert set(chosen.ravel()) <= set(range(5))


@pytest.mark.parametrize("width", [1, 7, 576, 49152])
def test_a_buffer_starts_on_a_cache_line_at_every_size(width):
    buffer = Buffer(width)
    for rows in (1, 2, 3, 64, 1):
        buffer.resize(rows)
        assert buffer.array.shape == (rows, width) and buffer.array.flags.c_contiguous
        assert buffer.address == buffer.array.ctypes.data and buffer.address % 64 == 0


def test_ranks_that_share_a_gpu_get_equal_caches_whichever_starts_first(monkeypatch):
    """Paddle's memory query is a double, and the tensors stay on the CPU."""
    total, matrices = 1 << 20, {"m": random_matrix(256, 128, np.float32)}  # an eighth of it

    def cache_bytes(free, ranks):
        monkeypatch.setattr(paddle.cuda, "mem_get_info", lambda: (free, total))
        kernels = load_on_gpu(SPEC, matrices, WeightCache(None, None, print, bool), None, ranks)
        return kernels.kv_blocks * 16 * SPEC.kv_bytes_per_token

    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(paddle, "set_device", lambda name: None)
    first = cache_bytes(total * 7 // 8, 2)
    assert first == cache_bytes(total * 6 // 8 - first, 2) == pytest.approx(0.8 * 3 / 8 * total, rel=0.01)
    assert cache_bytes(total // 2, 1) == pytest.approx(0.4 * total, rel=0.01)
    with pytest.raises(StartupError, match="fewer ranks"):
        cache_bytes(total // 2, 8)


def test_glu_is_accurate_far_from_zero(both):
    gate = np.concatenate([np.linspace(-120, 120, 4001), [-1e4, 1e4]]).astype(np.float32)
    tuned, _ = both(
        host_target(), m=Matrix((gate[:, None], np.ones_like(gate)[:, None]), alternating(len(gate)))
    )
    result = apply(tuned, tuned.linear("m", None, "silu"), np.ones((1, 1), np.float32))
    exact = gate * np.exp(-np.logaddexp(0, -gate.astype(np.float64)))
    np.testing.assert_allclose(result[0], exact, rtol=1e-6, atol=1e-30)


@every_target
@few
@given(
    kv_heads=st.integers(1, 3),
    sharing=st.integers(1, 9),
    half=st.integers(1, 40),
    lengths=st.lists(st.tuples(st.integers(1, 300), st.integers(1, 20)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 300),
)
@example(kv_heads=1, sharing=16, half=64, lengths=[(530, 1), (3, 1), (250, 13)], window=None)
@example(kv_heads=1, sharing=1, half=8, lengths=[(530, 1), (3, 1), (280, 20)], window=33)
def test_attention_over_scattered_blocks_that_hold_stale_values(
    both, target, kv_heads, sharing, half, lengths, window
):
    check_attention(both, target, kv_heads, sharing, half, lengths, window, "float32", 1e-5)


@pytest.mark.parametrize(("target", "half", "window"), [("avx512", 36, None), ("avx2", 7, 33)])
def test_attention_in_bfloat16(both, target, half, window):
    lengths = [(530, 1), (3, 2), (250, 13)]
    check_attention(both, TARGETS[target], 2, 3, half, lengths, window, "bfloat16", 2e-2)


def check_attention(both, target, kv_heads, sharing, half, lengths, window, dtype, tolerance):
    spec = replace(SPEC, heads=kv_heads * sharing, kv_heads=kv_heads, head_dim=2 * half)
    rope = read_rope({"rope_theta": 1e4}, spec.head_dim)
    spec = replace(spec, ropes=(rope,), attention=(LayerAttention(0, window),) * 2)
    kernels, width = both(target, spec, dtype=dtype), AttentionGeometry(spec, target).qkv_width

    def attend(entries, fill=noise):
        batch = Batch(entries)
        rotations, qkv = rope.rotations(batch.positions), fill(len(batch.tokens), width)
        for k in kernels:
            k.begin(batch, rotations)
        return [apply(k, partial(k.attend, 1), qkv) for k in kernels]

    attend(
        [BatchEntry(0, [0] * 16, [b]) for b in range(BLOCKS)],
        lambda *shape: np.full(shape, np.nan, np.float32),
    )
    tables = np.random.default_rng(0).permutation(120).reshape(3, 40).tolist()
    prompts = [BatchEntry(0, [0] * past, tables[n]) for n, (past, _) in enumerate(lengths)]
    for entries in prompts, [BatchEntry(past, [0] * new, tables[n]) for n, (past, new) in enumerate(lengths)]:
        assert_close(*attend(entries), tolerance)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 24, True), "fmla"),
        (CpuTarget("x86_64-unknown-linux-gnu", "haswell", "", 8, 12, True), "vfmadd"),
        (CpuTarget("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 24, True), "zmm"),
    ],
    ids=["aarch64", "avx2", "avx512"],
)
@pytest.mark.slow
def test_every_kernel_compiles_for_other_processors(target, instruction):
    assembly = partial(assembly_for, target)
    geometry = AttentionGeometry(replace(SPEC, heads=9, kv_heads=3, head_dim=64), target)
    assert all(map(assembly, (store_code(geometry), add_code(target, 70, 0.5), team_code(target))))
    experts = ExpertShape(Products(target, DTYPES[0]), 8, 64, 40)
    assert assembly(sort_code(experts))
    for code in (
        *(projection_code(experts, part) for part in EXPERT_PARTS),
        route_code(target, ExpertSpec((0,), 32, 2, 40)),
        combine_code(target, 70, 2),
        attention_code(geometry),
        rms_norm_code(target, 150, 2, 70, 1e-5),
        *(linear_code(PanelShape(Products(target, dtype), 64), True) for dtype in DTYPES),
        linear_code(PanelShape(Products(target, DTYPES[0]), 64), True, "silu"),
    ):
        assert instruction in assembly(code)


@pytest.mark.parametrize(
    ("features", "lanes", "dtype", "group", "instruction"),
    [
        ("+avx512bf16", 16, DTYPES[0], 2, "vdpbf16ps"),
        ("+avx512vnni", 16, DTYPES[3], 4, "vpdpbusd"),
        ("+avxvnni", 8, DTYPES[3], 4, "vpdpbusd"),
        ("+avx512bw", 16, DTYPES[3], 2, "vpmaddwd"),
    ],
)
@pytest.mark.slow
def test_dot_products_compile_to_their_instructions(features, lanes, dtype, group, instruction):
    target = CpuTarget("x86_64-unknown-linux-gnu", "haswell", features, lanes, 3 * lanes // 2, True)
    products = Products(target, dtype, group)
    assert assembly_for(target, round_code(products, 70))
    assert instruction in assembly_for(target, linear_code(PanelShape(products, 70), False))
    if dtype == DTYPES[0]:
        geometry = AttentionGeometry(replace(SPEC, heads=9, kv_heads=3, head_dim=72), target, bfloat16=True)
        assert instruction in assembly_for(target, attention_code(geometry))


def assembly_for(target, code):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite has no backend for {target.triple}")
    module, machine = optimise(str(code), target)
    return machine.emit_assembly(module)
