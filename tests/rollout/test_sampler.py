import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import simcard
import stock
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from snugtune.data.example import Example, Span
from snugtune.engine.runner import Runner
from snugtune.model import graph_policy
from snugtune.model import layers as model_layers
from snugtune.rollout import decoder
from snugtune.rollout.drawing import TokenSampler
from snugtune.rollout.room import Room
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.errors import TrainingStopped
from snugtune.spec.kernels import Kernels
from snugtune.spec.plan import Plan

DECODERS = [family for family in tiny.FAMILIES if family not in tiny.ENCODERS]
ENDS = tuple(range(4, 30))  # many, so that answers end at different times
RANDOM = Sampling(12, ENDS, 0.8)


def prompts(lengths=(3, 20, 1, 9)):
    rng = np.random.default_rng(0)
    return [rng.integers(5, 261, length).astype(np.int32) for length in lengths]


def tokens(answers):
    return [answer.tokens.tolist() for answer in answers]


def run(network, sampling=RANDOM, lengths=(3, 20, 1, 9), runner=None, **options):
    return sample(network, prompts(lengths), sampling, runner or Runner(network), **options)


@pytest.fixture(scope="module")
def windowed(tiny_model):
    """A network with both kinds of layer, and what it samples with every sequence in flight."""
    network = tiny.learner(tiny_model("gemma3_text")).network
    return network, tokens(run(network, copies=3))


@pytest.mark.parametrize("family", DECODERS)
def test_greedy_equals_generate(family, tiny_model, tmp_path):
    network = tiny.learner(tiny_model(family), plan=Plan(tokens=24, sequences=3)).network
    sampling, model = Sampling(14, ENDS[:8], 0.0), stock.twin(network, tmp_path)
    alone = run(network, sampling)
    network.place(Plan(tokens=24, sequences=7))  # Groups then share their prompts, and one is cut in two.
    grouped = run(network, sampling, copies=4)
    for row, prompt in enumerate(prompts()):
        expected = model.generate(
            input_ids=torch.from_numpy(prompt).long()[None], max_new_tokens=14, do_sample=False,
            eos_token_id=list(ENDS[:8]), output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        written = expected.sequences[0, len(prompt) :]
        logprobs = torch.cat(expected.logits).log_softmax(-1).gather(1, written[:, None])[:, 0]
        for answer in (alone[row], *grouped[4 * row : 4 * row + 4]):
            assert answer.tokens.tolist() == written.tolist()
            np.testing.assert_allclose(answer.logprobs, logprobs, atol=2e-4)
            assert answer.ended == (answer.tokens[-1] in ENDS[:8])


@pytest.mark.parametrize(
    ("family", "plan", "fields"),
    [
        ("llama", Plan(), {"quantize": "nf4"}),
        ("llama", Plan(recomputed=3, streamed=3, host_embeddings=True, sequences=2), {"tune": "full"}),
        ("gemma2", Plan(chunk=3), {}),
        ("qwen3_5_text", Plan(sequences=2), {}),
        ("olmo_hybrid", Plan(sequences=2), {}),
    ],
)
def test_logprobs_agree_with_the_training_pass(family, plan, fields, tiny_model):
    network = tiny.learner(tiny_model(family), plan=plan, **fields).network
    answers = run(network, replace(RANDOM, top_k=50, top_p=0.9), copies=3)
    spans = [Span(answer.tokens, np.ones(len(answer.tokens), bool)) for answer in answers]
    examples = [
        Example(Span(prompt, np.zeros(len(prompt), bool)), tuple(spans[3 * row : 3 * row + 3]))
        for row, prompt in enumerate(prompts())
    ]
    with torch.no_grad():
        expected, _ = network.logprobs(network.pack(examples), temperature=0.8)
    np.testing.assert_allclose(np.concatenate([answer.logprobs for answer in answers]), expected, atol=1e-4)
    assert len({tuple(answer) for answer in tokens(answers)}) > 8


@settings(max_examples=8)
@given(sequences=st.integers(1, 11), size=st.integers(1, 40), chunk=st.integers(1, 12))
def test_answers_do_not_depend_on_the_plan(windowed, sequences, size, chunk):
    network, expected = windowed
    network.place(Plan(size, chunk, sequences=sequences))
    assert tokens(run(network, copies=3)) == expected


def test_the_seed_and_the_key_each_change_the_answers(windowed):
    network, expected = windowed
    network.place(Plan())
    others = [run(network, replace(RANDOM, seed=1), copies=3), *(run(network, copies=3, key=(n,)) for n in (0, 1))]
    assert len({str(answers) for answers in (expected, *map(tokens, others))}) == 4


@pytest.mark.parametrize("sequences", [2, 5, 64])
def test_each_distinct_prompt_is_prefilled_once(windowed, sequences, monkeypatch):
    network, seen, prefill = windowed[0], [], decoder.Decoder.prefill
    network.place(Plan(sequences=sequences))
    monkeypatch.setattr(decoder.Decoder, "prefill", lambda self, *a: seen.extend(map(len, a[0])) or prefill(self, *a))
    first, second = prompts((6, 11))
    assert len(sample(network, [first, second, first], RANDOM, Runner(network), copies=3)) == 9
    assert sorted(seen) == [6, 11]


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2", "olmo_hybrid"])
def test_running_out_of_memory_lowers_the_sequences_and_loses_none(family, tiny_model):
    network = tiny.learner(tiny_model(family), plan=Plan(sequences=8)).network
    expected, calls, streamed = tokens(run(network, copies=3)), iter(range(10**6)), [[] for _ in range(12)]

    def watch(layer, hidden, leaving):
        if next(calls) in (21, 58):
            raise torch.OutOfMemoryError("CUDA out of memory")

    network.layers.observe(watch)
    runner = Runner(network, lambda plan: replace(plan, sequences=plan.sequences // 2))
    answers = run(network, runner=runner, copies=3, on_token=lambda index, token: streamed[index].append(token))
    assert tokens(answers) == streamed == expected
    assert (runner.retries, network.plan.sequences) == (2, 2)


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tiny_model):
    network = tiny.network(tiny_model())
    assert max(map(max, tokens(run(network)))) >= 100
    network.blueprint = replace(network.blueprint, vocabulary=100)
    for temperature in (0.0, 1.0):
        assert max(map(max, tokens(run(network, Sampling(12, (), temperature))))) < 100


def test_logits_that_are_not_finite_stop_it(tiny_model):
    network = tiny.network(tiny_model())
    network.model.get_output_embeddings().weight.data[7] = torch.nan
    with pytest.raises(TrainingStopped, match="not finite"):
        run(network)


def test_graphs_of_fixed_shapes_give_the_same_answers(windowed, monkeypatch):
    network, expected = windowed
    network.place(Plan(sequences=7))
    shapes, replays = [], []

    def capture(step):
        shape = step.__self__._rows, step.__self__._reach
        shapes.append(shape)
        return lambda: replays.append(shape == (step.__self__._rows, step.__self__._reach)) or step()

    monkeypatch.setattr(network.graph_policy, "allows_decoding", lambda *_: True)
    monkeypatch.setattr(network.graph_policy, "capture_decoding", capture)
    monkeypatch.setattr(graph_policy, "REACH", 8)
    assert tokens(run(network, copies=3)) == expected
    assert all(replays) and len(replays) > 2 * len(shapes) > 2


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "sign"), [("fails", "it waits for the host"), ("is wrong", "wrong results")])
def test_a_graph_that_fails_or_is_wrong_is_reported_and_sampling_goes_on(fault, sign, tiny_model, monkeypatch):
    network, said = tiny.learner(tiny_model("gemma3_text"), device=tiny.card(torch.float32)).network, []
    expected, record = tokens(run(network, copies=3)), graph_policy.Recorder.record

    def broken(recorder, step):
        if fault == "fails":
            raise graph_policy.CaptureFailed("it waits for the host")
        return record(recorder, lambda: 1.1 * step())

    monkeypatch.setattr(graph_policy.Recorder, "record", broken)
    network.place(Plan(kernels=True))
    for _ in range(2):
        assert tokens(run(network, runner=Runner(network, tell=said.append), copies=3)) == expected
    assert len(said) == 1 and sign in said[0]
    assert [each.operation for each in network.device.fallbacks] == ["decode_graphs"]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text", "qwen3", "phi3", "falcon", "gpt2"])
