import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models

from snugtune.rollout.completions import answer_text


def test_an_answer_keeps_its_first_space_only_after_its_prompt():
    words = ["<s>", "▁Once", "▁upon", "▁a", "▁time", "▁END"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<s>"))
    backend.decoder = decoders.Metaspace()  # It drops the first space of whatever it decodes, as Llama 2's does.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    prompt, answer, ends = np.array([0, 1]), [2, 3, 0, 4, 5], (5,)
    assert answer_text(tokenizer, answer, ends, after=prompt) == " upon a time"
    assert answer_text(tokenizer, answer, ends) == "upon a time"
    assert answer_text(tokenizer, answer, ()) == "upon a time END"
