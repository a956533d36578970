"""The cases of wide.py. wide_inputs.py makes what they name with "@"."""

from dataclasses import dataclass

from wide_inputs import CHAT_MODEL, CLASSIFY, ENCODER, LAUNCH, job_of


@dataclass(frozen=True)
class Case:
    work: str
    command: str
    job: dict
    peer: str = ""
    by: str = "python"
    to_first_update: bool = False
    resumes: bool = False  # from the end of its first epoch, which is not timed


def _train(work, *job, peer="TRL", **more):
    return Case(work, "train", job_of(*job, **more), peer)


def _classify(work, **changes):
    return Case(work, "train", CLASSIFY | changes, "`Trainer`")


_MANY = job_of("@llama", "@chats-10000", max_steps=4)
_FROM_DISK = LAUNCH | {"data": "@intents-8", "batch_size": 8, "memory": "850MiB"}
_SAMPLING = {"reward": "@reward.py", "max_new_tokens": 16, "batch_size": 4, "epochs": 8, "learning_rate": 1e-3}
_ASK = {"run": "@chat-run", "max_new_tokens": 32}
_CHAT = {"run": CHAT_MODEL, "max_new_tokens": 16, "dtype": "float32"}
_TURNS = ["Why does bread rise?", "And how long does that take?", "What if my kitchen is cold?", "Can I freeze it?"]
_METRIC = _CHAT | {"metric": "contains"}
_SCORES = {"run": "@scorer-run", "data": "@chats-32"}
_TABLE = {"run": "@thin-run", "data": "@tickets-10000.csv"}
_RESULTS = {"data": "@predictions-100000"}
_EXPORT = {"run": "@chat-run", "out": "merged"}
_GGUF = _EXPORT | {"format": "gguf", "quantize": "q8_0", "dtype": "float32"}
_8B = {"model": "@config-8b", "gpu": "rtx4090"}
_70B = {"model": "@config-70b", "gpu": "rtx4090", "max_length": 2048, "host_memory": "32GiB", "tune": "full"}
CASES = {
    "launch": Case("SmolLM2-135M, to the first update", "train", LAUNCH, "TRL", "cli", True),
    "launch-script": Case("the same, from a script", "train", LAUNCH, "TRL", "script", True),
    "resume": Case("the same, from a checkpoint", "train", LAUNCH, "TRL", "cli", True, True),
    "launch-many": Case("Llama, from a file of 10,000 chats", "train", _MANY, "TRL", "cli", True),
    "ragged": _train("Llama, GSM8K rows", "@llama", "@gsm8k-24"),
    "chats": _train("Llama, chats of several turns", "@llama", "@chats-32"),
    "instructions": _train("Llama, Self-Instruct's tasks", "@llama", "@instructions-24"),
    "tools": _train("Llama, chats with tool calls", "@caller", "@calls-16"),
    "windows": _train("Llama, one document in windows of 512 tokens", "@llama", "@passages-4.txt", max_length=512),
    "short": _train("Llama, Banking77 rows, 32 an update", "@llama", "@intents-96", batch_size=32),
    "long": _train("one thin layer, a row of 32,768 tokens", "@thin", "@long-1", batch_size=1),
    "mistral": _train("Mistral, rows longer than its window", "@mistral", "@answers-4", batch_size=4),
    "falcon": _train("Falcon, GSM8K rows", "@falcon", "@gsm8k-16"),
    "mixture": _train("Qwen3 with 16 experts, GSM8K rows", "@mixture", "@gsm8k-16"),
    "qwen3.5": _train("Qwen3.5, GSM8K rows", "@qwen3.5", "@gsm8k-24"),
    "gemma4": _train("Gemma 4 with shared keys, GSM8K rows", "@gemma4", "@gsm8k-24"),
    "encoder": _classify("MiniLM, every weight, Banking77"),
    "several-labels": _classify("the same, with several labels a row", data="@tags-96"),
    "regress": _classify("the same, with a number a row", data="@values-96", task="regress", learning_rate=5e-5),
    "text-pairs": _classify("MiniLM, a GSM8K question and a solution", data="@solutions-16", batch_size=16),
    "decoder-labels": _classify("Llama, LoRA, Banking77", model="@llama", data="@labels-128", tune="lora"),
    "bfloat16": _train("Llama in bfloat16", "@llama", "@intents-4", dtype="bfloat16"),
    "float16": _train("Llama in float16", "@llama", "@intents-4", dtype="float16"),
    "nf4": _train("Llama in 4 bits, GSM8K rows", "@llama", "@gsm8k-8", quantize="nf4"),
    "int8": _train("Llama in INT8, GSM8K rows; the peer in LLM.int8()", "@llama", "@exam-8", quantize="int8"),
    "dpo": _train("Llama, OASST pairs", "@llama", "@pairs-4", "dpo", batch_size=4),
    "kto": _train("Llama, rated OASST answers", "@llama", "@ratings-4", "kto", batch_size=4),
    "orpo": _train("Llama, pairs of replies to coffee orders", "@llama", "@replies-16", "orpo"),
    "simpo": _train("the same", "@llama", "@replies-16", "simpo"),
    "reward": _train("Llama, OASST pairs", "@llama", "@pairs-4", "reward", batch_size=4, learning_rate=1e-4),
    "grpo": _train("Llama, 4 x 4 answers of 16 tokens", "@coin", "@questions-4", "grpo", group_size=4, **_SAMPLING),
    "ppo": _train("Llama, 4 answers of 16 tokens", "@coin", "@questions-4", "ppo", peer="", **_SAMPLING),
    "checkpoint": _train(
        "42M weights, all trained, saved at each of 4 updates", "@true-width", "@intents-2",
        tune="full", learning_rate=1e-4, epochs=4, save_every=1, keep_checkpoints=1,
    ),
    "many-updates": _train("one thin layer, 300 updates, and the report", "@thin", "@intents-150", batch_size=1),
    "held-out": _train(
        "Llama, 2 updates, each evaluated on 16 GSM8K rows", "@llama", "@gsm8k-8", eval_data="@exam-16", eval_every=1
    ),
    "from-disk": Case("SmolLM2-135M in 850 MiB; the peer holds it all", "train", _FROM_DISK, "TRL", "cli"),
    "eval": Case("SmolLM2-135M, 4 GSM8K rows", "eval", {"run": "@chat-run", "data": "@gsm8k-4"}, "TRL", "cli"),
    "eval-many": Case("Llama, 128 GSM8K rows", "eval", {"run": "@llama-run", "data": "@gsm8k-128"}, "TRL"),
    "eval-labels": Case("MiniLM, 256 rows", "eval", {"run": "@encoder-run", "data": "@labels-256"}, "transformers"),
    "metric": Case("SmolLM2-135M, 4 answers of 16 tokens", "eval", _METRIC | {"data": "@quiz-4"}, "`generate`"),
    "metric-cli": Case("the same", "eval", _METRIC | {"data": "@quiz-4"}, "`generate`", "cli"),
    "metric-many": Case("the same, 64 answers", "eval", _METRIC | {"data": "@quiz-64"}, "`generate`"),
    "predict": Case("SmolLM2-135M, 32 tokens", "predict", _ASK | {"text": "Why does bread rise?"}, "PEFT", "cli"),
    "predict-many": Case("Llama, 128 prompts", "predict", _ASK | {"run": "@llama-run", "data": "@prompts-128"}, "PEFT"),
    "predict-labels": Case(
        "MiniLM, 1,000 rows", "predict", {"run": "@encoder-run", "data": "@labels-1000"}, "transformers"
    ),
    "predict-scores": Case("a Llama reward model, 32 chats", "predict", _SCORES, "transformers"),
    "predict-csv": Case("one thin layer, 10,000 rows of CSV", "predict", _TABLE | {"out": "a.csv"}, "pandas", "cli"),
    "predict-sheet": Case("the same, to a sheet", "predict", _TABLE | {"out": "a.xlsx"}, "pandas"),
    "write-csv": Case("100,000 results, the writing alone", "write", _RESULTS | {"out": "a.csv"}, "pandas"),
    "chat": Case("SmolLM2-135M, to the end of one answer", "chat", _CHAT | {"turns": _TURNS[:1]}, "`pipeline`", "cli"),
    "chat-turns": Case("the same, four turns", "chat", _CHAT | {"turns": _TURNS}, "`pipeline`"),
    "export": Case("SmolLM2-135M; only snugtune checks the result", "export", _EXPORT, "PEFT", "cli"),
    "export-unchecked": Case("the same with no check", "export", _EXPORT | {"check": False}, "PEFT"),
    "gguf": Case("the same to Q8_0, checked; the same converter", "export", _GGUF, "PEFT", "cli"),
    "data": Case("100 chats", "data", {"model": CHAT_MODEL, "data": "@chats-100"}, "datasets", "cli"),
    "data-many": Case("10,000 chats", "data", {"model": CHAT_MODEL, "data": "@chats-10000"}, "datasets", "cli"),
    "data-tools": Case("5,000 chats with tool calls", "data", {"model": "@caller", "data": "@calls-5000"}, "datasets"),
    "data-table": Case("20,000 rows of CSV", "data", {"model": ENCODER, "data": "@labels-20000.csv"}, "datasets"),
    "data-document": Case("a long document", "data", {"model": CHAT_MODEL, "data": "@passages-800.txt"}, "datasets"),
    "compare": Case("3 runs of 100 updates, as a table", "compare", {"runs": "@3x100-records"}, "pandas", "cli"),
    "compare-many": Case("8 runs of 100,000 updates", "compare", {"runs": "@8x100000-records"}, "pandas", "cli"),
    "compare-page": Case("the same, with their curves", "compare", {"runs": "@8x100000-records", "out": "a.html"}),
    "plan": Case("Llama-3-8B on an RTX 4090", "plan", _8B | {"max_length": 2048}, by="cli"),
    "plan-refused": Case("every weight, which does not fit", "plan", _8B | {"max_length": 8192, "tune": "full"}),
    "plan-70b": Case("Llama-3.1-70B, with the cards that it needs", "plan", _70B, by="cli"),
    "plan-any": Case("Llama-3-8B on every card", "plan", _8B | {"max_length": 2048, "gpu": "any"}, by="cli"),
    "doctor": Case("a TRL script for Llama-3-8B", "doctor", _8B | {"script": "@script.py"}, by="cli"),
    "doctor-post": Case("the same, in a post with its error", "doctor", {"model": "@config-8b", "script": "@post.md"}),
    "doctor-tool": Case("an Axolotl job for Llama-3-8B", "doctor", _8B | {"script": "@axolotl.yml"}, by="cli"),
    "check": Case("this CPU", "check", {}, by="cli"),
    "cache": Case("list it", "cache", {}, by="cli"),
}  # fmt: skip