def test_a_step_reads_no_value_back_so_a_graph_can_hold_it(family, tiny_model):
    sampler, seen = TokenSampler(tiny.network(tiny_model(family)), replace(RANDOM, top_k=5)), set()
    stepper = decoder.Decoder(sampler, Room.of(3, 1, 3, 4, 12))
    with torch.no_grad():
        stepper.step([decoder.Seat(0, 4)] * 3, [4] * 3, np.ones((3, sampler.noise_size), np.float32))

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.update(operator.tags)
            return operator(*args, **kwargs or {})

    with torch.no_grad(), Recording():
        stepper._forward()
    assert seen and torch.Tag.data_dependent_output not in seen


def test_the_cache_is_free_as_soon_as_sampling_ends(windowed, monkeypatch):
    stores, step = [], decoder.Decoder.step

    def watched(self, *arguments):
        stores.extend(weakref.ref(store) for pair in (self.cache.stores | self.cache.shared).values() for store in pair)
        return step(self, *arguments)

    monkeypatch.setattr(decoder.Decoder, "step", watched)
    gc.disable()
    try:
        run(windowed[0])
        assert stores and not any(store() is not None for store in stores)
    finally:
        gc.enable()


def test_compiled_layers_give_the_same_answers_and_compile_once_for_all_layers(tiny_model, monkeypatch):
    graphs = []

    def count(layers):
        network = tiny.learner(tiny_model("granite", num_hidden_layers=layers)).network
        expected = tokens(run(network, Sampling(3, (), 1.0), (3, 5)))
        network.place(Plan(compiled=True))
        assert tokens(run(network, Sampling(3, (), 1.0), (3, 5))) == expected
        return len(graphs)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        model_layers, "_compiled", lambda forward: torch.compile(forward, backend=backend, dynamic=False)
    )
    try:
        assert count(1) == count(3) > 0
    finally:
        torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan",
    [Plan(sequences=5), pytest.param(Plan(compiled=True), marks=pytest.mark.real_card), Plan(recomputed=2, streamed=2)],
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "falcon", "mixtral", "olmo_hybrid"])
def test_the_card_samples_what_the_cpu_does(family, plan, tiny_model):
    card, said, plan = tiny.card(torch.float32), [], replace(plan, kernels=True)
    card.kernels = Kernels(
        decode_attention="triton" if plan.sequences == 5 else "plain", decode_graphs="graph"
    )  # the rest have tests of their own
    if plan.compiled and (not card.abilities.triton_matmul or family not in ("falcon", "mixtral")):
        pytest.skip("this runs uncompiled")
    on_cpu, network = (tiny.learner(tiny_model(family), "sft", *how).network for how in ((), (plan, card)))
    # Without the kernel, it goes past the reach of the first graph, if it has any.
    long = Sampling(8 if plan.sequences == 5 else 20 if family == "olmo_hybrid" else 300, (4,), 0.8)
    answers = run(network, long, runner=Runner(network, tell=said.append), copies=3)
    # Rounding may tip a close race, and all that follows it in that answer.
    assert np.mean([a == b for a, b in zip(tokens(answers), tokens(run(on_cpu, long, copies=3)), strict=True)]) > 0.7
    assert not said
    torch.compiler.reset()


