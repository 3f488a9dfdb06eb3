"""Chat templates: which one runs, with what, and transformers' keywords."""

import concurrent.futures
import json
import pickle

import pytest

from jaxkernels import models
from tests.models.model_files import DATA, edited_copy, read_folder, write_gguf
from tests.models.tokenizer_files import sentencepiece_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
RECORDED = json.loads((DATA / "chat.json").read_bytes())
TEMPLATES = {"default": "plain", "tool_use": "{{ tools | tojson }}", "rag": "cite"}
LISTED = [{"name": name, "template": text} for name, text in TEMPLATES.items()]


@pytest.fixture
def tokenizer():
    return models.load_tokenizer(DATA / "llama")


def text_of(tokenizer, messages=HELLO, **options):
    return tokenizer.decode(tokenizer.chat(messages, **options))


@pytest.mark.parametrize("form", ["list", "dict", "processor's file", "files", "gguf"])
def test_tools_choose_their_own_template(tmp_path, form):
    source = edited_copy("qwen3", tmp_path)
    (source / "chat_template.jinja").unlink()
    if form == "files":
        (source / "chat_template.jinja").write_text(TEMPLATES["default"])
        (source / "additional_chat_templates").mkdir()
        for name in ("tool_use", "rag"):
            (source / f"additional_chat_templates/{name}.jinja").write_text(TEMPLATES[name])
    else:
        name = "chat_template.json" if form == "processor's file" else "tokenizer_config.json"
        settings = {"chat_template": TEMPLATES if form == "dict" else LISTED}
        (source / name).write_text(json.dumps(settings))
    if form == "gguf":
        write_gguf(tmp_path / "m.gguf", read_folder(source)[0], {}, tokenizer=source, pre="qwen2")
        source = tmp_path / "m.gguf"

    tokenizer = models.load_tokenizer(source)
    assert tokenizer.chat_template == text_of(tokenizer) == "plain"
    assert text_of(tokenizer, tools=iter([{"name": "f"}])) == '[{"name": "f"}]'
    assert text_of(tokenizer, chat_template="rag") == "cite"
    with pytest.raises(ValueError, match=r"named 'rags'.*'default', 'rag', 'tool_use'"):
        tokenizer.chat(HELLO, chat_template="rags")
    tokenizer.chat_template = "mine"
    assert text_of(tokenizer, tools=[{"name": "f"}]) == "mine"


def test_the_assistant_mask_equals_transformers(tokenizer):
    options = dict(chat_template=RECORDED["template"], return_assistant_tokens_mask=True)
    assert tokenizer.chat(RECORDED["messages"], **options) == RECORDED["masked"]


def test_the_assistant_mask_with_sentencepiece(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path)
    template = "<s>日 {% generation %}the 本{% endgeneration %}語</s>{% generation %}or</s>"
    result = tokenizer.chat(
        HELLO, chat_template=template + "{% endgeneration %}", return_assistant_tokens_mask=True
    )
    pairs = zip(result["input_ids"], result["assistant_masks"], strict=True)
    assert [token for token, kept in pairs if kept] == [
        *tokenizer.encode("the 本")[1:],
        *tokenizer.encode("or</s>")[1:],
    ]


def test_continuing_the_final_message_equals_transformers(tokenizer):
    options = dict(continue_final_message=True, add_generation_prompt=False)
    for template, ids in RECORDED["continued"].items():
        assert tokenizer.chat(RECORDED["messages"][:8], chat_template=template, **options) == ids


@pytest.mark.parametrize(
    "options",
    [
        dict(return_assistant_tokens_mask=True),  # of a template that marks nothing
        dict(continue_final_message=True),  # with the generation prompt
        *(dict(tokenize=False), dict(return_dict=True), dict(return_tensors="np")),
        *(dict(padding=True), dict(truncation=True), dict(max_length=4)),
        *(dict(tokenizer_kwargs={"stride": 1}), dict(sanitize_control_tokens=True)),
    ],
    ids=lambda options: next(iter(options)),
)
def test_transformers_keywords_are_not_taken_for_variables(tokenizer, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tokenizer.chat(HELLO, **options)


def test_keywords_that_change_nothing_are_accepted(tokenizer):
    options = dict(tokenize=True, return_dict=False, padding=False, max_length=None)
    assert tokenizer.chat(HELLO, **options) == tokenizer.chat(HELLO)


def test_a_function_as_a_tool_gets_the_remedy(tokenizer):
    with pytest.raises(TypeError, match="tools must be JSON schemas, not Python functions"):
        tokenizer.chat(HELLO, tools=[{"name": "f"}, text_of])


def test_template_helpers_and_variables(tokenizer):
    tokenizer.chat_template = (
        "{% generation %}{{ mood }}{% endgeneration %}{{ strftime_now('%%') }}{{ tools }}"
    )
    assert text_of(tokenizer, mood="calm") == "calm%None"
    assert text_of(tokenizer, mood="calm", strftime_now=lambda _: " today ") == "calm today None"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception('\x1b[2J') }}", r"failed: \\x1b\[2J$"),
        ("{% if %}", "Expected an expression"),
        ("", "gave no text"),
    ],
)
def test_templates_run_in_the_sandbox(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=message):
        tokenizer.chat(HELLO)


def test_threads_and_copies_get_their_own_conversations(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content }}"
    copy, texts = pickle.loads(pickle.dumps(tokenizer)), [str(i) * 20000 for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda text: text_of(copy, [{"content": text}]), texts)) == texts
