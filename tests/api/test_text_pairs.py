"""A classifier of two texts, from training to an export that transformers uses."""

import pytest
import tiny
import torch
import transformers
from tokenizers import processors

import snugtune

TEXTS = [("Goats eat hay.", "Goats eat."), ("It rains.", "It is dry today."), ("Hi.", "A greeting.")]
ROWS = [{"left": left, "right": right, "label": n % 2} for n, (left, right) in enumerate(TEXTS)]


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_an_export_gives_a_pair_the_runs_probability(family, tmp_path):
    model = tiny.save(family, tmp_path / "base", initializer_range=0.3)
    if family == "bert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        ends = [("<s>", 1), ("</s>", 2)]
        typed = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", ends)
        tokenizer.backend_tokenizer.post_processor = typed
        names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"], **tokenizer.special_tokens_map}
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **names).save_pretrained(
            model
        )
    run = snugtune.train(model=model, data=ROWS, out=tmp_path / "run", max_steps=1, eval_fraction=0, dtype="float32")
    run.export(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")

    @torch.no_grad()
    def probability(*texts, **changes):
        return stock(**dict(tokenizer(*texts, return_tensors="pt")) | changes).logits.softmax(-1).max().item()

    found = [each["probability"] for each in run.predict([{"right": right, "left": left} for left, right in TEXTS])]
    given = TEXTS if family == "bert" else [["\n\n".join(texts)] for texts in TEXTS]
    assert found == pytest.approx([probability(*texts) for texts in given], abs=1e-5)
    if family == "bert":
        assert found != pytest.approx([probability(*texts, token_type_ids=None) for texts in TEXTS], abs=1e-3)
    with pytest.raises(snugtune.InputError, match='classifies the two texts "left", "right" together'):
        run.predict("Goats eat.")