@pytest.mark.parametrize(("card", "dtype", "graphs"), [("t4", "float16", False), ("h100", "bfloat16", True)])
def test_sampling_from_a_mixture_never_copies_experts(card, dtype, graphs, simulate, tiny_model):
    simulate(card)
    model = tiny_model("qwen3_moe", moe_intermediate_size=512, num_experts_per_tok=4, num_hidden_layers=1)
    network = tiny.network(model, "sft", Plan(kernels=True), tiny.card(), dtype=dtype)
    resting = simcard.memory.used
    torch.cuda.reset_peak_memory_stats()
    run(network, Sampling(4, (), 1.0), (3, 5), copies=8)
    copies = 16 * 4 * 3 * 64 * 512 * 2  # of an expert for each token and choice
    assert simcard.memory.peak - resting < copies / 4 and bool(simcard.counts["replays"]) == graphs
    assert not network.device.fallbacks


def test_an_evaluation_stays_within_the_cache_that_was_planned_for_groups(tiny_model, monkeypatch):
    network, sizes, step = tiny.network(tiny_model(), plan=Plan(sequences=8)), [], decoder.Decoder.step

    def watched(self, *arguments):
        stores = [*self.cache.stores.values(), *self.cache.shared.values()]
        sizes.append(sum(store.nbytes for pair in stores for store in pair))
        return step(self, *arguments)

    monkeypatch.setattr(decoder.Decoder, "step", watched)
    distinct, sampling = prompts([40] * 8), Sampling(4, (), 1.0)
    for asked, options in (distinct[:2], {"copies": 4}), (distinct, {"planned": (2, 4)}), (distinct, {}):
        sample(network, asked, sampling, Runner(network), **options)
    assert sizes[0] / sizes[-1] == (2 * 40 + 8 * 4) / (8 * 44) and max(sizes[:-3]) == sizes[0]


@pytest.mark.parametrize("limits", [{}, {"top_k": 20}, {"top_p": 0.8}])
def test_one_graph_draws_the_tokens_and_the_host_looks_a_step_late(limits, simulate, tiny_model, monkeypatch):
    simulate("t4")
    card, sampling, events = tiny.card(torch.float32), Sampling(12, (), 0.8, **limits), []
    card.kernels = Kernels(decode_attention="triton", decode_graphs="graph")
    model = tiny_model(num_hidden_layers=1)
    on_cpu, network = (tiny.learner(model, "sft", *how).network for how in ((), (Plan(kernels=True), card)))
    expected, step = tokens(run(on_cpu, sampling, (9,), copies=2)), decoder.Decoder.step

    def watched(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if self._replay else "default")
        events.append("step")
        return step(self, *arguments)

    monkeypatch.setattr(decoder.Decoder, "step", watched)
    monkeypatch.setattr(graph_policy, "REACH", 4)
    before = simcard.counts["captures"]
    try:
        answers = run(network, sampling, (9,), copies=2, on_token=lambda index, _: index or events.append("token"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens(answers) == expected and not card.fallbacks
    assert events == ["step", "token"] * 11 + ["token"] and simcard.counts["captures"] == before + 1
